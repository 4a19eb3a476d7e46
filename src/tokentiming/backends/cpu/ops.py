"""`Ops` on the CPU: each operation appends kernel calls to a `Program`."""

from collections.abc import Callable, Sequence

import numpy as np

from tokentiming.arrays import Floats
from tokentiming.backends.cpu.execution.buffers import Buffers
from tokentiming.backends.cpu.execution.fusion import ColumnAccess, StageBuilder
from tokentiming.backends.cpu.execution.program import Program, Variable
from tokentiming.backends.cpu.kernels import rowwise
from tokentiming.backends.cpu.kernels.attention_stages import AttentionStages
from tokentiming.backends.cpu.kernels.delta_net import DeltaNetStages
from tokentiming.backends.cpu.kernels.experts import add_experts
from tokentiming.backends.cpu.matmul.matrix import Matrix, add_matmul
from tokentiming.backends.cpu.matmul.panels import get_row_lookup_kernel
from tokentiming.checkpoints import spec
from tokentiming.checkpoints.spec import Activation, ExpertLinears, Linear, Norm
from tokentiming.checkpoints.tensors import Tensor, TensorFormat
from tokentiming.runtime.ops import Columns

type PackFunction = Callable[[ExpertLinears], Matrix]


class CpuGraph:
    """One model's program, and the arguments that are bound before each run."""

    def __init__(self, pack_stack: PackFunction, cache_format: TensorFormat) -> None:
        self.program, self.pack_stack = Program(), pack_stack
        self.attention = AttentionStages(self.program.thread_count, cache_format)
        self.delta_nets = DeltaNetStages(self.program)
        self.token_ids, self.positions, self.output_indices = (
            Variable(np.zeros(0, np.int64)) for _ in range(3)
        )
        self.logits = Variable(np.zeros((0, 0), np.float32))
        self.norm_biases: dict[Norm, Floats] = {}  # writable, unlike the spec's


class CpuOps:
    def __init__(self, graph: CpuGraph) -> None:
        self.buffers = Buffers()
        self._graph, self._stages = graph, StageBuilder(graph.program, self.buffers)

    def get_buffer(self, name: str, width: int) -> Variable:
        return self.buffers.get_float_buffer(name, width)

    def embed_tokens(self, embedding: Tensor, out: Variable) -> None:
        matrix = self._graph.pack_stack((Linear(embedding),))
        self._stages.add_kernel(
            get_row_lookup_kernel(matrix.format), matrix.panels, self._graph.token_ids, out
        )

    def add_position_embeddings(self, embedding: Tensor, out: Variable) -> None:
        self._stages.add_kernel(
            rowwise.gather_rows, embedding.to_float32(), self._graph.positions, out, True
        )

    def apply_norm(
        self, norm: Norm, x: Columns[Variable], out: Columns[Variable], group_count: int = 1
    ) -> None:
        is_layer_norm = norm.bias is not None
        bias = np.zeros_like(norm.weight) if norm.bias is None else norm.bias.copy()
        parameters = norm.weight, self._graph.norm_biases.setdefault(norm, bias), norm.eps
        (buffer, first_column), width, access = x, len(norm.weight), None
        if group_count > 1 and x == out and not first_column % width:
            access = ColumnAccess([(buffer, 0)], first_column + group_count * width, width)
        arguments = *x, *out, group_count, *parameters, is_layer_norm
        self._stages.add_kernel(rowwise.normalize_rows, *arguments, access=access)

    def apply_linears(
        self, linears: Sequence[Linear], x: Variable, out: Variable, accumulate: bool = False
    ) -> None:
        matrices = [self._graph.pack_stack((linear,)) for linear in linears]
        add_matmul(self._stages, x, matrices, out, accumulate)

    def apply_activation(
        self,
        activation: Activation,
        x: Columns[Variable],
        factors: Columns[Variable] | None,
        out: Variable,
        width: int,
    ) -> None:
        rowwise.add_activation(self._stages, activation, x, factors, out, width)

    def apply_attention(self, attention: spec.Attention, qkv: Variable, out: Variable) -> None:
        self._graph.attention.add_layer(attention, self._stages, qkv, out)

    def apply_delta_net(
        self, delta_net: spec.DeltaNet, projections: Variable, out: Variable
    ) -> None:
        self._graph.delta_nets.add_layer(delta_net, projections, out)

    def apply_convolution(self, filters: Floats, x: Variable, out: Variable) -> None:
        self._graph.delta_nets.add_convolution(filters, x, out)

    def apply_similarity_gates(
        self,
        queries: Variable,
        keys_and_value: Variable,
        out: Variable,
        width: int,
        group_count: int,
    ) -> None:
        kernel = rowwise.apply_similarity_gates
        self._stages.add_kernel(kernel, queries, keys_and_value, out, width, group_count)

    def apply_experts(
        self,
        experts: spec.Experts,
        router_logits: Variable,
        x: Variable,
        out: Variable,
        accumulate: bool,
    ) -> None:
        matrices = [
            self._graph.pack_stack(stack)
            for stack in (*experts.input_projections, experts.output_projection)
        ]
        add_experts(self._stages, experts, matrices, router_logits, x, out, accumulate)

    def add_scaled(
        self,
        x: Columns[Variable],
        x_scale: float,
        out: Columns[Variable],
        out_scale: float,
        width: int,
    ) -> None:
        self._stages.add_kernel(
            rowwise.add_scaled_rows, *out, float(out_scale), *x, float(x_scale), width
        )

    def add_gated(
        self, x: Variable, gate: Columns[Variable], scale: float, out: Columns[Variable], width: int
    ) -> None:
        self._stages.add_kernel(rowwise.add_gated, x, *gate, float(scale), *out, width)

    def gather_rows(self, x: Variable, out: Variable) -> None:
        self._stages.add_kernel(rowwise.gather_rows, x, self._graph.output_indices, out, False)

    def compute_logits(self, head: Tensor, x: Variable, soft_cap: float | None) -> None:
        self.apply_linears([Linear(head)], x, self._graph.logits)
        if soft_cap:
            access = ColumnAccess([(self._graph.logits, 0)], head.shape[0], unit=1)
            kernel = rowwise.apply_soft_cap
            self._stages.add_kernel(kernel, self._graph.logits, soft_cap, access=access)
