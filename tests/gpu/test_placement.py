import pytest
import torch
from transformers import AutoModelForCausalLM, SuppressTokensLogitsProcessor

from tests.gpu.conftest import needs_gpu
from tests.support import tiny
from tests.support.tokenizers import train_tokenizer
from tokentiming import Engine, accelerate
from tokentiming.backends.pytorch import loading
from tokentiming.checkpoints.locate import locate_checkpoint
from tokentiming.engine.torch_callbacks import bind_to_device

PROMPT = [5, 6, 7]
METHOD = "tree,nodes=6,depth=3"


def build_device_map(*devices):
    module_names = ("model.embed_tokens", "model.layers.0", "model.layers.1")
    remaining = dict.fromkeys(("model.norm", "model.rotary_emb", "lm_head"), devices[0])
    return dict(zip(module_names, devices, strict=True)) | remaining


needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")


@pytest.mark.parametrize(
    "places", [("cpu", "disk", "cpu"), pytest.param((0, 0, 1), marks=needs_two_gpus)], ids=str
)
def test_model_with_device_map_uses_tree_backend(model_directories, tmp_path, places):
    model = AutoModelForCausalLM.from_pretrained(
        model_directories[0], device_map=build_device_map(*places), offload_folder=tmp_path
    )
    engine = Engine(model, model_directories[0], tokenizer=train_tokenizer(tiny.VOCAB_SIZE))
    result = engine.generate(PROMPT, max_tokens=20, method=METHOD)
    assert engine.target.backend.capabilities.description.startswith("trees")
    assert result.token_ids == tiny.generate_greedy(tiny.create_model(), PROMPT, 20)
    assert result.stats.accepted_tokens > 0


@pytest.mark.parametrize(
    ("device", "fits", "maps"), [("auto", False, 1), ("auto", True, 0), ("cuda", False, 0)]
)
def test_device_map_is_used_only_for_model_too_large_for_one_gpu(
    model_directories, monkeypatch, device, fits, maps
):
    placements = []
    monkeypatch.setattr(loading, "parse_device", lambda name: torch.device("cuda"))
    monkeypatch.setattr(loading, "can_fit_on_device", lambda *args: fits)
    monkeypatch.setattr(
        loading, "_load_pretrained", lambda *args: placements.append(args[-1].get("device_map"))
    )
    _, pending = loading.load_model(locate_checkpoint(model_directories[0]), False, None, device)
    assert placements.count("auto") == maps
    assert (pending is None) == bool(maps)


def test_draft_supports_separate_dtype_and_device(model_directories):
    model, tokenizer = tiny.create_model(), train_tokenizer(tiny.VOCAB_SIZE)
    engine = Engine(
        model,
        tiny.create_model().half(),
        tokenizer=tokenizer,
        draft_tokenizer=tokenizer,
        draft_device="cpu",
    )
    result = engine.generate(PROMPT, max_tokens=20, method=METHOD)
    assert result.token_ids == tiny.generate_greedy(model, PROMPT, 20)
    assert result.stats.accepted_tokens > 0
    with pytest.raises(ValueError, match="'cuda:99' is not available"):
        Engine(*model_directories, draft_device="cuda:99")


def test_callbacks_receive_tensors_on_their_device():
    callback = bind_to_device(lambda *args: args, torch.device("meta"))
    assert [tensor.is_meta for tensor in callback(torch.ones(1, 2), torch.ones(1, 9))] == [
        True,
        True,
    ]
    assert callback(torch.ones(1, 2), None)[1] is None


@needs_gpu
def test_accelerate_accepts_logits_processor_with_gpu_tensors(model_directories):
    model = AutoModelForCausalLM.from_pretrained(model_directories[0]).cuda()
    ids = torch.tensor([PROMPT]).cuda()
    banned = tiny.generate_greedy(tiny.create_model(), PROMPT, 3)
    settings = {
        "max_new_tokens": 9,
        "logits_processor": [SuppressTokensLogitsProcessor(banned, "cuda")],
    }
    actual = accelerate(model, tokenizer=model_directories[0]).generate(ids, **settings)
    assert torch.equal(actual, model.generate(ids, **settings))
