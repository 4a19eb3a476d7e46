"""Exact speculative decoding with any draft model, whatever its tokenizer."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokentiming.alignment.warping import Aligner as Aligner
    from tokentiming.alignment.warping import align as align
    from tokentiming.alignment.warping import transfer as transfer
    from tokentiming.drafting.chains import Paper as Paper
    from tokentiming.drafting.chains import Slem as Slem
    from tokentiming.drafting.chains import Tli as Tli
    from tokentiming.drafting.guesser import Guesser as Guesser
    from tokentiming.drafting.guesses import Guesses as Guesses
    from tokentiming.drafting.tree import Tree as Tree
    from tokentiming.engine.drop_in import accelerate as accelerate
    from tokentiming.engine.engine import Engine as Engine
    from tokentiming.errors import InputError as InputError
    from tokentiming.options import Options as Options
    from tokentiming.results import Chunk as Chunk
    from tokentiming.results import Result as Result
    from tokentiming.results import Stats as Stats

# Names are imported on first use, so that `--help` and `align` do not wait for Numba.
_NAMES_BY_MODULE = {
    "alignment.warping": ("Aligner", "align", "transfer"),
    "drafting.chains": ("Paper", "Slem", "Tli"),
    "drafting.guesser": ("Guesser",),
    "drafting.guesses": ("Guesses",),
    "drafting.tree": ("Tree",),
    "engine.drop_in": ("accelerate",),
    "engine.engine": ("Engine",),
    "errors": ("InputError",),
    "options": ("Options",),
    "results": ("Chunk", "Result", "Stats"),
}
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
__all__ = [name for name in _MODULE_BY_NAME if name != "accelerate" or find_spec("torch")]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "accelerate":
        from tokentiming.errors import require_torch

        require_torch(name)
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
