"""Loads a model on the CPU back end if that supports it, and otherwise through torch."""

import copy
import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tokentiming.alignment.vocabulary import Vocabulary
from tokentiming.backends.cpu.loading import start_loading_backend
from tokentiming.backends.placement import (
    build_kv_cache_dtype_error,
    check_device,
    check_kv_cache_dtype,
    should_use_cpu_backend,
)
from tokentiming.checkpoints.generation_settings import filter_generation_settings
from tokentiming.checkpoints.gguf.checkpoint import GgufCheckpoint
from tokentiming.checkpoints.huggingface.checkpoint import HfCheckpoint
from tokentiming.checkpoints.huggingface.saved_tokenizer import load_transformers_tokenizer
from tokentiming.checkpoints.locate import Checkpoint, locate_checkpoint
from tokentiming.checkpoints.spec import NotFusedError, Spec
from tokentiming.checkpoints.tensors import TensorFormat, parse_dtype
from tokentiming.engine.models import DraftModel, Target
from tokentiming.engine.template_check import check_chat_template
from tokentiming.errors import InputError, require_torch
from tokentiming.runtime.backend import Backend
from tokentiming.runtime.progress import show_compile_progress
from tokentiming.runtime.threads import start_threads

type Pending[Result] = Callable[[], Result]  # a call blocks until the result is ready


@dataclass(frozen=True)
class _OpenedModel:
    # The argument is whether the weights may be quantized to int8.
    start_backend: Callable[[bool], Pending[Backend]]
    get_tokenizer: Pending[Any]
    generation_config: Mapping[str, Any]


@dataclass(frozen=True)
class Loader:
    """Model loading settings. `dtype` and `device` are strings or the torch equivalents."""

    dtype: Any = "auto"
    device: Any = "auto"
    trust_remote_code: bool = False
    draft_device: Any = None  # None means `device`
    kv_cache_dtype: str = "auto"  # of the target
    max_context: int | None = None  # limits the cache that must fit beside the weights

    def __post_init__(self) -> None:
        # Reject invalid values before any download.
        parse_dtype(self.dtype)
        check_kv_cache_dtype(self.kv_cache_dtype)
        check_device(self.device)
        check_device(self.draft_device or "cpu")

    @property
    def _quantizes_cache(self) -> bool:
        return self.kv_cache_dtype == "int8"

    def load_target(
        self, model: Any, tokenizer: Any = None, chat_template: str | None = None
    ) -> Target:
        with show_compile_progress():
            return self.start_loading_target(model, tokenizer, chat_template)()

    def load_draft(self, model: Any, tokenizer: Any = None) -> DraftModel:
        with show_compile_progress():
            draft = self.start_loading_draft(model, tokenizer)()
            draft.get_backend(int8=True)
        return draft

    def start_loading_target(
        self, model: Any, tokenizer: Any, chat_template: str | None
    ) -> Pending[Target]:
        """Weights are packed in the background, while the caller builds tokenizers."""
        opened = self._open_model(model, tokenizer, is_draft=False)
        pending_backend = opened.start_backend(False)

        def finish_loading() -> Target:
            loaded_tokenizer = opened.get_tokenizer()
            if chat_template is not None:
                loaded_tokenizer = copy.copy(loaded_tokenizer)
                loaded_tokenizer.chat_template = chat_template
                check_chat_template(loaded_tokenizer, chat_template)
            elif warning := getattr(loaded_tokenizer, "chat_template_warning", None):
                logging.getLogger(__name__).warning(warning)
            vocabulary = Vocabulary(loaded_tokenizer)
            settings = filter_generation_settings(opened.generation_config)
            return Target(pending_backend(), loaded_tokenizer, vocabulary, settings)

        return finish_loading

    def start_loading_draft(self, model: Any, tokenizer: Any) -> Pending[DraftModel]:
        loader = replace(self, device=self.draft_device or self.device, kv_cache_dtype="auto")
        opened = loader._open_model(model, tokenizer, is_draft=True)
        pending_quantized = opened.start_backend(True)
        return lambda: DraftModel(
            opened.get_tokenizer(), pending_quantized, lambda: opened.start_backend(False)()
        )

    def load_tokenizer(self, name: str) -> Any:
        """Load the tokenizer of the checkpoint `name`, without its weights."""
        return self._load_checkpoint_tokenizer(locate_checkpoint(name))

    def load_transformers_model(self, name: str) -> Any:
        """Load an unmodified transformers model, as a reference for comparisons."""
        require_torch("Running a model in transformers")
        from tokentiming.backends.pytorch.loading import load_model

        model, device = load_model(
            locate_checkpoint(name), self.trust_remote_code, parse_dtype(self.dtype), self.device
        )
        return model.to(device) if device else model

    def _open_model(self, model: Any, tokenizer: Any, is_draft: bool) -> _OpenedModel:
        start_threads()
        if isinstance(tokenizer, str | os.PathLike):
            tokenizer = self.load_tokenizer(os.fspath(tokenizer))
        if not isinstance(model, str | os.PathLike):
            return self._open_loaded_model(
                model, tokenizer, "draft_tokenizer" if is_draft else "tokenizer"
            )
        checkpoint = locate_checkpoint(os.fspath(model))
        if tokenizer is None and isinstance(checkpoint, GgufCheckpoint):
            checkpoint.check_tokenizer()
        try:
            spec = self._get_cpu_spec(checkpoint)
        except NotFusedError as reason:
            return self._open_in_torch(checkpoint, tokenizer, reason)
        dtype = parse_dtype(self.dtype) or checkpoint.dtype
        settings = checkpoint.load_generation_config()
        spec = replace(spec, mtp=None) if is_draft else spec
        return _OpenedModel(
            partial(
                start_loading_backend,
                checkpoint.name,
                spec,
                dtype,
                quantize_cache=self._quantizes_cache,
                max_context=self.max_context,
            ),
            lambda: tokenizer or self._load_checkpoint_tokenizer(checkpoint),
            settings,
        )

    def _get_cpu_spec(self, checkpoint: Checkpoint) -> Spec:
        if self._uses_remote_code(checkpoint):
            raise NotFusedError("code of its own")
        spec = checkpoint.load_spec()
        if should_use_cpu_backend(self.device):
            return spec
        is_cpu_only = isinstance(checkpoint, GgufCheckpoint) and checkpoint.runs_only_on_cpu
        if not is_cpu_only or self.device != "auto":
            raise NotFusedError("to run on a GPU")
        message = "%s runs on the CPU, since a GPU cannot run its architecture from a GGUF file."
        logging.getLogger(__name__).warning(message, checkpoint.name)
        return spec

    def _open_in_torch(
        self, checkpoint: Checkpoint, tokenizer: Any, reason: NotFusedError
    ) -> _OpenedModel:
        if self._quantizes_cache:
            raise build_kv_cache_dtype_error(f"{checkpoint.name!r} has {reason}")
        require_torch(f"{checkpoint.name!r} has {reason}, so it")
        from tokentiming.backends.pytorch.loading import copy_unpacked_weights, load_model

        start_threads()
        dtype = parse_dtype(self.dtype)
        model, device = load_model(checkpoint, self.trust_remote_code, dtype, self.device)
        if device and device.type == "cpu":
            copy_unpacked_weights(model)
        return _wrap_torch_model(
            model, dtype, device, tokenizer or self._load_checkpoint_tokenizer(checkpoint)
        )

    def _open_loaded_model(
        self, model: Any, tokenizer: Any, tokenizer_argument: str
    ) -> _OpenedModel:
        if not hasattr(model, "named_parameters"):
            raise InputError(
                f"A {type(model).__name__} is not a model; give a Hugging Face name, a directory, "
                "a GGUF file or a loaded transformers model."
            )
        from tokentiming.backends.pytorch.devices import parse_device
        from tokentiming.backends.pytorch.loading import unwrap_causal_model

        model = unwrap_causal_model(model)
        if tokenizer is None:
            raise InputError(f"A loaded model needs its tokenizer; pass {tokenizer_argument}=.")
        # None leaves the model on its current device.
        device = None if self.device == "auto" else parse_device(self.device)
        return _wrap_torch_model(
            model, parse_dtype(self.dtype), device, tokenizer, self._quantizes_cache
        )

    def _load_checkpoint_tokenizer(self, checkpoint: Checkpoint) -> Any:
        if isinstance(checkpoint, HfCheckpoint):
            if (base := checkpoint.adapter_base) and not checkpoint.has_tokenizer:
                return self.load_tokenizer(base)
            if self._uses_remote_code(checkpoint):
                return load_transformers_tokenizer(
                    checkpoint.name, checkpoint.name, trust_remote_code=True
                )
        return checkpoint.load_tokenizer()

    def _uses_remote_code(self, checkpoint: Checkpoint) -> bool:
        return (
            self.trust_remote_code
            and isinstance(checkpoint, HfCheckpoint)
            and checkpoint.has_remote_code
        )


def _wrap_torch_model(
    model: Any,
    dtype: TensorFormat | None,
    device: Any,
    tokenizer: Any,
    quantize_cache: bool = False,
) -> _OpenedModel:
    from tokentiming.backends.pytorch.selection import build_backend

    def start_backend(int8: bool) -> Pending[Backend]:
        # Build eagerly, so that the next model's placement accounts for this one's memory.
        backend = build_backend(model, dtype, device, int8, quantize_cache)
        return lambda: backend

    return _OpenedModel(start_backend, lambda: tokenizer, model.generation_config.to_dict())
