"""Gated delta nets over token trees, for all requests of a forward pass.

A forward pass is a list of state updates, which `RecurrentCache` plans. Prompt, draft and replayed
tokens all use the same update, so a token's result is bit-identical in all three cases. A state is
split into strips, and a thread applies all updates to one strip while it is in the L1 cache.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokentiming.arrays import Floats
from tokentiming.backends.cpu.codegen import isa
from tokentiming.backends.cpu.codegen.jit import (
    Kernel,
    compile_helper,
    create_stack_allocator,
    define_intrinsic,
    get_task_range,
    view_array_at,
)
from tokentiming.backends.cpu.codegen.vectors import FLOAT, Array, Value, allocate_local, emit_loop
from tokentiming.backends.cpu.execution.buffers import Buffers
from tokentiming.backends.cpu.execution.fusion import StageBuilder
from tokentiming.backends.cpu.execution.program import Program, Variable
from tokentiming.backends.cpu.kernels.rowwise import exp, f32, normalize_rows, sigmoid, silu
from tokentiming.checkpoints.spec import DeltaNet
from tokentiming.runtime.recurrent_cache import StateUpdate

type UpdateRecords = NDArray[np.void]

_STRIP_WIDTH = 32  # columns of a head's matrix
_STRIP_CHANNELS = 256  # in a strip of the convolution's past inputs
_L2_EPS = 1e-6
_MIN_LOG_DECAY = -46.0  # a decay below exp(_MIN_LOG_DECAY) is flushed to 0: denormals are slow
_TASKS_PER_THREAD = 4


# A `StateUpdate` for the kernels: memory is an address, and scratch state n is -n.
UPDATE_DTYPE = np.dtype([(name, np.int64) for name in ("row", "inputs", "source", "target")])


class DeltaNetStages:
    def __init__(self, program: Program) -> None:
        self.state_size = self.input_size = 0  # floats, over all layers
        self._program = program
        self._task_count = program.thread_count * _TASKS_PER_THREAD
        self._strip_size = 0
        self._update_buffers, self._updates = Buffers(), Variable(np.zeros(0, UPDATE_DTYPE))
        self._update_stages = StageBuilder(program, self._update_buffers)
        self._scratch = Variable(np.zeros((0, 0, 0), np.float32))  # [task, scratch index, strip]

    def bind(self, updates: Sequence[StateUpdate[Floats]]) -> None:
        records = np.array(
            [(row, *map(_get_address, memory)) for row, *memory in updates], UPDATE_DTYPE
        )
        self._updates.bind(records)
        self._update_buffers.resize(len(records))
        scratch_count = 1 - records["target"].min(initial=0)
        if scratch_count > self._scratch.array.shape[1]:
            shape = self._task_count, scratch_count, self._strip_size
            self._scratch.bind(np.zeros(shape, np.float32))

    def add_convolution(self, filters: Floats, x: Variable, out: Variable) -> None:
        no_heads = np.zeros(0, np.float32)
        results = self._convolve_updates(filters, x, no_heads, no_heads)
        self._program.add_kernel(_scatter_rows, results, self._updates, filters.shape[1], out)

    def add_layer(self, layer: DeltaNet, projections: Variable, out: Variable) -> None:
        decay = layer.decay_rates, layer.dt_biases
        inputs = self._convolve_updates(layer.convolution, projections, *decay)
        # L2-normalize queries and keys by an RMS norm, and scale the queries by key_dim ** -0.5.
        for column, power in ((0, -1.0), (layer.key_head_count * layer.key_dim, -0.5)):
            weight = np.full(layer.key_dim, layer.key_dim**power, np.float32)
            norm = weight, np.zeros_like(weight), _L2_EPS / layer.key_dim, False
            operands = inputs, column, inputs, column
            self._update_stages.add_kernel(normalize_rows, *operands, layer.key_head_count, *norm)

        offset = self._reserve_strips(
            layer.head_count * -(-layer.head_dim // _STRIP_WIDTH), layer.key_dim * _STRIP_WIDTH
        )
        shape = (
            layer.key_head_count,
            layer.key_dim,
            layer.head_count,
            layer.head_dim,
            layer.has_tiled_heads,
        )
        self._program.add_kernel(
            _run_recurrence,
            inputs,
            self._updates,
            *shape,
            offset,
            self._scratch,
            out,
            task_count=self._task_count,
        )

    def _convolve_updates(
        self, filters: Floats, projections: Variable, decay_rates: Floats, dt_biases: Floats
    ) -> Variable:
        """Return the buffer of `_gather_inputs`, with its first columns convolved."""
        add_kernel, updates = self._program.add_kernel, self._updates
        tap_count, channel_count = filters.shape
        width = channel_count + 2 * len(decay_rates)
        inputs = self._update_buffers.get_float_buffer("inputs", width)
        decay = decay_rates, dt_biases
        add_kernel(
            _gather_inputs, projections, updates, self.input_size, channel_count, *decay, inputs
        )
        self.input_size += width
        offset = self._reserve_strips(
            -(-channel_count // _STRIP_CHANNELS), (tap_count - 1) * _STRIP_CHANNELS
        )
        arguments = inputs, updates, filters, offset, self._scratch
        add_kernel(_apply_convolution, *arguments, task_count=self._task_count)
        return inputs

    def _reserve_strips(self, strip_count: int, strip_size: int) -> int:
        """Reserve `strip_count` strips in each state, and return their offset in floats."""
        self._strip_size = max(self._strip_size, strip_size)
        self.state_size += strip_count * strip_size
        return self.state_size - strip_count * strip_size


def _get_address(memory: Floats | int | None) -> int:
    return memory.ctypes.data if isinstance(memory, np.ndarray) else -(memory or 0)


@partial(compile_helper, inline="always")
def _get_strip(address: int, offset: int, scratch: Floats) -> Any:
    """Return the strip at `offset` of a state. `address` is encoded as in `UPDATE_DTYPE`."""
    strip = view_array_at(address + 4 * offset, np.float32, (scratch.shape[1],))
    return strip if address > 0 else scratch[-address]


@compile_helper
def _copy_floats(source: Floats, destination: Floats, count: int) -> None:
    for k in range(count):
        destination[k] = source[k]


@Kernel
def _gather_inputs(
    task_index: int, task_count: int, projections: Floats, updates: UpdateRecords, offset: int,
    channel_count: int, decay_rates: Floats, dt_biases: Floats, out: Floats,
) -> None:  # fmt: skip
    """Write each update's inputs: the convolution's, each head's beta, then each head's decay."""
    head_count = len(decay_rates)
    width = channel_count + 2 * head_count
    for index in get_task_range(len(updates), task_index, task_count):
        update, gathered = updates[index], out[index]
        saved = view_array_at(update.inputs + 4 * offset, np.float32, (width,))
        if update.row < 0:
            _copy_floats(saved, gathered, width)
            continue
        _copy_floats(projections[update.row], gathered, width)
        for head in range(head_count):
            dt = gathered[channel_count + head_count + head] + dt_biases[head]
            log_decay = decay_rates[head] * (dt if dt > 20 else math.log1p(exp(dt)))
            gathered[channel_count + head_count + head] = (
                0 if log_decay < _MIN_LOG_DECAY else exp(f32(log_decay))
            )
            gathered[channel_count + head] = sigmoid(gathered[channel_count + head])
        if update.inputs:
            _copy_floats(gathered, saved, width)


@Kernel
def _scatter_rows(
    task_index: int, task_count: int, results: Floats, updates: UpdateRecords, width: int,
    out: Floats,
) -> None:  # fmt: skip
    for index in get_task_range(len(updates), task_index, task_count):
        if updates[index].row >= 0:
            _copy_floats(results[index], out[updates[index].row], width)


_allocate_totals = create_stack_allocator(np.float32, _STRIP_CHANNELS)
_allocate_results = create_stack_allocator(np.float32, _STRIP_WIDTH)


@Kernel
def _apply_convolution(
    task_index: int, task_count: int, inputs: Floats, updates: UpdateRecords, filters: Floats,
    offset: int, scratch: Floats,
) -> None:  # fmt: skip
    """Convolve `inputs` in place. A state strip is [tap, _STRIP_CHANNELS], oldest input first."""
    history_length, channel_count, totals = len(filters) - 1, filters.shape[1], _allocate_totals()
    for strip in get_task_range(-(-channel_count // _STRIP_CHANNELS), task_index, task_count):
        first_channel = strip * _STRIP_CHANNELS
        strip_offset = offset + strip * history_length * _STRIP_CHANNELS
        count = min(_STRIP_CHANNELS, channel_count - first_channel)
        for index in range(len(updates)):
            x, weights = inputs[index, first_channel:], filters[history_length, first_channel:]
            source = _get_strip(updates[index].source, strip_offset, scratch[task_index])
            destination = _get_strip(updates[index].target, strip_offset, scratch[task_index])
            for k in range(count):
                totals[k] = x[k] * weights[k]
            for tap in range(history_length):
                past_inputs, weights = source[tap * _STRIP_CHANNELS :], filters[tap, first_channel:]
                for k in range(count):
                    totals[k] += past_inputs[k] * weights[k]
                next_inputs = (
                    x if tap == history_length - 1 else source[(tap + 1) * _STRIP_CHANNELS :]
                )
                _copy_floats(next_inputs, destination[tap * _STRIP_CHANNELS :], count)
            for k in range(count):
                x[k] = silu(totals[k])


@define_intrinsic()
def _apply_delta_rule(
    source: Array, destination: Array, query: Array, key: Array, value: Array, beta: Value,
    decay: Value, out: Array,
) -> None:  # fmt: skip
    """With the state S: `S *= decay; S += beta * outer(key, value - key @ S); out = query @ S`."""
    key_dim, row_bytes, decay_vector = key.shape[0], 4 * _STRIP_WIDTH, decay.broadcast(_STRIP_WIDTH)
    prediction = allocate_local(decay_vector.make_constant(0.0))
    result = allocate_local(decay_vector.make_constant(0.0))
    with emit_loop(key_dim) as i:
        row = (source.start + i * row_bytes).load(FLOAT, _STRIP_WIDTH)
        factor = key.get_row_address(i).load(FLOAT)
        prediction.store(
            factor.broadcast(_STRIP_WIDTH).multiply_add(row, prediction.load(FLOAT, _STRIP_WIDTH))
        )
    error = (
        value.start.load(FLOAT, _STRIP_WIDTH) - prediction.load(FLOAT, _STRIP_WIDTH) * decay_vector
    )
    delta = error * beta.broadcast(_STRIP_WIDTH)
    with emit_loop(key_dim) as i:
        for line in range(0, row_bytes, isa.CACHE_LINE_BYTES):  # of the next strip
            (source.start + (key_dim + i) * row_bytes + line).prefetch()
        row = (source.start + i * row_bytes).load(FLOAT, _STRIP_WIDTH) * decay_vector
        row = key.get_row_address(i).load(FLOAT).broadcast(_STRIP_WIDTH).multiply_add(delta, row)
        (destination.start + i * row_bytes).store(row)
        factor = query.get_row_address(i).load(FLOAT).broadcast(_STRIP_WIDTH)
        result.store(factor.multiply_add(row, result.load(FLOAT, _STRIP_WIDTH)))
    out.start.store(result.load(FLOAT, _STRIP_WIDTH))


@Kernel
def _run_recurrence(
    task_index: int, task_count: int, inputs: Floats, updates: UpdateRecords, key_head_count: int,
    key_dim: int, head_count: int, head_dim: int, tiled: int, offset: int, scratch: Floats,
    out: Floats,
) -> None:  # fmt: skip
    """Apply the delta rule for each update. A state strip is [key_dim, _STRIP_WIDTH]."""
    strip_count = -(-head_dim // _STRIP_WIDTH)
    key_width = key_head_count * key_dim
    results = _allocate_results()
    beta_column = 2 * key_width + head_count * head_dim
    for strip in get_task_range(head_count * strip_count, task_index, task_count):
        head = strip // strip_count
        strip_column = strip % strip_count * _STRIP_WIDTH
        strip_offset = offset + strip * key_dim * _STRIP_WIDTH
        key_head = head % key_head_count if tiled else head // (head_count // key_head_count)
        query_column = key_head * key_dim
        for index in range(len(updates)):
            update, x, column = updates[index], inputs[index], head * head_dim + strip_column
            _apply_delta_rule(
                _get_strip(update.source, strip_offset, scratch[task_index]),
                _get_strip(update.target, strip_offset, scratch[task_index]),
                x[query_column:], x[key_width + query_column : key_width + query_column + key_dim],
                x[2 * key_width + column :], x[beta_column + head],
                x[beta_column + head_count + head], results,
            )  # fmt: skip
            if update.row >= 0:
                _copy_floats(
                    results, out[update.row, column:], min(_STRIP_WIDTH, head_dim - strip_column)
                )
