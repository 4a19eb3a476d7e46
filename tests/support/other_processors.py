"""Checks the kernels that another processor would get, in a process of their own.

`portable` uses no x86 intrinsic, and Numba's fallback thread pool. `avx512` has that processor's
integer panels and tiles, on AVX2's registers. `vnni` has all its panels, with the dot products of
VNNI and BF16 written out in plain vector code. `native` is for scripts/check_arm.sh.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

variant = sys.argv[1]
if variant == "portable":
    os.environ |= {"NUMBA_CPU_NAME": "generic", "NUMBA_THREADING_LAYER": "workqueue"}
elif variant != "native":
    os.environ |= {"NUMBA_CPU_NAME": "x86-64-v3", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c,+sse2"}

from tokentiming.backends.cpu.codegen import isa  # noqa: E402

if variant in ("avx512", "vnni"):
    isa.HAS_AVX512, isa.INTEGER_PANEL_WIDTH, isa.BATCH_HEIGHTS = True, 32, [4, 2, 1]
    isa.REGISTER_HEIGHTS = range(3, 8) if variant == "avx512" else range(0)
if variant == "vnni":
    isa.HAS_AVX2 = isa.HAS_PAIR_SUMS = False
    isa.HAS_BF16_DOT = isa.HAS_VNNI = True
    isa.FLOAT_LANES = isa.INTEGER_LANES = 16
    isa.PANEL_WIDTH, isa.TILE_ROWS = 32, 12

import numpy as np  # noqa: E402

from tests.support import blocks  # noqa: E402
from tokentiming.backends.cpu.codegen.vectors import FLOAT, I8, I32  # noqa: E402
from tokentiming.backends.cpu.loading import start_loading_backend  # noqa: E402
from tokentiming.backends.cpu.matmul import dot_products, float_tile  # noqa: E402
from tokentiming.checkpoints.families.spec_builder import build_spec  # noqa: E402
from tokentiming.runtime.backend import SequenceInput  # noqa: E402


def emulate_vdpbf16ps(self, total, inputs, weights):
    """Per Intel's manual: add the product of the high halves, then that of the low halves."""
    for half in (lambda pair: pair & -1 << 16, lambda pair: pair << 16):
        left, right = (
            half(side.cast("bitcast", I32)).cast("bitcast", FLOAT) for side in (inputs, weights)
        )
        total = left.multiply_add(right, total)
    return total


def emulate_vpdpbusd(total, weights, inputs):
    """VPDPBUSD: four unsigned bytes times four signed ones."""
    products = weights.view(I8).cast("zext", I32) * inputs.view(I8).cast("sext", I32)
    return sum((products.shuffle(range(first, 64, 4)) for first in range(4)), total)


def run_decoder_layer(name):
    """Run one Llama layer with random weights; return its logits and the NumPy reference."""
    rng, hidden_size, tokens = np.random.default_rng(0), 64, np.arange(40) * 7 % 50
    tensor_names = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    tensors = {
        tensor_name: blocks.create_tensor(
            name, rng.normal(0, 0.15, (hidden_size, hidden_size)).astype(np.float32)
        )
        for tensor_name in ("token_embd", *(f"blk.0.{tensor_name}" for tensor_name in tensor_names))
    }
    ones = blocks.create_tensor("F32", np.ones(hidden_size, np.float32))
    tensors |= dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), ones)
    config = {
        "model_type": "smollm3",
        "hidden_size": hidden_size,
        "intermediate_size": hidden_size,
        "no_rope_layers": [0],
    }
    config |= {
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "max_position_embeddings": 64,
        "rope_interleaved": False,
    }
    spec = build_spec(
        config,
        {f"{tensor_name}.weight": weight for tensor_name, (weight, _) in tensors.items()},
        gguf_names={},
    )
    backend = start_loading_backend(name, spec, None, quantize=False)()
    (logits,) = backend.compute_logits(
        [SequenceInput.from_chain(backend.create_cache(), tokens.tolist(), len(tokens))]
    )

    def apply_rms_norm(x):
        return x / np.sqrt((x**2).mean(1, keepdims=True) + 1e-6)

    embedding, q, k, v, out, gate, up, down = [weight.T for _, weight in tensors.values()][:8]
    x = apply_rms_norm(hidden := embedding.T[tokens])
    weights = np.tril(np.exp(x @ q @ (x @ k).T / hidden_size**0.5))
    x = apply_rms_norm(hidden := hidden + weights / weights.sum(1, keepdims=True) @ x @ v @ out)
    hidden += (x @ gate / (1 + np.exp(-x @ gate)) * (x @ up)) @ down
    return logits, apply_rms_norm(hidden) @ embedding


if variant == "vnni":
    float_tile._PairedBfloat16Step.add_product = emulate_vdpbf16ps
    dot_products.add_quad_products = emulate_vpdpbusd
# Emulated wide vectors compile slowly. These formats cover every tile code path.
TILE_PATH_FORMATS = ["Q2_K", "Q4_K", "Q6_K", "Q8_0", "IQ2_XS", "NVFP4", "BF16"]
for name in TILE_PATH_FORMATS if isa.HAS_AVX512 else blocks.FORMAT_NAMES:
    blocks.check_matmul(name)
with ThreadPoolExecutor(2) as pool:
    for logits, expected in pool.map(run_decoder_layer, ["BF16", "Q8_0"]):
        assert np.std(logits - expected) < 0.04 * expected.std()
print(f"Right with {isa.INTEGER_ISA_NAME} and {isa.FLOAT_ISA_NAME} kernels")
