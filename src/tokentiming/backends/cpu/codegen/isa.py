"""This processor's instruction sets, as Numba reports them (so `NUMBA_CPU_FEATURES` applies)."""

from llvmlite.binding import get_process_triple
from numba.core import codegen, config
from numba.core.registry import cpu_target

_APPLE_SILICON_TRIPLES = ("arm64-apple-", "aarch64-apple-")
_APPLE_SILICON_FEATURES = "+neon,+fp-armv8,+dotprod"  # of the M1 and all later models


def _configure_features() -> set[str]:
    """Return the features that Numba compiles for. On Apple silicon, add those that LLVM omits.

    Numba reads `config.CPU_FEATURES` once, when it creates its code generator. The result comes
    from that generator, since an instruction outside its features would abort the process.
    """
    if config.CPU_FEATURES is None and get_process_triple().startswith(_APPLE_SILICON_TRIPLES):
        host_features = codegen.get_host_cpu_features()
        config.CPU_FEATURES = f"{_APPLE_SILICON_FEATURES},{host_features}".rstrip(",")
    _triple, _cpu_name, features = cpu_target.target_context.codegen().magic_tuple()
    return set(features.split(","))


_FEATURES = _configure_features()

IS_X86 = "+sse2" in _FEATURES
HAS_FLOAT16 = not _FEATURES.isdisjoint({"+f16c", "+fp-armv8"})  # float16 conversion instructions
HAS_AVX2 = "+avx2" in _FEATURES
HAS_AVX512 = HAS_AVX2 and "+avx512bw" in _FEATURES
# Only AMD has SSE4a. Intel's dot product of bfloat16 is slower than widening and multiplying.
HAS_BF16_DOT = HAS_AVX512 and {"+avx512bf16", "+sse4a"} <= _FEATURES
HAS_VNNI = HAS_AVX2 and ("+avx512vnni" if HAS_AVX512 else "+avxvnni") in _FEATURES
HAS_PAIR_SUMS = HAS_AVX2 and not HAS_VNNI  # products of bytes are summed in pairs, into 16 bits
HAS_ARM_DOT = "+dotprod" in _FEATURES
HAS_ARM_MATMUL = HAS_ARM_DOT and "+i8mm" in _FEATURES

CACHE_LINE_BYTES = 64
# The fastest cache level and distance in bytes for one sequential stream, on the processors that
# docs/support.md names.
if HAS_AVX512:
    PREFETCH_LEVEL, PREFETCH_DISTANCE = (2, 6144) if HAS_VNNI else (1, 4096)
else:
    PREFETCH_LEVEL, PREFETCH_DISTANCE = 2, 3072

# A float tile holds two accumulator vectors per row in registers: 12 of 16, or 24 of 32.
FLOAT_LANES = 16 if HAS_AVX512 else 8
PANEL_WIDTH = 2 * FLOAT_LANES
TILE_ROWS = 12 if HAS_AVX512 else 6
FLOAT_ISA_NAME = (
    "AVX-512 BF16"
    if HAS_BF16_DOT
    else "AVX-512"
    if HAS_AVX512
    else "AVX2"
    if HAS_AVX2
    else "portable"
)

# An integer tile holds a group's weights in half of the registers: 8 of 16, or 16 of 32.
if HAS_AVX512:
    INTEGER_ISA_NAME = "AVX-512 VNNI" if HAS_VNNI else "AVX-512"
    INTEGER_LANES, INTEGER_PANEL_WIDTH = 16, 32
elif HAS_AVX2:
    INTEGER_ISA_NAME = "AVX-VNNI" if HAS_VNNI else "AVX2"
    INTEGER_LANES, INTEGER_PANEL_WIDTH = 8, 8
else:
    INTEGER_ISA_NAME = (
        "Arm I8MM" if HAS_ARM_MATMUL else "Arm dot product" if HAS_ARM_DOT else "portable"
    )
    INTEGER_LANES, INTEGER_PANEL_WIDTH = 4, 8
# A tile with one of REGISTER_HEIGHTS rows keeps its sums in registers. Others are multiplied in
# batches of rows, whose sums fit beside a group's weights.
if HAS_PAIR_SUMS and not HAS_AVX512:
    REGISTER_HEIGHTS, BATCH_HEIGHTS = range(1, 6), [3, 2, 1]
else:
    REGISTER_HEIGHTS = range(3, 8) if HAS_PAIR_SUMS else range(0)
    BATCH_HEIGHTS = [4, 2, 1] if HAS_AVX2 or HAS_ARM_DOT else [1]
INTEGER_TILE_ROWS = 48  # the quantized inputs of this many rows fit the L2 cache
