"""`accelerate`: this engine behind the interface of transformers' `generate`."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
import transformers
from transformers.generation import GenerateDecoderOnlyOutput

from tokentiming.backends.pytorch.loading import to_transformers_tokenizer
from tokentiming.decoding.request import Request
from tokentiming.engine.engine import Engine
from tokentiming.engine.generation_config import get_end_token_ids
from tokentiming.engine.torch_callbacks import bind_to_device
from tokentiming.errors import InputError

logger = logging.getLogger(__name__)

# transformers' defaults for settings that neither the call nor the generation config sets.
_TRANSFORMERS_TOP_K, _TRANSFORMERS_NEW_TOKENS = 50, 20
_UNSUPPORTED_OUTPUTS = (
    "output_attentions",
    "output_hidden_states",
    "output_scores",
    "output_logits",
)
_ROW_INDEPENDENT_CALLBACKS = (  # stateless, and identical for every row
    transformers.MaxLengthCriteria,
    transformers.MinLengthLogitsProcessor,
    transformers.MinNewTokensLengthLogitsProcessor,
    transformers.NoBadWordsLogitsProcessor,
    transformers.NoRepeatNGramLogitsProcessor,
    transformers.RepetitionPenaltyLogitsProcessor,
    transformers.SequenceBiasLogitsProcessor,
    transformers.StopStringCriteria,
    transformers.SuppressTokensLogitsProcessor,
)


class AcceleratedModel:
    """A proxy for the model. Attributes other than `generate` and `engine` are delegated to it."""

    def __init__(self, model: Any, engine: Engine) -> None:
        self.engine = engine
        self._model = model

    def __getattr__(self, name: str) -> Any:
        if name == "_model":  # accessed before it is set, during a copy
            raise AttributeError(name)
        return getattr(self._model, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`transformers.pipeline` identifies a model by its class."""
        return type(self._model)

    def __call__(self, *arguments: Any, **keyword_arguments: Any) -> Any:
        return self._model(*arguments, **keyword_arguments)

    def generate(
        self,
        inputs: torch.Tensor | None = None,
        generation_config: Any = None,
        logits_processor: Any = None,
        stopping_criteria: Any = None,
        *,
        input_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        streamer: Any = None,
        tokenizer: Any = None,  # for stop strings; defaults to the engine's tokenizer
        method: Any = None,
        **settings: Any,
    ) -> Any:
        """Same interface as transformers' `generate`. Sampling follows `torch.manual_seed`."""
        config = self._merge_config(generation_config, settings)
        name, ids = ("input_ids", input_ids) if inputs is None else ("inputs", inputs)
        if not isinstance(ids, torch.Tensor) or ids.dim() != 2 or not ids.numel():
            raise InputError(f"{name} is missing or not 2-D; pass a [batch, length] tensor.")
        setting_names = _map_options_to_settings(config)
        return_sequence_count = _pop_return_sequence_count(config)
        _resolve_new_token_limits(config, ids.shape[1])
        if streamer is not None and len(ids) * return_sequence_count > 1:
            cause = "a batch of one" if len(ids) > 1 else "num_return_sequences=1"
            raise InputError(f"A streamer follows one row; pass {cause}.")
        callbacks = [*(logits_processor or ()), *(stopping_criteria or ())]
        batch_dependent = [
            callback for callback in callbacks if type(callback) not in _ROW_INDEPENDENT_CALLBACKS
        ]
        if len(ids) * return_sequence_count > 1 and batch_dependent:
            # Rows advance independently, so a callback cannot receive the whole batch at one step.
            logger.warning(
                "%s may need the whole batch, so nothing is sped up.",
                type(batch_dependent[0]).__name__,
            )
            settings |= {"attention_mask": attention_mask, "tokenizer": tokenizer}
            return self._model.generate(
                ids, generation_config, logits_processor, stopping_criteria, **settings
            )
        processors = [bind_to_device(callback, ids.device) for callback in logits_processor or ()]
        criteria = [bind_to_device(callback, ids.device) for callback in stopping_criteria or ()]
        # In transformers, a stop string may start in the prompt.
        if stop_strings := config.pop("stop_strings", None):
            criteria.append(
                transformers.StopStringCriteria(tokenizer or self._tokenizer, stop_strings)
            )
        rows = [
            row
            for row in _strip_padding(ids, attention_mask, config)
            for _ in range(return_sequence_count)
        ]
        ids, requests = ids.repeat_interleave(return_sequence_count, 0), []
        for row, padded_prompt in zip(rows, ids.tolist(), strict=True):
            options = {
                "logits_processors": processors,
                "stopping_criteria": criteria,
                "seed": int(torch.randint(2**62, ())) if config.get("do_sample") else None,
                "method": method,
            }
            with _rename_options_in_errors(setting_names, settings):
                requests.append(self.engine.prepare_request(row, options, config, padded_prompt))
        if streamer is not None:
            self._stream_tokens(requests[0], ids, streamer)
        else:
            self.engine.run_requests(requests)
        sequences = _append_padded_outputs(
            ids, [request.context.output_ids for request in requests], config
        )
        if config.get("return_dict_in_generate"):
            return GenerateDecoderOnlyOutput(sequences=sequences)
        return sequences

    @cached_property
    def _tokenizer(self) -> Any:
        return to_transformers_tokenizer(self.engine.target.tokenizer)

    def _merge_config(self, generation_config: Any, settings: dict[str, Any]) -> dict[str, Any]:
        config: dict[str, Any] = self.generation_config.to_dict()
        if generation_config is not None:
            config |= {
                name: value
                for name, value in generation_config.to_dict().items()
                if value is not None
            }
        unsupported = [k for k, value in settings.items() if k not in config and value is not None]
        config |= settings
        if config.get("return_dict_in_generate"):
            unsupported += [name for name in _UNSUPPORTED_OUTPUTS if config.get(name)]
        if unsupported:
            raise InputError(f"{unsupported[0]} is not supported; omit it, or use model.generate.")
        if config.get("top_k") is None and "top_k" not in settings:
            config["top_k"] = _TRANSFORMERS_TOP_K
        return config

    def _stream_tokens(self, request: Request, ids: torch.Tensor, streamer: Any) -> None:
        streamer.put(ids.cpu())
        try:
            for chunk in self.engine.stream_request(request):
                streamer.put(torch.tensor([chunk.token_id]))
        finally:
            streamer.end()


def accelerate(model: Any, draft: Any = None, **settings: Any) -> AcceleratedModel:
    """Wrap a loaded model without modifying it. `settings` are the arguments of `Engine`."""
    if not isinstance(model, torch.nn.Module):
        raise InputError("accelerate takes a loaded model; for a name or a directory, use Engine.")
    return AcceleratedModel(model, Engine(model, draft, **settings))


def _pop_return_sequence_count(config: dict[str, Any]) -> int:
    return_sequence_count = config.pop("num_return_sequences", None)
    if return_sequence_count is None or return_sequence_count == 1:
        return 1
    if (
        not isinstance(return_sequence_count, int)
        or return_sequence_count < 1
        or not config.get("do_sample")
    ):
        raise InputError(
            f"num_return_sequences is {return_sequence_count!r}; use 1, or more with "
            "do_sample=True."
        )
    return return_sequence_count


def _resolve_new_token_limits(config: dict[str, Any], padded_length: int) -> None:
    """Convert `max_length` and `min_length`, which include the padded prompt, to new tokens."""
    if config.get("max_new_tokens") is None:
        if (max_length := config.get("max_length")) and max_length <= padded_length:
            raise InputError(
                f"max_length is {max_length} for {padded_length} tokens; set max_new_tokens."
            )
        config["max_new_tokens"] = (
            max_length - padded_length if max_length else _TRANSFORMERS_NEW_TOKENS
        )
    if min_length := config.pop("min_length", None):
        config["min_new_tokens"] = config.get("min_new_tokens") or max(
            min_length - padded_length, 0
        )


def _map_options_to_settings(config: dict[str, Any]) -> dict[str, str]:
    """Map each engine option to the transformers setting that it was derived from."""
    uses_max_new_tokens = config.get("max_new_tokens") is not None or not config.get("max_length")
    uses_min_new_tokens = config.get("min_new_tokens") or not config.get("min_length")
    return {
        "max_tokens": "max_new_tokens" if uses_max_new_tokens else "max_length",
        "min_tokens": "min_new_tokens" if uses_min_new_tokens else "min_length",
        "end_token_ids": "eos_token_id",
        "logits_processors": "logits_processor",
    }


@contextmanager
def _rename_options_in_errors(
    setting_names: dict[str, str], settings: dict[str, Any]
) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        message = re.sub(r"\w+", lambda match: setting_names.get(match[0], match[0]), str(error))
        if message.partition("=")[0] in settings:
            message = message.replace("remove it from the generation config", "omit it")
        raise InputError(message) from error


def _strip_padding(
    ids: torch.Tensor, mask: torch.Tensor | None, config: dict[str, Any]
) -> list[list[int]]:
    if mask is None:  # infer the mask from pad_token_id, as transformers does
        pad_id = config.get("pad_token_id")
        # No token id is -1, so comparing with -1 masks nothing.
        mask = ids.ne(-1 if pad_id is None or pad_id in get_end_token_ids(config) else pad_id)
    if mask.shape != ids.shape or not mask[:, -1].all():
        raise InputError("attention_mask must match input_ids and end in ones; pad on the left.")
    return [row[row_mask.bool()].tolist() for row, row_mask in zip(ids, mask, strict=True)]


def _append_padded_outputs(
    ids: torch.Tensor, outputs: list[list[int]], config: dict[str, Any]
) -> Any:
    pad_id = next(
        t for t in (config.get("pad_token_id"), *get_end_token_ids(config), 0) if t is not None
    )
    max_output_length = max(map(len, outputs))
    rows = [output + [pad_id] * (max_output_length - len(output)) for output in outputs]
    return torch.cat([ids, ids.new_tensor(rows)], 1)
