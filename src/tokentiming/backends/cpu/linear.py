"""Single linear layers on the CPU kernels, for a model that another back end runs."""

from collections.abc import Callable

from tokentiming.arrays import Floats
from tokentiming.backends.cpu.codegen import isa
from tokentiming.backends.cpu.matmul.packing import Packer
from tokentiming.checkpoints.spec import Linear

KERNEL_NAME = isa.FLOAT_ISA_NAME


class LinearPacker:
    def __init__(self) -> None:
        self._packer = Packer()

    def pack_linear(self, linear: Linear) -> Callable[[Floats], Floats]:
        """Return `linear` as a function with a packed copy, so its weights may be freed."""
        matrix = self._packer.pack_matrix([linear], linear.weight.format)
        self._packer.flush_pending()
        return matrix
