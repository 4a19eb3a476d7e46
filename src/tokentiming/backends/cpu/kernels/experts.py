"""A mixture of experts. A forward pass reads each selected expert once, for all its rows.

The (row, expert) pairs are sorted by expert and multiplied in segments. Each row then sums its
results in the router's order, so its output does not depend on the other rows.
"""

from collections.abc import Sequence

import numpy as np

from tokentiming.arrays import Floats, Ints
from tokentiming.backends.cpu.codegen.jit import Kernel, TileKernel
from tokentiming.backends.cpu.execution.buffers import DYNAMIC_ROWS
from tokentiming.backends.cpu.execution.fusion import StageBuilder
from tokentiming.backends.cpu.execution.program import Variable
from tokentiming.backends.cpu.kernels.rowwise import add_activation, exp, f32, gather_rows
from tokentiming.backends.cpu.matmul.matrix import Matrix, add_matmul
from tokentiming.checkpoints.spec import Experts


def add_experts(
    stages: StageBuilder,
    experts: Experts,
    matrices: Sequence[Matrix],  # the stacks of gate, up and down projections
    router_logits: Variable,
    x: Variable,
    out: Variable,
    accumulate: bool,
) -> None:
    program, buffers = stages.program, stages.buffers
    expert_count = len(experts.output_projection)
    intermediate_size = matrices[0].output_count
    hidden_size = matrices[2].output_count
    pair_buffers = buffers.get_expert_buffers(experts.top_k, expert_count)
    expert_ids = buffers.get_buffer("choices", (DYNAMIC_ROWS, experts.top_k), np.int64)
    weights = buffers.get_buffer("weights", (DYNAMIC_ROWS, experts.top_k), np.float32)
    source_rows = pair_buffers.get_buffer("source rows", (DYNAMIC_ROWS,), np.int64)
    stages.add_kernel(
        _select_experts, router_logits, experts.scales, experts.is_renormalized, expert_ids, weights
    )
    program.add_kernel(
        _sort_pairs,
        expert_ids,
        np.zeros(expert_count, np.int64),
        source_rows,
        pair_buffers.segments,
        task_count=1,
    )

    hidden = pair_buffers.get_float_buffer("hidden", hidden_size)
    intermediate = pair_buffers.get_float_buffer("inner", 2 * intermediate_size)
    activations = pair_buffers.get_float_buffer("activations", intermediate_size)
    pair_stages = StageBuilder(program, pair_buffers)
    pair_stages.add_kernel(gather_rows, x, source_rows, hidden, False)
    add_matmul(pair_stages, hidden, matrices[:2], intermediate)
    gates, factors = (intermediate, 0), (intermediate, intermediate_size)
    add_activation(pair_stages, experts.activation, gates, factors, activations, intermediate_size)
    add_matmul(pair_stages, activations, matrices[2:], hidden)
    stages.add_kernel(
        _combine_expert_outputs, hidden, expert_ids, weights, out, hidden_size, accumulate
    )


@TileKernel
def _select_experts(
    rows: range, columns: range, router_logits: Floats, scales: Floats, renormalized: int,
    expert_ids: Ints, weights: Floats,
) -> None:  # fmt: skip
    """Write each row's top-k experts, best first, and their weights. Overwrites `router_logits`."""
    for row in rows:
        logits, max_logit, total = router_logits[row], f32(0), f32(0)
        for rank in range(expert_ids.shape[1]):
            best_expert, best_logit = 0, logits[0]
            for expert in range(1, len(scales)):
                if logits[expert] > best_logit:
                    best_expert, best_logit = expert, logits[expert]
            max_logit = max_logit if rank else best_logit
            expert_ids[row, rank], weights[row, rank] = best_expert, exp(best_logit - max_logit)
            logits[best_expert] = -np.inf
            total += weights[row, rank]
        for expert in range(0 if renormalized else len(scales)):
            total += exp(logits[expert] - max_logit)
        for rank in range(expert_ids.shape[1]):
            weights[row, rank] *= scales[expert_ids[row, rank]] / total


@Kernel
def _sort_pairs(
    task_index: int,
    task_count: int,
    expert_ids: Ints,
    offsets: Ints,
    source_rows: Ints,
    segments: Ints,
) -> None:
    """Counting-sort the pairs by expert, and replace each of `expert_ids` with its pair's index.

    `source_rows` receives each pair's row. `segments` is `Buffers.segments`, and `offsets` is
    scratch space with one entry per expert.
    """
    row_count, top_k = expert_ids.shape
    for expert in range(len(offsets)):
        offsets[expert] = 0
    for pair in range(row_count * top_k):
        offsets[expert_ids[pair // top_k, pair % top_k]] += 1
    segment_count = start = 0
    for expert in range(len(offsets)):
        pair_count, offsets[expert] = offsets[expert], start
        if pair_count:
            segments[segment_count, 0], segments[segment_count, 1], segments[segment_count, 2] = (
                expert,
                start,
                start + pair_count,
            )
            segment_count, start = segment_count + 1, start + pair_count
    segments[-1, 0] = segment_count
    for row in range(row_count):
        for rank in range(top_k):
            expert = expert_ids[row, rank]
            expert_ids[row, rank], source_rows[offsets[expert]] = offsets[expert], row
            offsets[expert] += 1


@TileKernel
def _combine_expert_outputs(
    rows: range, columns: range, results: Floats, pair_indices: Ints, weights: Floats,
    out: Floats, hidden_size: int, accumulate: int,
) -> None:  # fmt: skip
    for row in rows:
        total = out[row]
        for k in range(0 if accumulate else hidden_size):
            total[k] = 0
        for rank in range(pair_indices.shape[1]):
            result, weight = results[pair_indices[row, rank]], weights[row, rank]
            for k in range(hidden_size):
                total[k] += weight * result[k]
