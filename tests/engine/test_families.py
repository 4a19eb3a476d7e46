"""Each causal family of transformers runs or is rejected; unusual checkpoints load correctly."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.support import families, tiny
from tests.support.tokenizers import train_tokenizer
from tokentiming import Engine, InputError
from tokentiming.backends.pytorch.probe import get_logit_tolerance

pytestmark = pytest.mark.slow

TOKENIZER, PROMPT = train_tokenizer(tiny.VOCAB_SIZE), list(range(40, 51))
# These families accept no cache, or their cached logits differ from their uncached ones.
UNSUPPORTED_FAMILIES = {
    "bamba",
    "blt",
    "cpmant",
    "moshi",
    "openai-gpt",
    "prophetnet",
    "recurrent_gemma",
}
UNSUPPORTED_FAMILIES |= {"reformer", "xlm", "xlnet", "xlstm", "zamba2"}
UNSUPPORTED_FAMILIES |= {"gemma4_assistant", "gemma4_unified_assistant"}
SKIP_REASONS = {"gemma3n": "needs timm; its text part is tested", "musicgen": "makes audio"}
SKIP_REASONS["musicgen_melody"] = SKIP_REASONS["musicgen"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", families.FAMILIES)
def test_each_family_matches_greedy_reference_or_raises_one_line_error(family):
    if family in SKIP_REASONS:
        pytest.skip(f"{family} {SKIP_REASONS[family]}")
    model = families.create_model(family)
    if family in UNSUPPORTED_FAMILIES:
        with pytest.raises(InputError, match=r"\A[^\n]*cannot run[^\n]*\Z"):
            Engine(model, tokenizer=TOKENIZER)
        return
    engine, token_ids = Engine(model, tokenizer=TOKENIZER), list(PROMPT)
    while len(token_ids) < len(PROMPT) + 6:
        token_ids.append(int(tiny.compute_uncached_logits(model, token_ids).argmax()))
    assert (
        PROMPT + engine.generate(PROMPT, max_tokens=6, method="tree,nodes=3").token_ids == token_ids
    )


def test_gemma_4_with_wider_global_heads_runs_from_directory(tmp_path):
    model = families.create_model("gemma4_text")
    assert len({layer.head_dim for layer in model.config.per_layer_config}) == 2
    model.save_pretrained(tmp_path), TOKENIZER.save_pretrained(tmp_path)
    result = Engine(tmp_path, tmp_path).generate(PROMPT, max_tokens=20, method="slem")
    assert result.token_ids == tiny.generate_greedy(model, PROMPT, 20)
    assert result.stats.accepted_tokens > 9


@pytest.mark.parametrize("original", [{}, {"original_max_position_embeddings": 32768}])
@pytest.mark.parametrize("stated", [32768, 131072])
def test_yarn_factor_scales_max_context_once(original, stated):
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0} | original
    model = tiny.create_model("qwen2", max_position_embeddings=stated, rope_parameters=rope)
    expected = 131072 if original else 4 * stated
    assert Engine(model, tokenizer=TOKENIZER).max_context == expected


def test_output_beyond_yarn_original_context_matches_transformers():
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}
    model = tiny.create_model("qwen2", max_position_embeddings=16, rope_parameters=rope)
    result = Engine(model, tokenizer=TOKENIZER).generate(PROMPT)
    assert result.token_ids == tiny.generate_greedy(model, PROMPT, 64 - len(PROMPT))


@pytest.fixture
def model_directory(model_directories, tmp_path):
    return Path(shutil.copytree(model_directories[0], tmp_path / "own"))


@pytest.mark.parametrize("content", ['{"eos_token_id": 3,}', "", "[1]"])
def test_malformed_generation_config_is_named_in_error(model_directory, content):
    (model_directory / "generation_config.json").write_text(content)
    with pytest.raises(InputError, match=r"generation_config\.json"):
        Engine(model_directory)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_generation_config_in_windows_encodings_is_applied(model_directory, encoding):
    (model_directory / "generation_config.json").write_text('{"max_new_tokens": 3}\r\n', encoding)
    assert len(Engine(model_directory).generate(PROMPT).token_ids) == 3


def test_config_with_fewer_layers_than_weights_is_named_in_error(model_directory):
    config = json.loads((model_directory / "config.json").read_text()) | {"num_hidden_layers": 1}
    (model_directory / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=r"config\.json .* model\.layers\.1\."):
        Engine(model_directory)


def test_probe_tolerance_accounts_for_tf32():
    float32_tolerance = get_logit_tolerance(torch.float32)
    matmul_settings = torch.backends.cuda.matmul
    original_precision, matmul_settings.fp32_precision = matmul_settings.fp32_precision, "tf32"
    try:
        assert (
            float32_tolerance
            < get_logit_tolerance(torch.float32)
            == get_logit_tolerance(torch.float16)
        )
    finally:
        matmul_settings.fp32_precision = original_precision
