import textwrap
import time
from dataclasses import asdict, replace
from datetime import datetime
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from tokentiming.cli import flags
from tokentiming.cli.startup import suspend_gc
from tokentiming.cli.terminal import (
    escape_control_codes,
    print_stderr,
    print_tables,
    track_progress,
    write_stdout,
)

_SAVE_INTERVAL_S = 20


def bench(
    command: Context,
    model: flags.Model = None,
    drafts: flags.Drafts = None,
    methods: flags.Methods = None,
    peers: Annotated[
        list[str] | None,
        Option(
            "--peer",
            help="transformers, assisted (transformers with each draft), assisted=DRAFT, or an "
            "OpenAI-compatible server as URL or NAME=URL. Repeatable.",
        ),
    ] = None,
    prompts: flags.Prompts = None,
    template: flags.PromptTemplate = None,
    encoding: flags.Encoding = None,
    limit: flags.Limit = None,
    first_turn: Annotated[bool, Option("--first-turn", help="Leave out later turns.")] = False,
    max_tokens: flags.MaxTokens = 128,
    temperature: flags.Temperature = 0.0,
    top_k: flags.TopK = None,
    top_p: flags.TopP = None,
    min_p: flags.MinP = None,
    seed: flags.Seed = 0,
    raw: flags.Raw = False,
    tokenizer: flags.Tokenizer = None,
    chat_template: flags.ChatTemplate = None,
    template_kwargs: flags.TemplateKwargs = None,
    dtype: flags.Dtype = "auto",
    kv_cache_dtype: flags.KvCacheDtype = "auto",
    device: flags.Device = "auto",
    draft_device: flags.DraftDevice = None,
    trust_remote_code: flags.TrustRemoteCode = False,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="The JSON file; the HTML report goes beside it."),
    ] = None,
) -> None:
    """Time each draft and method, and any peers, against plain decoding."""
    overrides = flags.validate_options(
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        seed=seed,
        chat_template_kwargs=template_kwargs,
    )
    benchmark_prompts = flags.load_benchmark_prompts(prompts, template, encoding, limit)
    if first_turn:
        benchmark_prompts = [replace(prompt, later_turns=()) for prompt in benchmark_prompts]
    output = output or Path(f"bench-{datetime.now():%Y%m%d-%H%M%S}")
    stem = output.with_suffix("") if output.suffix in (".json", ".html") else output
    output, report_path = Path(f"{stem}.json"), Path(f"{stem}.html")
    flags.lock_new_outputs(command, output, report_path)

    with suspend_gc():
        from tokentiming import outputs
        from tokentiming.bench import report, runner
        from tokentiming.bench.configurations import EngineConfiguration
        from tokentiming.bench.samples import Benchmark
        from tokentiming.bench.suite import describe_drafts, load_configurations
        from tokentiming.bench.summary import summarize_benchmark
        from tokentiming.bench.tables import build_overview_tables, format_conclusion
        from tokentiming.engine.loader import Loader
        from tokentiming.engine.prompts import should_apply_chat_template

    model, draft_names = flags.resolve_model_names(model, drafts)
    loader = Loader(dtype, device, trust_remote_code, draft_device, kv_cache_dtype)
    baseline, other_configurations = load_configurations(
        loader,
        model,
        draft_names,
        methods or ["tree"],
        peers or [],
        tokenizer,
        flags.read_chat_template(chat_template),
    )
    configurations, target = [baseline, *other_configurations], baseline.engine.target
    settings = {
        "model": model,
        "path": target.backend.capabilities.description,
        "prompts": prompts.name if prompts else "built-in",
        "raw": raw,
    }
    benchmark = Benchmark(
        settings | overrides,
        arms=[configuration.name for configuration in configurations],
        peers=[
            configuration.name
            for configuration in configurations
            if not isinstance(configuration, EngineConfiguration)
        ],
        drafts=describe_drafts(configurations),
    )
    options = baseline.engine.resolve_options(
        overrides, should_apply_chat_template(target.tokenizer, raw)
    )
    samples = runner.run_benchmark(
        configurations, benchmark_prompts, options, target.tokenizer, raw
    )
    turn_count = sum(1 + len(prompt.later_turns) for prompt in benchmark_prompts)
    last_save_time = time.monotonic()
    try:
        for sample in track_progress(samples, turn_count * len(configurations), "Timing"):
            benchmark.samples.append(sample)
            # Save periodically, in case the process is killed.
            if time.monotonic() > last_save_time + _SAVE_INTERVAL_S:
                benchmark.save_json(output)
                last_save_time = time.monotonic()
            if sample.error:
                print_stderr(f"{sample.arm}, line {sample.line}: {sample.error}")
        benchmark.complete = True
    finally:  # save the finished samples after Ctrl-C too
        summary = summarize_benchmark(benchmark)
        write_stdout(textwrap.fill(escape_control_codes(format_conclusion(summary)), 100) + "\n\n")
        print_tables(build_overview_tables(summary))
        benchmark.save_json(output, asdict(summary))
        outputs.write_atomically(report_path, report.render_report(benchmark, summary))
        print_stderr(f"Wrote {output} and {report_path}")
