"""The operations that a device implements to run any `Spec`."""

from collections.abc import Sequence
from typing import Protocol

from tokentiming.arrays import Floats
from tokentiming.checkpoints.spec import Activation, Attention, DeltaNet, Experts, Linear, Norm
from tokentiming.checkpoints.tensors import Tensor

type Columns[Buffer] = tuple[Buffer, int]  # each row of a buffer, from this column index on


class Ops[Buffer](Protocol):
    """Appends operations to a device's graph. They run later, once for each forward pass.

    A `Buffer` is a handle to a float32 matrix with one row for each token. An instance works on
    one set of tokens: all tokens of a forward pass, or only those that need logits.

    The operations are coarse, so that a device may fuse the work inside or between them.
    """

    def get_buffer(self, name: str, width: int) -> Buffer:
        """The same `name` and `width` give the same buffer, so all layers share their memory."""

    def embed_tokens(self, embedding: Tensor, out: Buffer) -> None:
        """`out = embedding[token_ids]`."""

    def add_position_embeddings(self, embedding: Tensor, out: Buffer) -> None:
        """`out += embedding[positions]`."""

    def apply_norm(
        self, norm: Norm, x: Columns[Buffer], out: Columns[Buffer], group_count: int = 1
    ) -> None:
        """Normalize `group_count` adjacent groups of the norm's width. `out` may be `x`."""

    def apply_linears(
        self, linears: Sequence[Linear], x: Buffer, out: Buffer, accumulate: bool = False
    ) -> None:
        """Write the layers' outputs side by side into `out`, or add them to it."""

    def apply_activation(
        self,
        activation: Activation,
        x: Columns[Buffer],
        factors: Columns[Buffer] | None,
        out: Buffer,
        width: int,
    ) -> None:
        """`out = activation(x)`, times `factors` if there are any."""

    def apply_attention(self, attention: Attention, qkv: Buffer, out: Buffer) -> None:
        """Rotate queries and keys, cache keys and values, and attend to each token's ancestors.

        The projections of `attention.indexer` follow those of `attention` in `qkv`.
        """

    def apply_delta_net(self, delta_net: DeltaNet, projections: Buffer, out: Buffer) -> None:
        """Run the convolution and the delta rule from each token's parent's state."""

    def apply_convolution(self, filters: Floats, x: Buffer, out: Buffer) -> None:
        """`out = silu(convolution(x))`, per channel, over each token and its nearest ancestors."""

    def apply_similarity_gates(
        self, queries: Buffer, keys_and_value: Buffer, out: Buffer, width: int, group_count: int
    ) -> None:
        """In each group, `out = sigmoid(signed_sqrt(query @ key / sqrt(width))) * value`."""

    def apply_experts(
        self, experts: Experts, router_logits: Buffer, x: Buffer, out: Buffer, accumulate: bool
    ) -> None:
        """Write the weighted sum of each token's selected experts into `out`, or add it."""

    def add_scaled(
        self, x: Columns[Buffer], x_scale: float, out: Columns[Buffer], out_scale: float, width: int
    ) -> None:
        """`out = out_scale * out + x_scale * x`."""

    def add_gated(
        self, x: Buffer, gate: Columns[Buffer], scale: float, out: Columns[Buffer], width: int
    ) -> None:
        """`out += scale * sigmoid(gate) * x`, where `gate` is one column."""

    def gather_rows(self, x: Buffer, out: Buffer) -> None:
        """Copy this instance's tokens from `x`, which has a row for every token of the pass."""

    def compute_logits(self, head: Tensor, x: Buffer, soft_cap: float | None) -> None:
        """Write the result of the forward pass."""
