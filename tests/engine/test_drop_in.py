import logging

import pytest
import torch
import transformers

from tests.support import tiny
from tests.support.tokenizers import train_tokenizer
from tokentiming import accelerate

TOKENIZER = train_tokenizer(tiny.VOCAB_SIZE)
SINGLE_INPUT = {
    "input_ids": torch.tensor([[40, 41, 42, 43]]),
    "attention_mask": torch.ones(1, 4).long(),
}
PADDED_INPUTS = {
    "input_ids": torch.tensor([[0, 0, 42, 43], [50, 51, 52, 53]]),
    "attention_mask": torch.tensor([[0, 0, 1, 1], [1, 1, 1, 1]]),
}


@pytest.fixture(scope="module")
def models():
    model = tiny.create_model()
    draft = tiny.copy_with_noise(model, 0.02)
    return model, accelerate(model, draft, tokenizer=TOKENIZER, draft_tokenizer=TOKENIZER)


def get_allowed_tokens(row, ids):
    return [10 + row]


class StopAtMultipleOfSeven(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores, **_):
        return input_ids[:, -1] % 7 == 0


@pytest.mark.parametrize("inputs", [SINGLE_INPUT, PADDED_INPUTS], ids=["one", "padded"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_length": 11},
        {"max_new_tokens": 30, "repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"generation_config": transformers.GenerationConfig(max_new_tokens=7)},
        {"eos_token_id": list(range(100, 130)), "pad_token_id": 0},
        {"eos_token_id": list(range(1, 200)), "min_new_tokens": 5},
        {"eos_token_id": list(range(1, 200)), "min_length": 9},
        {"logits_processor": [transformers.SuppressTokensLogitsProcessor(list(range(150)))]},
        {"stopping_criteria": [transformers.MaxLengthCriteria(9)], "eos_token_id": 0},
        {"stop_strings": ["<end>"], "tokenizer": TOKENIZER, "eos_token_id": 1, "pad_token_id": 1}
        | {"sequence_bias": [[[0], 99.0]]},
        {"stop_strings": ["e", "t"], "tokenizer": TOKENIZER, "eos_token_id": 0},
        {
            "stop_strings": ["e", "t"],
            "tokenizer": TOKENIZER,
            "eos_token_id": 0,
            "min_new_tokens": 19,
        },
        {"stop_strings": [TOKENIZER.decode([43, 70])], "tokenizer": TOKENIZER, "eos_token_id": 0}
        | {"sequence_bias": [[[70], 99.0]]},
        {"stop_strings": ["d><e"], "tokenizer": TOKENIZER, "eos_token_id": 1, "pad_token_id": 1}
        | {"suppress_tokens": list(range(1, tiny.VOCAB_SIZE))},
        {"stopping_criteria": [StopAtMultipleOfSeven()], "eos_token_id": 0},
        {
            "logits_processor": [
                transformers.PrefixConstrainedLogitsProcessor(get_allowed_tokens, 1)
            ]
        },
        {"do_sample": True, "top_k": 1, "temperature": 0.5},
    ],
)
def test_generate_output_equals_transformers(models, inputs, settings):
    baseline, accelerated = (model.generate(**inputs, **settings) for model in models)
    assert torch.equal(accelerated, baseline)


def test_streamer_receives_same_text_as_transformers(models):
    texts = []
    for model in models:
        streamer = transformers.TextIteratorStreamer(TOKENIZER, skip_prompt=True)
        output = model.generate(
            SINGLE_INPUT["input_ids"], streamer=streamer, return_dict_in_generate=True
        )
        texts.append(("".join(streamer), output.sequences.tolist()))
    assert texts[0] == texts[1]


def test_sampling_follows_torch_seed_and_differs_by_row(models):
    def sample_sequences(seed):
        torch.manual_seed(seed)
        return models[1].generate(SINGLE_INPUT["input_ids"].repeat(2, 1), do_sample=True).tolist()

    assert sample_sequences(1) == sample_sequences(1) != sample_sequences(2)
    assert sample_sequences(1)[0] != sample_sequences(1)[1]


@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 4},
        {"num_return_sequences": 2},
        {"inputs_embeds": torch.zeros(1, 4, 48)},
        {"output_scores": True, "return_dict_in_generate": True},
        {"typical_p": 0.5, "do_sample": True},
        {"attention_mask": torch.tensor([[1, 1, 0, 0]])},
        {"max_new_tokens": 0},
        {"min_new_tokens": -1},
        {"inputs_embeds": torch.zeros(1, 4, 48), "input_ids": None},
        {"inputs": torch.tensor([1, 2])},
    ],
)
def test_unsupported_argument_is_named_in_error(models, settings):
    with pytest.raises(ValueError, match=f"^{next(iter(settings))}") as caught:
        models[1].generate(**SINGLE_INPUT | settings)
    assert "generation config" not in str(caught.value)


def test_other_attributes_delegate_to_wrapped_model(models):
    model, accelerated = models
    assert accelerated.config is model.config
    assert torch.equal(accelerated(**SINGLE_INPUT).logits, model(**SINGLE_INPUT).logits)


def test_falsy_streamer_receives_tokens(models):
    class Collector(list):
        put = list.append

        def end(self):
            self.append(None)

    models[1].generate(**SINGLE_INPUT, max_new_tokens=3, streamer=(collected := Collector()))
    assert len(collected) == 1 + 3 + 1


def test_num_return_sequences_uses_transformers_order(models):
    settings = {"do_sample": True, "num_return_sequences": 3, "max_new_tokens": 6}
    baseline, accelerated = (
        model.generate(**PADDED_INPUTS, **settings, top_k=1) for model in models
    )
    assert torch.equal(accelerated, baseline)
    assert len(models[1].generate(**PADDED_INPUTS, **settings).unique(dim=0)) == 6


def test_pipeline_uses_engine_without_warning(models, caplog, monkeypatch, recwarn):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    baseline, accelerated = (
        transformers.pipeline("text-generation", model=model, tokenizer=TOKENIZER)
        for model in models
    )
    expected = baseline("The light", do_sample=False, max_new_tokens=9)
    monkeypatch.setattr(models[0], "generate", None)
    assert accelerated("The light", do_sample=False, max_new_tokens=9) == expected
    assert len(accelerated("The light", num_return_sequences=2, max_new_tokens=9)) == 2
    assert ([r.message for r in caplog.records if r.levelno >= logging.WARNING], recwarn.list) == (
        [],
        [],
    )
