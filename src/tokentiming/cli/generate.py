import json
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option

from tokentiming.cli import flags
from tokentiming.cli.answers import print_completion, print_stats
from tokentiming.cli.terminal import print_stderr, read_text_argument, write_stdout
from tokentiming.errors import InputError


def generate(
    command: Context,
    prompt: Annotated[str | None, Argument(help="Read from stdin if left out, or -.")] = None,
    model: flags.Model = None,
    draft: flags.Draft = None,
    max_tokens: flags.MaxTokens = None,
    temperature: flags.Temperature = None,
    top_k: flags.TopK = None,
    top_p: flags.TopP = None,
    min_p: flags.MinP = None,
    repetition_penalty: flags.RepetitionPenalty = None,
    seed: flags.Seed = None,
    stop: flags.Stop = None,
    json_schema: Annotated[
        Path | None, Option(metavar="FILE", help="Constrain the answer to this JSON schema.")
    ] = None,
    regex: Annotated[str | None, Option(help="Constrain the answer to this regex.")] = None,
    system_prompt: flags.SystemPrompt = None,
    raw: flags.Raw = False,
    method: flags.Method = "tree",
    show_source: flags.ShowSource = False,
    prompts: flags.Prompts = None,
    template: flags.PromptTemplate = None,
    option_columns: Annotated[
        str | None,
        Option(
            metavar="NAMES",
            help="For --prompts: the columns that set options, as in max_tokens,stop, or none.",
        ),
    ] = None,
    encoding: flags.Encoding = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="For --prompts: the JSONL to write, or to resume."),
    ] = None,
    tokenizer: flags.Tokenizer = None,
    chat_template: flags.ChatTemplate = None,
    template_kwargs: flags.TemplateKwargs = None,
    max_context: flags.MaxContext = None,
    cache_gb: flags.CacheGb = None,
    dtype: flags.Dtype = "auto",
    kv_cache_dtype: flags.KvCacheDtype = "auto",
    device: flags.Device = "auto",
    draft_device: flags.DraftDevice = None,
    trust_remote_code: flags.TrustRemoteCode = False,
    as_json: flags.Json = False,
) -> None:
    """Answer a prompt, or a file of them. Text goes to stdout, and statistics to stderr."""
    options = flags.validate_options(
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        chat_template_kwargs=template_kwargs,
        stop=stop,
        json_schema=_read_schema(json_schema) if json_schema else None,
        regex=regex,
        method=method,
    )
    load_engine = partial(
        flags.load_engine,
        model,
        draft,
        dtype,
        device,
        draft_device,
        trust_remote_code,
        tokenizer,
        chat_template,
        max_context,
        cache_gb,
        kv_cache_dtype=kv_cache_dtype,
    )
    if prompts:
        if prompt is not None:
            raise InputError("Both a prompt and --prompts are given; omit one.")
        from tokentiming.batch.records import open_text_copy
        from tokentiming.batch.rows import PromptFile
        from tokentiming.batch.template import Template
        from tokentiming.cli.batch import BatchJob, ModelSettings, parse_option_columns
        from tokentiming.drafting.methods import parse_method, uses_ratio_test
        from tokentiming.outputs import lock_output_path

        if output:
            if output.exists() and not output.is_file():
                raise InputError(f"{output} is not a file; change --output, or omit it.")
            command.with_resource(lock_output_path(output))
        target, (draft,) = flags.resolve_model_names(model, [draft])
        uses_draft = uses_ratio_test(parse_method(method))
        overrides = list(filter(None, [tokenizer, flags.read_chat_template(chat_template)]))
        overrides += [f"kv_cache_dtype={kv_cache_dtype}"] if kv_cache_dtype != "auto" else []
        overrides += [f"max_context={max_context}"] if max_context else []
        settings = ModelSettings(target, dtype, overrides, (method, draft) if uses_draft else ())
        parsed_template = None if template is None else Template(template)
        columns = None if option_columns is None else parse_option_columns(option_columns)
        file = command.with_resource(open_text_copy(prompts, encoding))
        prompt_file = PromptFile(file, prompts, parsed_template, columns)
        chat_options = {"system": system_prompt, "raw": raw}
        BatchJob(prompt_file, output, settings, options, chat_options).run_job(load_engine)
        return
    batch_flags = {
        "output": output,
        "template": template,
        "encoding": encoding,
        "option-columns": option_columns,
    }
    for flag, value in batch_flags.items():
        if value is not None:
            raise InputError(f"--{flag} goes with --prompts; omit it for one prompt.")
    messages = [{"role": "user", "content": read_text_argument(prompt, "prompt")}]
    if system_prompt is not None:
        messages.insert(0, {"role": "system", "content": system_prompt})

    from tokentiming.engine.prompts import build_chat_prompt

    engine = load_engine()
    request = engine.prepare_request(
        build_chat_prompt(messages, engine.target.tokenizer, raw), options
    )
    if as_json:
        (result,) = engine.run_requests([request])
        write_stdout(json.dumps(asdict(result)) + "\n")
    else:
        result = print_completion(engine.stream_request(request), show_source)
    print_stats(result.stats, engine.target.backend.capabilities.description)
    if message := request.truncated_json_message:
        print_stderr(f"Error: {message}")
        raise Exit(1)


def _read_schema(path: Path) -> object:
    try:
        schema = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(
            f"Cannot read {path!s:.80} ({error.strerror}); --json-schema takes the path of a file."
        ) from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON ({error}); correct it.") from error
    if not isinstance(schema, dict):
        raise InputError(f"{path} contains {json.dumps(schema):.60}; a schema is a JSON object.")
    return schema
