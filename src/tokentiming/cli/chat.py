import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from tokentiming.cli import flags
from tokentiming.cli.answers import print_completion, print_stats
from tokentiming.cli.keyboard import read_user_messages
from tokentiming.cli.terminal import print_stderr
from tokentiming.errors import InputError

if TYPE_CHECKING:
    from tokentiming.chat.conversation import Conversation
    from tokentiming.decoding.request import Request

_HELP = """\
/clear     Start the conversation over
/exit      End, as Ctrl-D does
/help      Show this
Ctrl-C     Stop an answer
Up, Down   Go through earlier messages; Ctrl-R searches them
Alt-Enter  Break the line. A pasted block is one message."""


def chat(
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
    system_prompt: flags.SystemPrompt = None,
    raw: flags.Raw = False,
    method: flags.Method = "tree",
    show_source: flags.ShowSource = False,
    max_context: flags.MaxContext = None,
    cache_gb: flags.CacheGb = None,
    tokenizer: flags.Tokenizer = None,
    chat_template: flags.ChatTemplate = None,
    template_kwargs: flags.TemplateKwargs = None,
    dtype: flags.Dtype = "auto",
    kv_cache_dtype: flags.KvCacheDtype = "auto",
    device: flags.Device = "auto",
    draft_device: flags.DraftDevice = None,
    trust_remote_code: flags.TrustRemoteCode = False,
) -> None:
    """Talk with a model. Ctrl-C stops an answer, /help lists the commands, and Ctrl-D ends."""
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
        method=method,
    )
    engine = flags.load_engine(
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
    # Reject options that these models do not support before the first message.
    engine.prepare_request([0], options)

    from tokentiming.chat.conversation import Conversation

    conversation = Conversation(engine, system_prompt, raw)
    if not engine.target.tokenizer.chat_template:
        print_stderr("This model has no chat template, so it continues the turns as plain text.")
    if sys.stdin.isatty():
        print_stderr("Ctrl-C stops an answer, /help lists the commands, and Ctrl-D ends.")
    for line in read_user_messages():
        if command := _parse_command(line, str(engine.target.tokenizer.chat_template)):
            if command in ("/exit", "/quit"):
                return
            _run_command(command, conversation)
            continue
        try:
            _run_turn(conversation, line, options, show_source)
        except InputError as error:
            print_stderr(f"Error: {error}")
        except KeyboardInterrupt:
            print_stderr("Stopped before the answer began; that message is left out.")


def _parse_command(line: str, chat_template: str) -> str | None:
    """Return the slash command in `line`, or None for a path, multiline text or /no_think.

    /think and /no_think go to the model only if `chat_template` mentions thinking.
    """
    match = re.fullmatch(r"(/[A-Za-z?][\w-]*)[:!?.,]*( .*)?", line)
    if not match or (match[1] in ("/think", "/no_think") and "think" in chat_template):
        return None
    return line.lower() if match[2] else match[1].lower()


def _run_command(command: str, conversation: "Conversation") -> None:
    if command == "/clear":
        conversation.clear_history()
        print_stderr("The conversation starts over.")
    elif command in ("/help", "/?"):
        print_stderr(_HELP)
    else:
        print_stderr(f"{command:.60} is not a command, so nothing was sent; /help lists them.")


def _run_turn(
    conversation: "Conversation", line: str, options: dict[str, Any], show_source: bool
) -> None:
    engine = conversation.engine
    exchange = conversation.prepare_exchange(line, options)
    if exchange.dropped_turn_count:
        print_stderr(
            f"The context of {engine.max_context} tokens is full. "
            f"Oldest turns forgotten: {exchange.dropped_turn_count}"
        )
    with _defer_interrupts(exchange.request) as interrupts:
        result = print_completion(
            engine.stream_request(exchange.request), show_source, exchange.turn
        )
    conversation.record_exchange(exchange, result)
    if interrupts:
        print_stderr("Stopped.")
    elif result.finish_reason == "length":
        print_stderr("The answer was cut off at the limit of tokens.")
    print_stats(result.stats, engine.target.backend.capabilities.description)


@contextmanager
def _defer_interrupts(request: "Request") -> Iterator[list[bool]]:
    """Defer Ctrl-C to the next token, since interrupting a forward pass would lose the cache."""
    interrupts: list[bool] = []
    request.token_callbacks.insert(0, lambda *_: bool(interrupts))

    def handle_sigint(*_: object) -> None:
        if not request.context.output_tokens:
            raise KeyboardInterrupt
        interrupts.append(True)

    previous_handler = signal.signal(signal.SIGINT, handle_sigint)
    try:
        yield interrupts
    finally:
        signal.signal(signal.SIGINT, previous_handler)
