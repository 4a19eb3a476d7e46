"""Times configurations on prompts, interleaved so that machine speed drift affects all equally."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from tokentiming.bench.configurations import Configuration, ServerConfiguration
from tokentiming.bench.memory import PeakMemory
from tokentiming.bench.questions import BenchmarkPrompt
from tokentiming.bench.samples import Sample, compute_rep_n
from tokentiming.engine.prompts import build_chat_prompt
from tokentiming.errors import PromptTooLongError
from tokentiming.options import Options

_WARM_UP_MESSAGES = [{"role": "user", "content": "List the planets in order, with a word on each."}]
_WARM_UP_TOKENS = 24


def run_benchmark(
    configurations: Sequence[Configuration],
    prompts: Sequence[BenchmarkPrompt],
    options: Options,
    tokenizer: Any,
    raw: bool,
) -> Iterator[Sample]:
    """Yield a sample for every configuration and turn, including failed ones."""
    warm_up_options = replace(
        options, max_tokens=min(options.max_tokens or 1, _WARM_UP_TOKENS), min_tokens=0
    )
    for configuration in configurations:
        # A warm-up error recurs in the timed run, and is counted there.
        with contextlib.suppress(Exception):
            configuration.generate_completion(
                build_chat_prompt(_WARM_UP_MESSAGES, tokenizer, raw), warm_up_options
            )
    for index, prompt in enumerate(prompts):
        rotation = index % len(configurations)
        seeded_options = replace(options, seed=prompt.derive_seed(options.seed))
        for configuration in [*configurations[rotation:], *configurations[:rotation]]:
            yield from _run_conversation(configuration, prompt, seeded_options, tokenizer, raw)


def _run_conversation(
    configuration: Configuration,
    prompt: BenchmarkPrompt,
    options: Options,
    tokenizer: Any,
    raw: bool,
) -> Iterator[Sample]:
    """Yield a sample per turn. The history contains this configuration's own completions."""
    messages, previous_sample = prompt.messages, None
    for turn, text in enumerate([None, *prompt.later_turns], 1):
        if previous_sample:
            messages = [
                *messages,
                {"role": "assistant", "content": previous_sample.text},
                {"role": "user", "content": text},
            ]
        sample = Sample(
            configuration.name, prompt.task, prompt.line, turn, str(messages[-1].get("content"))
        )
        if previous_sample and previous_sample.error:
            sample = replace(
                sample, error="An earlier turn failed.", too_long=previous_sample.too_long
            )
        else:
            sample = _measure_turn(configuration, sample, messages, options, tokenizer, raw)
        previous_sample = sample
        yield sample


def _measure_turn(
    configuration: Configuration,
    base_sample: Sample,
    messages: list[dict[str, Any]],
    options: Options,
    tokenizer: Any,
    raw: bool,
) -> Sample:
    try:
        with PeakMemory() as peak:
            completion = configuration.generate_completion(
                build_chat_prompt(messages, tokenizer, raw), options
            )
    except Exception as error:  # a peer can raise any exception; record it in the sample
        return replace(
            base_sample,
            error=f"{type(error).__name__}: {error}",
            too_long=isinstance(error, PromptTooLongError),
        )
    return replace(
        base_sample,
        text=completion.text,
        tokens=completion.token_count,
        arrivals=[round(seconds, 6) for seconds in completion.arrival_times],
        rep_n=compute_rep_n(
            tokenizer.encode(completion.text, add_special_tokens=False, verbose=False)
        ),
        peak_bytes=None if isinstance(configuration, ServerConfiguration) else peak.peak_bytes,
        stats=completion.stats,
    )
