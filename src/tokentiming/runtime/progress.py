"""A terminal progress line for kernel compilation, which runs once per machine."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_progress_bars: list[Any] = []


def report_kernel_compiled() -> None:
    if not _progress_bars:
        from tqdm import tqdm

        bar_format = "Compiling kernels for this processor, once: {n} done [{elapsed}]"
        _progress_bars.append(tqdm(bar_format=bar_format, disable=None, leave=False))
    _progress_bars[0].update()


@contextmanager
def show_compile_progress() -> Iterator[None]:
    """Clear the progress line on exit."""
    try:
        yield
    finally:
        while _progress_bars:
            _progress_bars.pop().close()
