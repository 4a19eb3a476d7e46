import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from tokentiming.cli import flags
from tokentiming.cli.replay import record_with_progress
from tokentiming.cli.startup import suspend_gc
from tokentiming.cli.terminal import print_stderr, print_tables, track_progress, write_stdout
from tokentiming.errors import InputError

if TYPE_CHECKING:
    from tokentiming.bench.ranking import Ranking
    from tokentiming.engine.loader import Loader

_MIN_RELIABLE_TOKENS = 300
# Small instruction-tuned models that the CPU back end supports, with their loaded size as a draft.
DEFAULT_DRAFT_SIZES_GB = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": 0.11,
    "ibm-granite/granite-4.0-350m": 0.29,
    "HuggingFaceTB/SmolLM2-360M-Instruct": 0.30,
    "Qwen/Qwen3-0.6B": 0.49,
}
# Draft bytes / target bytes. A larger draft seldom saves more time than it costs.
_MAX_DRAFT_SIZE_RATIO = 0.3


def pick(
    drafts: Annotated[
        list[str] | None,
        Argument(help="Candidates. Without any, small models that suit the target."),
    ] = None,
    model: flags.Model = None,
    prompts: flags.Prompts = None,
    template: flags.PromptTemplate = None,
    encoding: flags.Encoding = None,
    limit: flags.Limit = 8,
    max_tokens: flags.MaxTokens = 48,
    temperature: flags.Temperature = None,
    raw: flags.Raw = False,
    tokenizer: flags.Tokenizer = None,
    chat_template: flags.ChatTemplate = None,
    dtype: flags.Dtype = "auto",
    kv_cache_dtype: flags.KvCacheDtype = "auto",
    device: flags.Device = "auto",
    draft_device: flags.DraftDevice = None,
    trust_remote_code: flags.TrustRemoteCode = False,
    as_json: flags.Json = False,
) -> None:
    """Rank draft models by the speedup that they would bring on this machine."""
    options = flags.validate_options(
        max_tokens=max_tokens, temperature=temperature, seed=0, method="none"
    )
    benchmark_prompts = flags.load_benchmark_prompts(prompts, template, encoding, limit)
    model, _ = flags.resolve_model_names(model, None)

    with suspend_gc():
        from tokentiming.bench.ranking import Ranking
        from tokentiming.bench.tables import build_ranking_table
        from tokentiming.engine.engine import Engine
        from tokentiming.engine.loader import Loader

    loader = Loader(dtype, device, trust_remote_code, draft_device, kv_cache_dtype)
    target = loader.load_target(model, tokenizer, flags.read_chat_template(chat_template))
    if target.backend.capabilities.max_children == 0:
        raise InputError(f"{model} cannot roll its cache back, so no draft helps; use generate.")
    drafts = drafts or _select_default_drafts(model, target.backend.capabilities.weight_bytes)
    *_, recording = record_with_progress(
        Engine.from_parts(target), model, benchmark_prompts, options, raw
    )
    _check_completion_lengths([len(completion.token_ids) for completion in recording.answers])

    ranking = Ranking(recording, target)
    failures = _evaluate_drafts(ranking, drafts, loader, len(recording.answers))
    estimates = ranking.compute_estimates()

    best = estimates[0]
    argv = ["tokentiming", "generate", "-m", model, "-d"]
    argv += [best.draft or "none"] if best.speedup > 1 else ["none", "--method", "none"]
    forwarded_flags: dict[str, object] = {
        "--temperature": temperature,
        "--dtype": dtype,
        "--kv-cache-dtype": kv_cache_dtype,
        "--device": device,
        "--draft-device": draft_device,
        "--tokenizer": tokenizer,
        "--chat-template": chat_template,
    }
    for flag, value in forwarded_flags.items():
        argv += [flag, str(value)] if value not in ("auto", None) else []
    argv += ["--trust-remote-code"] * trust_remote_code + ["--raw"] * raw
    command = shlex.join([*argv, "Why is the sky blue?"])
    if as_json:
        rows = list(map(asdict, estimates))
        write_stdout(json.dumps({"ranking": rows, "failures": failures, "command": command}) + "\n")
    else:
        print_tables([build_ranking_table(estimates)])
        write_stdout(f"{command}\n")


def _select_default_drafts(model: str, target_bytes: int) -> list[str]:
    max_size_gb = max(
        _MAX_DRAFT_SIZE_RATIO * target_bytes / 1e9, min(DEFAULT_DRAFT_SIZES_GB.values())
    )
    names = [
        name
        for name, size in DEFAULT_DRAFT_SIZES_GB.items()
        if size <= max_size_gb and name != model
    ]
    print_stderr(
        f"No candidates were named, so these will be downloaded and tried: {', '.join(names)}"
    )
    return names


def _check_completion_lengths(lengths: list[int]) -> None:
    if not lengths:
        raise InputError("Every prompt was skipped; change --prompts.")
    if max(lengths) < 2:
        raise InputError("No answer is longer than a token; change the prompts or --max-tokens.")
    if (total := sum(lengths)) < _MIN_RELIABLE_TOKENS:
        print_stderr(
            f"The answers have only {total} tokens, so the estimates are rough; add prompts."
        )


def _evaluate_drafts(
    ranking: "Ranking", names: list[str], loader: "Loader", completion_count: int
) -> dict[str, str]:
    """Replay every completion with each draft. Return the error message of each that fails."""
    failures = {}

    @contextmanager
    def exclude_on_error(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # for example, out of memory
            ranking.candidates.pop(name, None)
            failures[name] = str(error) or type(error).__name__
            print_stderr(f"Left out {name}: {failures[name]}")

    names = [name for name in dict.fromkeys(names) if name != "none"]
    for name in track_progress(names, len(names), "Loading drafts"):
        with exclude_on_error(name):
            ranking.add_candidate(name, loader.load_draft(name))
    for _ in track_progress(range(completion_count), completion_count, "Trying drafts"):
        ranking.replay_next_completion(None)
        for name in (name for name in names if name not in failures):
            with exclude_on_error(name):
                ranking.replay_next_completion(name)
    return failures
