"""transformers' logits processors and stopping criteria, called on one request's arrays."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import transformers

from tokentiming.arrays import Floats
from tokentiming.decoding.sampler import LogitsProcessor
from tokentiming.engine.generation_config import get_end_token_ids
from tokentiming.errors import InputError


class TorchCallbacks:
    """Callbacks receive CPU tensors with a batch size of 1, once for each output token."""

    def __init__(self, padded_prompt: Sequence[int], prompt_length: int) -> None:
        """Callbacks receive `padded_prompt`, which may contain padding, instead of the prompt."""
        self._input_ids = torch.tensor([padded_prompt])
        self._converted_length = prompt_length

    def wrap_processor(self, callback: Callable[..., torch.Tensor]) -> LogitsProcessor:
        def process_logits(token_ids: list[int], logits: Floats) -> Floats:
            scores = callback(self._update_input_ids(token_ids), torch.from_numpy(logits)[None])
            return scores[0].detach().float().cpu().numpy()

        return process_logits

    def wrap_criterion(self, callback: Callable[..., object]) -> Callable[[list[int]], bool]:
        return lambda token_ids: bool(callback(self._update_input_ids(token_ids), None))

    def _update_input_ids(self, token_ids: list[int]) -> torch.Tensor:
        if new_ids := token_ids[self._converted_length :]:
            self._converted_length = len(token_ids)
            self._input_ids = torch.cat([self._input_ids, torch.tensor([new_ids])], 1)
        return self._input_ids


def bind_to_device(callback: Callable[..., object], device: torch.device) -> Callable[..., object]:
    """Move the inputs of `callback` to `device`, where it may store tensors, as in transformers."""
    if device.type == "cpu":
        return callback
    return lambda *tensors: callback(
        *(None if tensor is None else tensor.to(device) for tensor in tensors)
    )


def build_config_processors(
    config: Mapping[str, Any], prompt_length: int, max_new_tokens: int, vocab_size: int
) -> tuple[list[Any], list[Any]]:
    """Return the processors that run before the penalties, and those that run after them."""
    for name in ("forced_bos_token_id", "forced_eos_token_id"):
        if np.max(config.get(name) or 0) >= vocab_size:
            raise InputError(f"The model has no token for {name}; fix the generation config.")
    end_ids, pre_penalty, post_penalty = get_end_token_ids(config), [], []
    if bias := config.get("sequence_bias"):
        pre_penalty.append(transformers.SequenceBiasLogitsProcessor(bias))
    if ngram_size := config.get("no_repeat_ngram_size"):
        post_penalty.append(transformers.NoRepeatNGramLogitsProcessor(ngram_size))
    if bad_words_ids := config.get("bad_words_ids"):
        post_penalty.append(transformers.NoBadWordsLogitsProcessor(bad_words_ids, end_ids or None))
    if end_ids and (min_length := config.get("min_length")):
        post_penalty.append(transformers.MinLengthLogitsProcessor(min_length, end_ids))
    if (forced_bos_id := config.get("forced_bos_token_id")) is not None:
        post_penalty.append(transformers.ForcedBOSTokenLogitsProcessor(forced_bos_id))
    if (forced_eos_id := config.get("forced_eos_token_id")) is not None:
        post_penalty.append(
            transformers.ForcedEOSTokenLogitsProcessor(
                prompt_length + max_new_tokens, forced_eos_id
            )
        )
    if suppressed_ids := config.get("begin_suppress_tokens"):
        begin_index = prompt_length + (forced_bos_id is not None and prompt_length == 1)
        post_penalty.append(
            transformers.SuppressTokensAtBeginLogitsProcessor(suppressed_ids, begin_index)
        )
    return pre_penalty, post_penalty
