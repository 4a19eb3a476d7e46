"""Quantized checkpoints run on their own layers, as transformers loads them."""

import numpy as np
import pytest
from torch import nn
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.support import tiny
from tests.support.tokenizers import train_tokenizer
from tokentiming import Engine, InputError
from tokentiming.backends.pytorch.gpu.graphs import GraphModel
from tokentiming.backends.pytorch.modules import copy_model_structure, is_plain_linear
from tokentiming.backends.pytorch.probe import compute_relative_error
from tokentiming.runtime.backend import BackendCapabilities

pytestmark = pytest.mark.slow

PROMPT, METHOD = [5, 6, 7], "tree,nodes=6,depth=3"
QUANTIZATION_CONFIGS = {
    "nf4": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
    "LLM.int8": BitsAndBytesConfig(load_in_8bit=True),
}


@pytest.fixture(scope="module", params=QUANTIZATION_CONFIGS)
def model_directory(request, tmp_path_factory):
    float_directory, quantized_directory = (
        tmp_path_factory.mktemp(name) for name in ("plain", "quantized")
    )
    tiny.create_model(hidden_size=64, intermediate_size=64).save_pretrained(float_directory)
    load_model(
        float_directory, quantization_config=QUANTIZATION_CONFIGS[request.param]
    ).save_pretrained(quantized_directory)
    train_tokenizer(tiny.VOCAB_SIZE).save_pretrained(quantized_directory)
    return quantized_directory


def load_model(model_directory, **settings):
    return AutoModelForCausalLM.from_pretrained(model_directory, device_map="cpu", **settings)


def measure_logit_error(model, backend):
    texts, logits = zip(*tiny.iter_random_tree_logits(backend, step_count=3), strict=True)
    expected = [tiny.compute_uncached_logits(model, text) for text in texts]
    return compute_relative_error(np.stack(logits), np.stack(expected))


def test_quantized_checkpoint_supports_trees_as_target_and_draft(model_directory, caplog):
    caplog.set_level("INFO", "tokentiming")
    engine = Engine(model_directory, model_directory, device="cpu")
    assert "was rejected" not in caplog.text
    assert engine.target.backend.capabilities.description.startswith("trees")
    assert measure_logit_error(load_model(model_directory), engine.target.backend) < 0.1
    assert engine.generate(PROMPT, max_tokens=20, method=METHOD).stats.accepted_tokens > 5


def test_quantized_model_runs_on_graph_backend(model_directory):
    clone = copy_model_structure(model := load_model(model_directory), model.dtype)
    capabilities = BackendCapabilities("", tiny.VOCAB_SIZE, 256)
    assert (
        measure_logit_error(model, GraphModel(clone, capabilities, lambda device: lambda run: run))
        < 0.1
    )


@pytest.mark.parametrize("has_run", [False, True])
def test_loaded_quantized_model_is_unchanged_by_engine(model_directory, has_run):
    model = load_model(model_directory)
    expected = tiny.generate_greedy(load_model(model_directory), PROMPT, 10)
    if has_run:  # bitsandbytes rearranges a layer when it first runs
        tiny.generate_greedy(model, PROMPT, 1)
    assert measure_logit_error(model, Engine(model, tokenizer=model_directory).target.backend) < 0.1
    assert tiny.generate_greedy(model, PROMPT, 10) == expected


def test_dtype_conversion_of_loaded_quantized_model_is_rejected(model_directory):
    with pytest.raises(InputError, match="runs as it was loaded, in float32 on cpu"):
        Engine(load_model(model_directory), tokenizer=model_directory, dtype="bfloat16")


def test_parameter_subclass_is_not_packed():
    """torchao quantizes by replacing the weight of an ordinary `nn.Linear` with a subclass."""
    layer = nn.Linear(2, 2)
    assert is_plain_linear(layer)
    layer.weight = type("Rounded", (nn.Parameter,), {})(layer.weight.data)
    assert not is_plain_linear(layer)
