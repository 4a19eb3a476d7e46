"""Commands import the engine lazily, so that --help and invalid flags return immediately."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def suspend_gc() -> Iterator[None]:
    """Disable garbage collection during imports, where it takes a second and frees nothing."""
    gc.disable()
    try:
        yield
    finally:
        freeze_heap()
        gc.enable()


def freeze_heap() -> None:
    """Exclude the existing objects from garbage collection until the process exits.

    If torch is loaded, they must be collected at exit, or Triton reports them as leaks.
    """
    gc.freeze()
    atexit.register(lambda: gc.unfreeze() if "torch" in sys.modules else None)
