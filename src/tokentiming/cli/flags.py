"""Flags shared by several commands. Typer does not resolve `type` aliases."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

from tokentiming.cli.startup import suspend_gc
from tokentiming.cli.terminal import print_stderr
from tokentiming.errors import InputError

if TYPE_CHECKING:
    from tokentiming.bench.questions import BenchmarkPrompt
    from tokentiming.engine.engine import Engine

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFT = "openai-community/gpt2"

_METHOD_HELP = "tree, none, paper, slem, tli or module:object, with settings as in tree,band=4."

Model = Annotated[
    str | None,
    Option(
        "--model",
        "-m",
        help="The target: a GGUF file, a directory, a Hugging Face name (as in NAME:Q4_K_M for "
        f"GGUF) or an Ollama name. Without it, {DEFAULT_MODEL}, drafted by {DEFAULT_DRAFT}.",
    ),
]
Draft = Annotated[
    str | None, Option("--draft-model", "-d", help="A small model with any tokenizer, or none.")
]
Drafts = Annotated[
    list[str] | None, Option("--draft-model", "-d", help="A draft model, or none. Repeatable.")
]
Tokenizer = Annotated[
    str | None, Option(help="Take the target's tokenizer from this model, named as for --model.")
]
ChatTemplate = Annotated[
    Path | None, Option(help="A Jinja file to use instead of the target's chat template.")
]
TemplateKwargs = Annotated[
    dict[str, Any] | None,
    Option(
        "--chat-template-kwargs",
        parser=json.loads,
        metavar="JSON",
        help='Arguments of the chat template, as in {"enable_thinking": false}.',
    ),
]
Method = Annotated[str, Option(help=_METHOD_HELP)]
Methods = Annotated[list[str] | None, Option("--method", help=_METHOD_HELP + " Repeatable.")]
MaxTokens = Annotated[int | None, Option("--max-tokens", "-n", help="The most new tokens.")]
Temperature = Annotated[float | None, Option(help="0 is greedy. The default is the model's.")]
TopK = Annotated[int | None, Option(help="Keep this many of the likeliest tokens; 0 keeps all.")]
TopP = Annotated[float | None, Option(help="Keep the likeliest tokens up to this much mass.")]
MinP = Annotated[float | None, Option(help="Drop tokens below this share of the likeliest.")]
Seed = Annotated[
    int | None, Option(help="Makes sampling repeatable, with any draft. -1 is random.")
]
RepetitionPenalty = Annotated[float | None, Option(help="Above 1 discourages repeats; 1 is off.")]
Stop = Annotated[list[str] | None, Option(help="End before this text. Repeatable.")]
SystemPrompt = Annotated[str | None, Option(help="The chat's system message.")]
ShowSource = Annotated[bool, Option("--show-source", help="Colour each token by its proposer.")]
Json = Annotated[bool, Option("--json", help="Print the whole result as JSON.")]
Raw = Annotated[bool, Option("--raw", help="Continue the text as it is, with no chat template.")]
Dtype = Annotated[str, Option(help="auto (as stored), float32, bfloat16 or float16.")]
KvCacheDtype = Annotated[
    str, Option(help="auto, or int8 to store the target's keys and values in 8 bits (CPU only).")
]
Device = Annotated[str, Option(help="auto, cpu, or any torch device such as cuda:0.")]
DraftDevice = Annotated[str | None, Option(help="The draft's device. The default is --device.")]
MaxContext = Annotated[
    int | None,
    Option(help="The most tokens in a prompt and its answer. The default is the model's limit."),
]
CacheGb = Annotated[
    float | None,
    Option(min=0.001, max=1e6, help="GiB for all KV caches. The default is 80% of free memory."),
]
TrustRemoteCode = Annotated[
    bool, Option("--trust-remote-code", help="Allow code that comes with a model.")
]
Prompts = Annotated[
    Path | None, Option(help="CSV, TSV, JSON or JSONL, or text with one prompt a line.")
]
PromptTemplate = Annotated[
    str | None, Option(help='For --prompts: fill each from its row, as in "Summarize: {text}".')
]
Encoding = Annotated[
    str | None, Option(help="For --prompts that are not UTF-8 or UTF-16, as in cp1252.")
]
Limit = Annotated[int | None, Option(min=1, help="Use this many prompts, evenly across tasks.")]


def resolve_model_names(
    model: str | None, drafts: Sequence[str | None] | None
) -> tuple[str, list[str | None]]:
    """Return the target and draft names. `DEFAULT_DRAFT` applies only if `model` is None."""
    specified = [name for name in drafts or () if name is not None]
    draft_names = specified or [DEFAULT_DRAFT if model is None else "none"]
    target_name = DEFAULT_MODEL if model is None else model
    return target_name, [None if name == "none" else name for name in draft_names]


def load_engine(
    model: str | None,
    draft: str | None,
    dtype: str,
    device: str,
    draft_device: str | None,
    trust_remote_code: bool,
    tokenizer: str | None,
    chat_template: Path | None,
    max_context: int | None = None,
    cache_gb: float | None = None,
    *,
    kv_cache_dtype: str,
) -> "Engine":
    template = read_chat_template(chat_template)
    with suspend_gc():
        from tokentiming.engine.engine import Engine

    model, (draft,) = resolve_model_names(model, [draft])
    return Engine(
        model,
        draft,
        tokenizer=tokenizer,
        chat_template=template,
        dtype=dtype,
        device=device,
        draft_device=draft_device,
        trust_remote_code=trust_remote_code,
        max_context=max_context,
        cache_bytes=None if cache_gb is None else int(cache_gb * 2**30),
        kv_cache_dtype=kv_cache_dtype,
    )


def read_chat_template(path: Path | None) -> str | None:
    try:
        return path.read_text("utf-8-sig") if path else None
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8; save it as that.") from error


def validate_options(**options: Any) -> dict[str, Any]:
    """Return the options that are not None. An invalid one raises before any model loads."""
    from tokentiming.drafting.methods import parse_method
    from tokentiming.options import Options

    overrides = {name: value for name, value in options.items() if value is not None}
    parse_method(Options(**overrides).method)
    return overrides


def load_benchmark_prompts(
    path: Path | None, template: str | None, encoding: str | None, limit: int | None
) -> list["BenchmarkPrompt"]:
    from tokentiming.bench.questions import (
        BUILT_IN_PROMPTS,
        interleave_tasks,
        read_benchmark_prompts,
    )

    prompts = read_benchmark_prompts(path or BUILT_IN_PROMPTS, template, encoding, print_stderr)
    return interleave_tasks(prompts)[:limit]


def lock_new_outputs(command: Context, *paths: Path, flag: str = "--output") -> None:
    """Lock `paths`, and fail before the long run if one exists or its directory is invalid."""
    from tokentiming.outputs import lock_output_path

    for path in paths:
        command.with_resource(lock_output_path(path))
        if os.path.lexists(path):
            raise InputError(f"Cannot create {path} (File exists); change {flag}.")
