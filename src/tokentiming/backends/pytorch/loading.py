"""Loads checkpoints with transformers, and converts failures to actionable errors."""

import re
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from typing import Any

import torch
import transformers

from tokentiming.backends.pytorch import gguf_models
from tokentiming.backends.pytorch.devices import can_fit_on_device, parse_device
from tokentiming.backends.pytorch.modules import is_plain_linear
from tokentiming.checkpoints.generation_settings import filter_generation_settings
from tokentiming.checkpoints.gguf.checkpoint import GgufCheckpoint
from tokentiming.checkpoints.huggingface.checkpoint import HfCheckpoint
from tokentiming.checkpoints.huggingface.saved_tokenizer import build_loading_error
from tokentiming.checkpoints.huggingface.text_config import GENERATIVE_CLASS_SUFFIXES
from tokentiming.checkpoints.locate import Checkpoint, locate_checkpoint
from tokentiming.checkpoints.tensors import BF16, TensorFormat
from tokentiming.checkpoints.tokenizer import Tokenizer
from tokentiming.errors import InputError
from tokentiming.runtime.resources import get_available_memory


def to_torch_dtype(format: TensorFormat | None) -> torch.dtype | None:
    return getattr(torch, format.dtype_name) if format else None


def to_transformers_tokenizer(tokenizer: Any) -> Any:
    if not isinstance(tokenizer, Tokenizer):
        return tokenizer
    special_tokens = {
        role: token
        for role, token in tokenizer.special_tokens_map.items()
        if isinstance(token, str)
    }
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer, **special_tokens
    )


def unwrap_causal_model(model: Any) -> Any:
    """Return `model`, or the base model of a peft wrapper, which contains the adapter layers."""
    if hasattr(model, "peft_config") and hasattr(model, "get_base_model"):
        if model.active_peft_config.is_prompt_learning:
            raise InputError("Prompt-tuning adapters are not supported; use a LoRA adapter.")
        model = model.get_base_model()
    is_transformers_model = isinstance(model, transformers.PreTrainedModel)
    if not is_transformers_model or not model.can_generate() or model.config.is_encoder_decoder:
        raise InputError(
            f"{type(model).__name__} is not a causal language model; load a decoder-only "
            "model with AutoModelForCausalLM."
        )
    return model


def load_model(
    checkpoint: Checkpoint,
    trust_remote_code: bool,
    dtype: TensorFormat | None,
    device: str | torch.device,
) -> tuple[Any, torch.device | None]:
    """Return the model, and the device that the caller must still move it to, if any.

    In its stored dtype, a model on the CPU is only memory-mapped. A quantized model, or one too
    large for one GPU, is loaded with a `device_map`.
    """
    resolved_device = parse_device(device)
    try:
        if isinstance(checkpoint, GgufCheckpoint):
            return _load_gguf(checkpoint, dtype or BF16, device), None
        if base_name := checkpoint.adapter_base:
            if not find_spec("peft"):
                raise InputError(
                    f"{checkpoint.name!r} is an adapter, which needs peft; run: pip install peft"
                )
            model, pending_device = load_model(
                locate_checkpoint(base_name), trust_remote_code, dtype, device
            )
            return _merge_adapter(checkpoint, model), pending_device
        arguments: dict[str, Any] = {"trust_remote_code": trust_remote_code}
        source = checkpoint.name if trust_remote_code else checkpoint.path
        config = transformers.AutoConfig.from_pretrained(source, **arguments)
        model_class = _select_auto_class(checkpoint.name, config)
        if not checkpoint.fetch_weight_files():  # transformers downloads weights in other formats
            source = checkpoint.name
        arguments |= {"config": config, "dtype": to_torch_dtype(dtype) or "auto"}
        if not getattr(config, "quantization_config", None):
            model = _load_pretrained(checkpoint, model_class, source, arguments)
            if device != "auto" or can_fit_on_device(model, to_torch_dtype(dtype), resolved_device):
                return model, resolved_device
        device_map_arguments = arguments | _get_device_map_arguments(device)
        return _load_pretrained(checkpoint, model_class, source, device_map_arguments), None
    except (InputError, MemoryError):
        raise
    except Exception as error:  # the hub, json and safetensors raise different exception types
        raise build_loading_error(checkpoint.name, error) from error


def copy_unpacked_weights(model: Any) -> None:
    """Copy a CPU model's weights out of its memory-mapped files, which may be overwritten later.

    Linear layers are left out, since packing copies them. Weights that do not fit in the free
    memory stay mapped.
    """
    linear_weight_ids = {id(module.weight) for module in model.modules() if is_plain_linear(module)}
    embedding_weight_ids = {
        id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)
    }
    weights = [
        tensor
        for tensor in (*model.parameters(), *model.buffers())
        if tensor.is_cpu
        and (id(tensor) not in linear_weight_ids or id(tensor) in embedding_weight_ids)
    ]
    if sum(tensor.nbytes for tensor in weights) < get_available_memory():
        for tensor in weights:
            tensor.data = tensor.data.clone()


def _get_device_map_arguments(device: str | torch.device) -> dict[str, Any]:
    resolved_device = parse_device(device)
    return {
        "device_map": "auto"
        if device == "auto" and resolved_device.type == "cuda"
        else resolved_device
    }


def _load_gguf(checkpoint: GgufCheckpoint, dtype: TensorFormat, device: str | torch.device) -> Any:
    source, arguments = gguf_models.build_loader_arguments(checkpoint, dtype)
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(arguments["config"])]
    model = _load_pretrained(
        checkpoint, model_class, source, arguments | _get_device_map_arguments(device)
    )
    gguf_models.scale_rope_frequencies(model, checkpoint)
    return model


def _load_pretrained(
    checkpoint: Checkpoint, model_class: Any, source: object, arguments: dict[str, Any]
) -> Any:
    name, generation_config = checkpoint.name, transformers.GenerationConfig()
    vars(generation_config).update(filter_generation_settings(checkpoint.load_generation_config()))
    model, loading_info = model_class.from_pretrained(source, output_loading_info=True, **arguments)
    if missing_keys := sorted(loading_info["missing_keys"]):
        raise InputError(
            f"{name!r} lacks weights such as {missing_keys[0]}; use a whole checkpoint."
        )
    if unused_keys := sorted(_find_unused_layer_weights(model, loading_info["unexpected_keys"])):
        raise InputError(
            f"The config.json of {name!r} does not describe weights such as {unused_keys[0]}; use "
            "the config that came with them."
        )
    model.generation_config = generation_config
    return model


def _find_unused_layer_weights(model: Any, unexpected_keys: Iterable[str]) -> Iterator[str]:
    """Yield unexpected decoder layer keys. Extra heads, vision towers and old masks are ignored."""
    modules, text_config = dict(model.named_modules()), model.config.get_text_config(decoder=True)
    # MTP layers are stored after the decoder layers.
    mtp_layer_count = getattr(text_config, "num_nextn_predict_layers", None) or 0
    for key in unexpected_keys:
        # Some checkpoints omit the prefix.
        for full_key in {key, f"{model.base_model_prefix}.{key}"}:
            layer_match = re.fullmatch(r"(.*?)\.(\d+)\..*", full_key)
            layers = modules.get(layer_match[1]) if layer_match else None
            if layer_match and isinstance(layers, torch.nn.ModuleList):
                module_name, _, parameter_name = full_key.rpartition(".")
                is_bias = parameter_name == "bias" and isinstance(
                    modules.get(module_name), torch.nn.Linear
                )
                is_mtp_layer = 0 <= int(layer_match[2]) - len(layers) < mtp_layer_count
                if (parameter_name == "weight" or is_bias) and not is_mtp_layer:
                    yield key


def _select_auto_class(name: str, config: Any) -> Any:
    class_names = config.architectures or []
    if not config.is_encoder_decoder and all(
        class_name.endswith(GENERATIVE_CLASS_SUFFIXES) for class_name in class_names
    ):
        if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or hasattr(config, "auto_map"):
            return transformers.AutoModelForCausalLM
        if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoModelForImageTextToText
    raise InputError(
        f"{name!r} is a {class_names[0] if class_names else config.model_type}, not a causal "
        "language model; choose a decoder-only model such as openai-community/gpt2."
    )


def _merge_adapter(adapter: HfCheckpoint, base_model: Any) -> Any:
    from peft import PeftModel

    return PeftModel.from_pretrained(base_model, adapter.path).merge_and_unload()
