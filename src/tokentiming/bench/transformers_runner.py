"""transformers' `generate` as a benchmark configuration."""

import time
from dataclasses import dataclass
from typing import Any

import torch

from tokentiming.bench.configurations import TimedCompletion
from tokentiming.engine.chat_format import ChatFormat
from tokentiming.engine.prompts import Prompt, encode_prompt
from tokentiming.options import Options


class _TimingStreamer:
    """A transformers streamer that records arrival times. The first `put` has the prompt."""

    def __init__(self) -> None:
        self._start_time, self._has_received_prompt = time.perf_counter(), False
        self.arrival_times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        if self._has_received_prompt:
            self.arrival_times += [time.perf_counter() - self._start_time] * tokens.numel()
        self._has_received_prompt = True

    def end(self) -> None:
        pass


@dataclass(frozen=True)
class TransformersConfiguration:
    """transformers' `generate`: plain, or assisted by its own instance of a draft model."""

    name: str
    model: Any
    chat_format: ChatFormat
    max_context: int
    draft: Any = None
    tokenizers: tuple[Any, ...] = ()  # transformers tokenizers of `model` and `draft`

    def generate_completion(self, prompt: Prompt, options: Options) -> TimedCompletion:
        streamer, vocab_size = _TimingStreamer(), self.model.get_input_embeddings().num_embeddings
        ids, _ = encode_prompt(
            prompt,
            self.chat_format,
            options.chat_template_kwargs,
            vocab_size,
            self.max_context,
            vars(self.model.generation_config),
        )
        remaining_context = self.max_context - len(ids)
        torch.manual_seed(options.seed or 0)
        output = generate_with_transformers(
            self.model,
            ids,
            options,
            max_new_tokens=min(options.max_tokens or remaining_context, remaining_context),
            streamer=streamer,
            **self._build_assistant_kwargs(),
        )
        text = self.chat_format.tokenizer.decode(output, skip_special_tokens=True)
        return TimedCompletion(text, len(output), streamer.arrival_times[: len(output)])

    def _build_assistant_kwargs(self) -> dict[str, Any]:
        if self.draft is None:
            return {}
        vocab_sizes = {
            model.config.get_text_config().vocab_size for model in (self.model, self.draft)
        }
        tokenizer_kwargs = dict(
            zip(("tokenizer", "assistant_tokenizer"), self.tokenizers, strict=True)
        )
        return {"assistant_model": self.draft} | (tokenizer_kwargs if len(vocab_sizes) > 1 else {})


def generate_with_transformers(
    model: Any, ids: list[int], options: Options, **generate_kwargs: Any
) -> list[int]:
    """Return the new token ids. All sampling options are passed, since the defaults differ."""
    sampling = {name: getattr(options, name) for name in ("temperature", "top_k", "top_p", "min_p")}
    inputs = torch.tensor([ids], device=model.device)
    output = model.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        do_sample=options.temperature > 0,
        eos_token_id=list(options.end_token_ids) or None,
        repetition_penalty=float(options.repetition_penalty),
        stop_strings=None,  # transformers rejects the model's default without a tokenizer.
        **sampling if options.temperature else {},
        **generate_kwargs,
    )
    new_ids: list[int] = output[0, len(ids) :].tolist()
    return new_ids
