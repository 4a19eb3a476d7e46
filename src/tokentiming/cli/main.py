"""The `tokentiming` command."""

import os
import signal
import sys
from typing import Annotated

import typer

from tokentiming.cli import align, bench, chat, check, generate, pick, replay, serve
from tokentiming.cli.terminal import configure_standard_streams, print_stderr
from tokentiming.errors import InputError

_EXTRAS = {
    "bench": ("httpx", "matplotlib", "scipy"),
    "torch": ("accelerate", "torch"),
    "serve": ("fastapi", "prometheus_client", "pydantic", "starlette", "uvicorn"),
}

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
for command in (
    *(generate.generate, chat.chat, serve.serve, pick.pick, align.align),
    *(bench.bench, check.check, replay.record, replay.replay),
):
    app.command()(command)


@app.callback(invoke_without_command=True)
def _configure_process(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Generate faster, with the same output, with any small draft model."""
    if version:
        from importlib import metadata

        print("tokentiming", metadata.version("tokentiming"))
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # Otherwise NumPy's BLAS threads busy-wait during startup.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # By default, idle OpenMP threads spin for milliseconds, which stalls torch on a busy machine.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")


def main() -> None:
    configure_standard_streams()
    if sys.stdout is None:
        sys.exit(
            _report_error("Standard output is closed; redirect it to a file, or to /dev/null.")
        )
    try:
        status = app(standalone_mode=False)
        sys.stdout.flush()
    except InputError as error:
        status = _report_error(str(error))
    except typer.TyperException as error:
        status = _report_error(f"{error.format_message().rstrip('.')}; see tokentiming --help.")
    except ModuleNotFoundError as error:
        missing_module = (error.name or "").partition(".")[0]
        extra = next((name for name, modules in _EXTRAS.items() if missing_module in modules), None)
        if extra is None:
            raise
        status = _report_error(
            f'This command needs {missing_module}; in a clone, run: pip install ".[{extra}]"'
        )
    except OSError as error:  # for example, a full disk
        status = _report_error(f"{error.filename or 'The output'}: {error.strerror or error}.")
        # Otherwise Python flushes stdout again at exit, and prints a second error.
        sys.stdout = None
    except (KeyboardInterrupt, typer.Abort):
        status = 128 + signal.SIGINT
    sys.exit(status)


def _report_error(message: str) -> int:
    print_stderr("Error: " + " ".join(message.split()))
    return 2
