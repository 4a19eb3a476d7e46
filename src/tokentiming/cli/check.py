from typing import Annotated

from typer import Exit, Option

from tokentiming.cli import flags
from tokentiming.cli.startup import suspend_gc
from tokentiming.cli.terminal import write_stdout
from tokentiming.errors import require_torch


def check(
    model: flags.Model = None,
    draft: flags.Draft = None,
    method: flags.Method = "tree",
    prompts: flags.Prompts = None,
    template: flags.PromptTemplate = None,
    encoding: flags.Encoding = None,
    limit: flags.Limit = 4,
    max_tokens: flags.MaxTokens = 32,
    samples: Annotated[int, Option(min=50, help="Draws for each test of frequencies.")] = 1000,
    raw: flags.Raw = False,
    tokenizer: flags.Tokenizer = None,
    chat_template: flags.ChatTemplate = None,
    dtype: flags.Dtype = "auto",
    kv_cache_dtype: flags.KvCacheDtype = "auto",
    device: flags.Device = "auto",
    draft_device: flags.DraftDevice = None,
    trust_remote_code: flags.TrustRemoteCode = False,
) -> None:
    """Test that a method gives the target's own output. Exits with 1 on a fault."""
    flags.validate_options(method=method, max_tokens=max_tokens)
    benchmark_prompts = flags.load_benchmark_prompts(prompts, template, encoding, limit)
    require_torch("check, which compares with transformers,")

    with suspend_gc():
        from tokentiming.bench.check import Checker
        from tokentiming.engine.loader import Loader
        from tokentiming.engine.prompts import build_chat_prompt

    engine = flags.load_engine(
        model, draft, dtype, device, draft_device, trust_remote_code, tokenizer, chat_template,
        kv_cache_dtype=kv_cache_dtype,
    )  # fmt: skip
    reference = Loader(dtype, device, trust_remote_code).load_transformers_model(
        flags.resolve_model_names(model, None)[0]
    )
    checker, fault_count = Checker(engine, reference, method, max_tokens, samples), 0
    chat_prompts = [
        build_chat_prompt(prompt.messages, engine.target.tokenizer, raw)
        for prompt in benchmark_prompts
    ]
    for finding in checker.run_checks(chat_prompts):
        write_stdout(f"{finding.status:<9}{finding.test_name}: {finding.detail}\n")
        fault_count += finding.status == "FAULT"
    write_stdout(f"Faults found: {fault_count}\n")
    raise Exit(1 if fault_count else 0)
