"""Records the target's completions, so that methods can be evaluated without the target."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from tokentiming.bench import files
from tokentiming.bench.questions import BenchmarkPrompt
from tokentiming.bench.timing import PassTimer
from tokentiming.engine.engine import Engine
from tokentiming.engine.prompts import build_chat_prompt, should_apply_chat_template
from tokentiming.errors import InputError
from tokentiming.runtime.costs import Costs

_TOP_LOGPROB_COUNT = 8
# The target's costs are measured this many times, a batch apart, since machine speed drifts.
_COST_MEASUREMENT_COUNT = 3
RECORDING_BATCH_SIZE = 16


@dataclass(frozen=True)
class RecordedCompletion:
    task: str
    messages: list[dict[str, Any]] | None  # None if the prompt was plain text
    prompt_ids: list[int]
    seed: int
    token_ids: list[int]
    top: list[list[tuple[int, float]]]  # per token, the top token ids and their logprobs


@dataclass(frozen=True)
class Recording:
    model: str
    vocab_size: int
    max_context: int
    max_children: int | None
    end_token_ids: list[int]
    temperature: float
    costs: Costs
    answers: list[RecordedCompletion] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # the reason for each skipped prompt

    def __post_init__(self) -> None:
        for number, completion in enumerate(self.answers, 1):
            ids = [
                *completion.prompt_ids,
                *completion.token_ids,
                *(token_id for top in completion.top for token_id, _ in top),
            ]
            token_count = len(completion.token_ids)
            is_complete = completion.prompt_ids and 0 < token_count == len(completion.top)
            if not is_complete or not 0 <= min(ids) <= max(ids) < self.vocab_size:
                raise ValueError(f"answer {number} has no token ids, or ids outside the vocabulary")
        if not 0 < len(self.costs.rows) == len(self.costs.seconds):
            raise ValueError("its costs are incomplete")

    def save_json(self, path: Path) -> None:
        files.save_json_file(path, "recording", asdict(self))

    @classmethod
    def from_file(cls, path: Path) -> "Recording":
        content = files.load_json_file(path, "recording")
        try:
            content["answers"] = [
                RecordedCompletion(**completion) for completion in content["answers"]
            ]
            content["costs"] = Costs(**content["costs"])
            return cls(**content)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} is damaged ({error}); record it again.") from error


def record_completions(
    engine: Engine,
    model: str,
    prompts: Sequence[BenchmarkPrompt],
    options: Mapping[str, Any],
    raw: bool,
) -> Iterator[Recording]:
    """Generate the first turn of each prompt, and yield the recording after each batch."""
    is_chat = should_apply_chat_template(engine.target.tokenizer, raw)
    capabilities = engine.target.backend.capabilities
    resolved = engine.resolve_options(options, is_chat)
    timer = PassTimer(engine.target.backend)
    recording = Recording(
        model,
        capabilities.vocab_size,
        engine.max_context,
        capabilities.max_children,
        list(resolved.end_token_ids),
        resolved.temperature,
        timer.measure_costs(),
    )
    for batch_start in range(0, len(prompts), RECORDING_BATCH_SIZE):
        requests = []
        for benchmark_prompt in prompts[batch_start : batch_start + RECORDING_BATCH_SIZE]:
            seeded_options = {
                **options,
                "logprobs": _TOP_LOGPROB_COUNT,
                "seed": benchmark_prompt.derive_seed(resolved.seed),
            }
            try:
                prompt = build_chat_prompt(benchmark_prompt.messages, engine.target.tokenizer, raw)
                requests.append((benchmark_prompt, engine.prepare_request(prompt, seeded_options)))
            except InputError as error:
                recording.skipped.append(f"line {benchmark_prompt.line}: {error}")
        results = engine.run_requests([request for _, request in requests])
        for (benchmark_prompt, request), result in zip(requests, results, strict=True):
            completion = RecordedCompletion(
                task=benchmark_prompt.task,
                messages=benchmark_prompt.messages if request.context.messages else None,
                prompt_ids=request.context.token_ids[: result.stats.prompt_tokens],
                seed=result.seed,
                token_ids=result.token_ids,
                top=[list(logprobs.top.items()) for logprobs in result.logprobs or ()],
            )
            recording.answers.append(completion)
        if batch_start < (_COST_MEASUREMENT_COUNT - 1) * RECORDING_BATCH_SIZE:
            recording = replace(recording, costs=timer.measure_costs())
        yield recording
