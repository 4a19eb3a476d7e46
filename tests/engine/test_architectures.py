"""End-to-end generation on tiny random models, compared with transformers' greedy decoding."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Gemma3Config, Gemma3ForConditionalGeneration

from tests.support import tiny
from tests.support.tokenizers import train_tokenizer
from tokentiming import Engine, Tree
from tokentiming.backends.pytorch import packed
from tokentiming.runtime.threads import LOCK

pytestmark = pytest.mark.slow

TOKENIZER = train_tokenizer(tiny.VOCAB_SIZE)
PROMPT = list(range(40, 51))
FIXED_TREE_METHOD = Tree(nodes=6, depth=3, int8=False, lookup=False, recycle=False)


def create_engine(model, draft=None):
    return Engine(model, draft, tokenizer=TOKENIZER, draft_tokenizer=TOKENIZER)


@pytest.mark.parametrize("name", tiny.ARCHITECTURES)
def test_greedy_output_equals_transformers_under_any_draft(name):
    model = tiny.create_model(name)
    expected = tiny.generate_greedy(model, PROMPT, 40)
    drafts = model, tiny.copy_with_noise(model, 0.02), tiny.create_model(name, seed=1)
    results = [
        create_engine(model, d).generate(PROMPT, max_tokens=40, method=FIXED_TREE_METHOD)
        for d in drafts
    ]
    assert [result.token_ids for result in results] == [expected] * 3
    perfect, noisy, unrelated = (result.stats for result in results)
    assert perfect.note is noisy.note is unrelated.note is None
    assert 0 < noisy.accepted_tokens < noisy.drafted_tokens
    assert unrelated.accepted_tokens < perfect.accepted_tokens


@pytest.mark.parametrize("name", tiny.ARCHITECTURES)
def test_draft_identical_to_target_is_always_accepted(name, tmp_path):
    """Load from files, so that the quantized and unquantized drafts are built from one spec."""
    tiny.create_model(name).save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    self_drafted = Engine(tmp_path, tmp_path)
    for method in ("slem", "tli", "paper", "tree,nodes=1,depth=1,lookup=off,recycle=off"):
        stats = self_drafted.generate(PROMPT, max_tokens=40, method=f"{method},int8=off").stats
        assert stats.accepted_tokens == stats.drafted_tokens > 15, method


@pytest.mark.parametrize(
    "name", ["llama", "phi3-long", "gpt_oss", "mamba", "qwen3_5_moe", "gemma4-inputs"]
)
def test_batched_output_equals_single_request_output(name):
    model, prompts = tiny.create_model(name), [[7], PROMPT, list(range(60, 90)), [9, 8]]
    results = create_engine(model, tiny.copy_with_noise(model, 0.02)).generate_batch(
        prompts, max_tokens=20
    )
    assert [r.token_ids for r in results] == [tiny.generate_greedy(model, p, 20) for p in prompts]


def test_bfloat16_output_is_identical_for_every_draft_batch_and_seed():
    model, prompts = tiny.create_model().bfloat16(), [PROMPT, [5], list(range(99, 190))]
    cross_tokenizer_engine = Engine(
        model,
        tiny.create_model("gpt2", vocab_size=400),
        tokenizer=TOKENIZER,
        draft_tokenizer=train_tokenizer(400),
    )
    baseline = create_engine(model)
    engines = [create_engine(model, tiny.copy_with_noise(model, 0.02)), cross_tokenizer_engine]
    for options in ({}, {"temperature": 0.7, "seed": 1}, {"temperature": 1.0, "seed": 2}):
        options |= {"max_tokens": 120, "logprobs": 2}
        expected = [baseline.generate(prompt, method="none", **options) for prompt in prompts]
        for draft_engine in engines:
            batch = draft_engine.generate_batch(prompts, method="tree,nodes=7,depth=3", **options)
            assert [(r.token_ids, r.logprobs) for r in batch] == [
                (r.token_ids, r.logprobs) for r in expected
            ]


def test_lora_adapter_runs_from_directory_or_loaded_model(model_directories, tmp_path):
    base = type(tiny.create_model()).from_pretrained(model_directories[0])
    baseline = tiny.generate_greedy(base, PROMPT, 20)
    adapted = get_peft_model(base, LoraConfig(r=4, init_lora_weights=False, task_type="CAUSAL_LM"))
    adapted.eval().save_pretrained(tmp_path)
    expected = tiny.generate_greedy(adapted, PROMPT, 20)
    assert expected != baseline
    for loaded in (Engine(tmp_path), create_engine(adapted)):
        assert loaded.generate(PROMPT, max_tokens=20).token_ids == expected


def test_multimodal_checkpoint_runs_its_text_model(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    vision |= {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
    config = Gemma3Config(
        text_config=tiny.create_model("gemma3").config.to_dict(),
        vision_config=vision,
        mm_tokens_per_image=4,
    )
    torch.manual_seed(0)
    model = tiny.randomize_weights(Gemma3ForConditionalGeneration(config))
    model.save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    loaded = Engine(tmp_path, tmp_path)
    assert loaded.target.backend.capabilities.description.startswith("fused")
    result = loaded.generate(PROMPT, max_tokens=20, method=FIXED_TREE_METHOD)
    assert result.token_ids == tiny.generate_greedy(model, PROMPT, 20)


@pytest.mark.parametrize(
    "name",
    [
        n
        for n, (*_, backend_name) in tiny.ARCHITECTURES.items()
        if backend_name == "chains" or "3_5" in n
    ],
)
def test_chunked_prefill_and_second_turn_match_transformers_on_torch_backend(name, monkeypatch):
    monkeypatch.setattr(packed, "FORMATS", {} if "3_5" in name else packed.FORMATS)
    model, prompt = tiny.create_model(name, max_position_embeddings=512), list(range(1, 271))
    draft_engine = create_engine(model, model)
    for _ in range(2):
        result = draft_engine.generate(prompt, max_tokens=12, method="slem")
        assert result.token_ids == tiny.generate_greedy(model, prompt, 12)
        assert result.stats.accepted_tokens == result.stats.drafted_tokens > 0
        prompt += result.token_ids + list(range(50, 70))


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_float32_with_bfloat16_config_matches_transformers(name, stored, tmp_path):
    model = tiny.create_model(name).to(stored)
    model.save_pretrained(tmp_path)
    model.config.dtype = torch.bfloat16
    model.config.save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    reference = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    for text, logits in tiny.iter_random_tree_logits(
        Engine(tmp_path, dtype="float32").target.backend
    ):
        assert abs(logits - tiny.compute_uncached_logits(reference, text)).max() < 2e-4


def test_caches_are_not_shared_across_long_rope_threshold():
    engine, prefix = create_engine(tiny.create_model("phi3-long")), list(range(1, 15))
    prompts = [prefix + [token] * length for token, length in enumerate((2, 12, 2, 12, 2), 50)]
    cached = [engine.generate(prompt, max_tokens=2).stats.cached_tokens for prompt in prompts]
    assert cached == [0, 0, 14, 14, 14]


def test_keyboard_interrupt_releases_kernel_lock(monkeypatch):
    def acquire_and_interrupt(sequences):
        LOCK.acquire()
        raise KeyboardInterrupt

    tiny_engine = create_engine(tiny.create_model())
    monkeypatch.setattr(tiny_engine.target.backend, "compute_logits", acquire_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        tiny_engine.generate(PROMPT)
    with pytest.raises(RuntimeError, match="un-acquired"):
        LOCK.release()
