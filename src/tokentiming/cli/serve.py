import gc
import signal
import socket
import sys
from typing import Annotated

from typer import Option

from tokentiming.cli import flags
from tokentiming.cli.startup import freeze_heap, suspend_gc
from tokentiming.cli.terminal import print_stderr
from tokentiming.errors import InputError
from tokentiming.server.limits import DEFAULT_MAX_QUEUE


def serve(
    model: flags.Model = None,
    draft: flags.Draft = None,
    host: Annotated[str, Option(help="Any but loopback needs an API key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        str | None,
        Option(envvar="TOKENTIMING_API_KEY", help="Required on every route but /health."),
    ] = None,
    allow_no_key: Annotated[
        bool, Option("--allow-no-key", help="Serve any address and Host header without an API key.")
    ] = False,
    allow_origin: Annotated[
        list[str] | None, Option(help="Web pages of this origin may call (CORS). Repeatable.")
    ] = None,
    single_owner: Annotated[
        bool,
        Option("--single-owner", help="All callers trust each other: share any cached prefix."),
    ] = False,
    served_model_name: Annotated[
        str | None, Option(help="The model's name in replies. The default is --model.")
    ] = None,
    method: flags.Method = "tree",
    max_queue: Annotated[
        int, Option(min=1, help="Running and waiting requests; more get a 429.")
    ] = DEFAULT_MAX_QUEUE,
    max_context: flags.MaxContext = None,
    cache_gb: flags.CacheGb = None,
    tokenizer: flags.Tokenizer = None,
    chat_template: flags.ChatTemplate = None,
    dtype: flags.Dtype = "auto",
    kv_cache_dtype: flags.KvCacheDtype = "auto",
    device: flags.Device = "auto",
    draft_device: flags.DraftDevice = None,
    trust_remote_code: flags.TrustRemoteCode = False,
) -> None:
    """Serve OpenAI's and Anthropic's APIs."""
    import uvicorn

    from tokentiming.server.guards import is_loopback, validate_origins

    flags.validate_options(method=method)
    if api_key is not None and not (api_key := api_key.strip()):
        raise InputError("The API key is empty; give one, or omit --api-key.")
    if not (api_key or allow_no_key or is_loopback(host)):
        raise InputError(
            f"Anyone who can reach {host!r} could use the model; set --api-key, or --allow-no-key."
        )
    origins = validate_origins(allow_origin or (), bool(api_key))
    with _bind_socket(host, port) as listener:  # bind first, since loading is slow
        with suspend_gc():
            from tokentiming.server.app import create_app
            from tokentiming.server.connections import configure_server
            from tokentiming.server.request_log import log_to_stderr

        name = served_model_name or flags.resolve_model_names(model, None)[0]
        engine = flags.load_engine(
            model, draft, dtype, device, draft_device, trust_remote_code, tokenizer, chat_template,
            max_context, cache_gb, kv_cache_dtype=kv_cache_dtype,
        )  # fmt: skip
        app = create_app(
            engine,
            name,
            api_key=api_key,
            method=method,
            max_queue=max_queue,
            single_owner=single_owner,
            allow_no_key=allow_no_key,
            allow_origins=origins,
        )
        log_to_stderr()
        gc.collect()
        # Otherwise a full garbage collection traverses every imported module during a stream.
        freeze_heap()
        listener.listen()
        address = f"[{host}]" if ":" in host else host
        print_stderr(f"Serving {name} at http://{address}:{listener.getsockname()[1]}/v1")
        # uvicorn drains running requests, then re-raises the signal. Ignore it to exit cleanly.
        signal.signal(signal.SIGTERM, lambda *_: None)
        uvicorn.Server(configure_server(app)).run([listener])


def _bind_socket(host: str, port: int) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    if sys.platform != "win32":  # there, SO_REUSEADDR allows binding a port that is in use
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    try:
        listener.bind((host, port))
    except (OSError, TypeError) as error:
        listener.close()
        cause = getattr(error, "strerror", None) or error
        raise InputError(
            f"Cannot listen on {host}:{port} ({cause}); change --host or --port."
        ) from error
    return listener
