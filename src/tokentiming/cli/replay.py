"""`tokentiming record` and `tokentiming replay`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

from tokentiming.cli import flags
from tokentiming.cli.startup import suspend_gc
from tokentiming.cli.terminal import print_stderr, print_tables, track_progress
from tokentiming.errors import InputError

if TYPE_CHECKING:
    from tokentiming.bench.questions import BenchmarkPrompt
    from tokentiming.bench.recording import Recording
    from tokentiming.engine.engine import Engine


def record(
    command: Context,
    output: Annotated[Path, Option("--output", "-o", help="The JSON file to write.")],
    model: flags.Model = None,
    prompts: flags.Prompts = None,
    template: flags.PromptTemplate = None,
    encoding: flags.Encoding = None,
    limit: flags.Limit = None,
    max_tokens: flags.MaxTokens = 128,
    temperature: flags.Temperature = 0.0,
    seed: flags.Seed = 0,
    raw: flags.Raw = False,
    tokenizer: flags.Tokenizer = None,
    chat_template: flags.ChatTemplate = None,
    template_kwargs: flags.TemplateKwargs = None,
    dtype: flags.Dtype = "auto",
    kv_cache_dtype: flags.KvCacheDtype = "auto",
    device: flags.Device = "auto",
    trust_remote_code: flags.TrustRemoteCode = False,
) -> None:
    """Keep the target's answers, and the cost of its passes, for replay."""
    options = flags.validate_options(
        max_tokens=max_tokens,
        temperature=temperature,
        seed=seed,
        chat_template_kwargs=template_kwargs,
        method="none",
    )
    benchmark_prompts = flags.load_benchmark_prompts(prompts, template, encoding, limit)
    flags.lock_new_outputs(command, output)

    model, _ = flags.resolve_model_names(model, None)
    engine = flags.load_engine(
        model, None, dtype, device, None, trust_remote_code, tokenizer, chat_template,
        kv_cache_dtype=kv_cache_dtype,
    )  # fmt: skip
    model = tokenizer or model  # replay needs only the tokenizer
    model = str(Path(model).absolute()) if Path(model).exists() else model
    for recording in record_with_progress(engine, model, benchmark_prompts, options, raw):
        recording.save_json(output)
    print_stderr(f"Wrote {len(recording.answers)} answers to {output}")


def record_with_progress(
    engine: "Engine",
    model: str,
    benchmark_prompts: list["BenchmarkPrompt"],
    options: dict[str, Any],
    raw: bool,
) -> Iterator["Recording"]:
    """Yield the recording after each batch, with a progress bar, then list skipped prompts."""
    from tokentiming.bench.recording import RECORDING_BATCH_SIZE, record_completions

    snapshots = record_completions(engine, model, benchmark_prompts, options, raw)
    batch_count = -(-len(benchmark_prompts) // RECORDING_BATCH_SIZE)
    for recording in track_progress(snapshots, batch_count, "Running the target"):
        yield recording
    for reason in recording.skipped:
        print_stderr(f"Skipped {reason}")


def replay(
    file: Annotated[Path, Argument(help="What record wrote.")],
    drafts: flags.Drafts = None,
    methods: flags.Methods = None,
    dtype: flags.Dtype = "auto",
    device: flags.Device = "auto",
    trust_remote_code: flags.TrustRemoteCode = False,
) -> None:
    """Score drafts and methods on a recording, without loading the target."""
    with suspend_gc():
        from tokentiming.alignment.vocabulary import Vocabulary
        from tokentiming.bench.recording import Recording
        from tokentiming.bench.replay import replay_recording
        from tokentiming.bench.suite import build_draft_method_pairs, describe_draft
        from tokentiming.bench.tables import build_draft_tables, build_replay_table
        from tokentiming.drafting.methods import parse_method
        from tokentiming.engine.loader import Loader

    recording = Recording.from_file(file)
    if not recording.answers:
        raise InputError(f"{file} holds no answers; record it again with prompts that fit.")
    _, draft_names = flags.resolve_model_names(recording.model, drafts)
    pairs = build_draft_method_pairs(draft_names, methods or ["tree"])
    loader = Loader(dtype, device, trust_remote_code)
    vocabulary = Vocabulary(loader.load_tokenizer(recording.model))
    loaded_drafts = {name: loader.load_draft(name) if name else None for name in draft_names}
    stats_by_configuration, descriptions = {}, {}
    for configuration, (draft, method) in pairs.items():
        stats = replay_recording(recording, vocabulary, loaded_drafts[draft], parse_method(method))
        stats_by_configuration[configuration] = list(
            track_progress(stats, len(recording.answers), "Replaying")
        )
        if draft_model := loaded_drafts[draft]:
            descriptions[configuration] = describe_draft(draft_model, method)
    print_tables(
        [
            build_replay_table(stats_by_configuration, recording.costs.seconds[0]),
            *build_draft_tables(descriptions),
        ]
    )
