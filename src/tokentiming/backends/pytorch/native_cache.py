"""The fallback back end: any causal model, one request at a time, on transformers' cache."""

import copy
import inspect
from collections.abc import Container, Sequence
from typing import Any, cast

import numpy as np
import torch
from transformers import DynamicCache, DynamicLayer

from tokentiming.arrays import Floats
from tokentiming.backends.pytorch.devices import get_input_device
from tokentiming.runtime.backend import BackendCapabilities, SequenceInput
from tokentiming.runtime.cache import Cache

_RECORDED_STATE_COUNT = 16  # for rollback
_CACHE_ARGUMENT_NAMES = ("cache", "past_key_values", "cache_params", "state")


class NativeCache(Cache):
    """A cache without branches. A rollback past the recorded states resets it to empty."""

    def __init__(self, config: Any, supports_rollback: bool) -> None:
        super().__init__()
        self._config, self._supports_rollback = config, supports_rollback
        self._reset_state()

    def get_max_draft_depth(self, length: int) -> int | None:
        return _RECORDED_STATE_COUNT // 2

    def recover_after_interrupt(self, length: int) -> None:
        super().recover_after_interrupt(0)  # its layers may be at different lengths

    @property
    def has_limited_rollback(self) -> bool:
        return self._supports_rollback and any(
            type(layer) is not DynamicLayer for layer in self.state.layers
        )

    def get_restorable_length(self, length: int) -> int:
        min_length = (
            max(self._min_restorable_length, len(self) - _RECORDED_STATE_COUNT)
            if self.has_limited_rollback
            else 0
        )
        return length if length >= (min_length if self._supports_rollback else len(self)) else 0

    def _reset_state(self) -> None:
        self.state: Any = None
        self._min_restorable_length = 0  # the shortest length that can still be restored
        if self._supports_rollback:
            self.state = DynamicCache(config=self._config)
            activate_recording = self.state.activate_past_recording
            accepts_state_count = bool(inspect.signature(activate_recording).parameters)
            activate_recording(
                **{"recurrent_states_to_keep": _RECORDED_STATE_COUNT} if accepts_state_count else {}
            )

    @torch.inference_mode()
    def _clone_tensors(self, slot_count: int) -> None:
        self.state = copy.deepcopy(self.state)

    @torch.inference_mode()
    def _compact_slots(self, length: int, path: list[int]) -> int:
        if not self.get_restorable_length(length):
            self._reset_state()
            return 0
        if self._supports_rollback:
            self.state.crop(length - len(self))
            self._min_restorable_length = length if self.has_limited_rollback else 0
        return length


class NativeCacheModel:
    """A back end for draft chains. If `capabilities.max_children` is 0, it cannot speculate."""

    def __init__(self, model: Any, capabilities: BackendCapabilities) -> None:
        self.capabilities = capabilities
        self._model = model
        parameters = inspect.signature(model.forward).parameters
        self._cache_argument = _find_cache_name(parameters)
        self._supports_logits_to_keep = "logits_to_keep" in parameters
        # Mamba loses its state on an input longer than the recorded states. Qwen3.5 does not.
        self._supports_long_continuation = model.config.model_type.startswith("qwen3_5")

    def create_cache(self) -> NativeCache:
        return NativeCache(
            self._model.config, supports_rollback=self.capabilities.max_children != 0
        )

    @torch.inference_mode()
    def compute_logits(self, sequences: Sequence[SequenceInput]) -> list[Floats]:
        return [self._compute_sequence_logits(sequence) for sequence in sequences]

    def _compute_sequence_logits(self, sequence: SequenceInput) -> Floats:
        cache, tokens = cast(NativeCache, sequence.cache), sequence.tokens
        chunk_size = len(tokens)
        if len(cache) and self.capabilities.max_children == 0:  # one token per pass
            chunk_size = 1
        elif len(cache) and cache.has_limited_rollback and not self._supports_long_continuation:
            chunk_size = _RECORDED_STATE_COUNT
        chunk_ends = reversed(range(len(tokens), 0, -chunk_size))  # the first chunk may be shorter
        chunks = [tokens[max(0, end - chunk_size) : end] for end in chunk_ends]
        cache.extend(sequence.tokens, sequence.parents)
        logits = np.concatenate(
            [self._run_forward_pass(cache, chunk, sequence.output_count) for chunk in chunks]
        )
        return logits[len(logits) - sequence.output_count :]

    def _run_forward_pass(
        self, cache: NativeCache, tokens: Sequence[int], output_count: int
    ) -> Floats:
        output = self._model(
            input_ids=torch.tensor([tokens], device=get_input_device(self._model)),
            use_cache=True,
            **{self._cache_argument: cache.state},
            **{"logits_to_keep": max(output_count, 1)} if self._supports_logits_to_keep else {},
        )
        cache.state = output[_find_cache_name(output)]
        return cast(Floats, output.logits[0].float().cpu().numpy())


def _find_cache_name(names: Container[str]) -> str:
    for name in _CACHE_ARGUMENT_NAMES:
        if name in names:
            return name
    raise TypeError("it does not take and return a cache")
