"""A decoder described as data. Checkpoint readers build it, and the fused backend runs it."""

from collections.abc import Iterator
from dataclasses import dataclass, is_dataclass
from typing import Literal

import numpy as np

from tokentiming.arrays import Floats, Ints
from tokentiming.checkpoints.tensors import Tensor

MAX_HEAD_DIM = 4096

type Activation = Literal["silu", "tanh_gelu", "relu", "sigmoid", "clamped_swiglu"]


class NotFusedError(Exception):
    """The model uses a feature that `Spec` cannot represent. The message names the feature."""


@dataclass(frozen=True)
class Linear:
    weight: Tensor  # [output, input]
    bias: Tensor | None = None
    is_quantizable: bool = True  # whether a draft model may quantize it

    @property
    def output_size(self) -> int:
        return len(self.weight.data)

    def __getitem__(self, output_slice: slice) -> "Linear":
        return Linear(
            self.weight[output_slice], self.bias and self.bias[output_slice], self.is_quantizable
        )


type ExpertLinears = tuple[Linear, ...]  # one per expert, all of the same shape


@dataclass(frozen=True, eq=False)
class Norm:
    weight: Floats
    eps: float
    bias: Floats | None = None  # LayerNorm if set, otherwise RMSNorm


type StreamNorms = tuple[Norm, ...]  # one per residual stream


@dataclass(frozen=True)
class HyperConnection:
    """Connects a sublayer to several residual streams, which lie side by side in one row.

    With `x = norms(streams)`, the sublayer's input is the sum of the streams of
    `sigmoid(up(silu(down(x)))) * x`. Its output is added to each stream, weighted by
    `2 * sigmoid(injection(x))`.
    """

    norms: StreamNorms
    down: Linear
    up: Linear
    injection: Linear | None  # None before the head


@dataclass(frozen=True, eq=False)
class Rotary:
    # With fewer than head_dim / 2 entries, the remaining dimensions are not rotated.
    frequencies: Floats
    scale: float = 1.0  # multiplies cos and sin
    # Rotate adjacent dimension pairs instead of the two halves.
    is_interleaved: bool = False
    # Used for sequences longer than `Spec.long_rope_threshold`.
    long_frequencies: Floats | None = None


@dataclass(frozen=True, eq=False)
class Indexer:
    """Selects the blocks of positions that a token attends to, besides its incomplete last block.

    A block's key is the mean of its tokens' keys, normalized, and rotated to its first position.
    Its score is the sum over heads of `relu(query @ key)`. Of equal scores, the earlier block wins.
    """

    input_projections: tuple[Linear, ...]  # concatenated outputs: queries, and one key
    query_norm: Norm
    key_norm: Norm
    head_count: int
    head_dim: int
    block_size: int  # positions
    top_k: int  # blocks


@dataclass(frozen=True, eq=False)
class Attention:
    # Concatenated outputs: queries, keys, values and gates.
    input_projections: tuple[Linear, ...]
    output_projection: Linear
    head_count: int
    kv_head_count: int
    head_dim: int
    scale: float  # multiplies the attention scores
    sliding_window: int | None = None
    rotary: Rotary | None = None
    # Per-head norms of the query, key and value, in that order; trailing ones may be absent.
    head_norms: tuple[Norm, ...] = ()
    # (beta, period): scores are also scaled by 1 + beta * log(1 + position // period).
    temperature: tuple[float, int] = (0.0, 1)
    sinks: Floats | None = None  # attention sink logit per head
    is_gated: bool = False  # sigmoid(gates) multiplies the attention output
    # If set, this layer projects only queries and uses the keys and values of `source`.
    source: "Attention | None" = None
    indexer: Indexer | None = None  # makes the attention sparse

    @property
    def projection_size(self) -> int:
        return sum(linear.output_size for linear in self.input_projections)


@dataclass(frozen=True, eq=False)
class DeltaNet:
    """A gated delta net (Yang et al., 2024): each head has a state matrix instead of a KV cache."""

    # Concatenated outputs: queries, keys, values, beta, dt and gates.
    input_projections: tuple[Linear, ...]
    output_projection: Linear
    # [kernel_size, channel_count]: causal convolution over queries, keys and values.
    convolution: Floats
    # A head's state decays by exp(decay_rate * softplus(dt + dt_bias)).
    decay_rates: Floats
    dt_biases: Floats
    norm: Norm  # applied to each head's output
    gate_activation: Activation
    key_head_count: int
    key_dim: int
    head_count: int
    head_dim: int
    # If set, head i uses key head i % key_head_count; otherwise adjacent heads share a key head.
    has_tiled_heads: bool


@dataclass(frozen=True)
class FeedForward:
    # With two projections, the result is activation(first) * second.
    input_projections: tuple[Linear, ...]
    output_projection: Linear
    activation: Activation


@dataclass(frozen=True, eq=False)
class Experts:
    """A mixture of experts: each token uses the `top_k` experts with the highest router logits."""

    router: Linear
    input_projections: tuple[ExpertLinears, ExpertLinears]
    output_projection: ExpertLinears
    activation: Activation
    top_k: int
    # The router's softmax is over the `top_k` experts if set, otherwise over all experts.
    is_renormalized: bool
    scales: Floats  # output scale per expert
    norms: tuple[Norm, Norm] | None = None  # (router input norm, expert input norm)
    # (feed_forward, gate): applied to every token, and scaled by sigmoid(gate).
    shared_expert: tuple[FeedForward, Linear] | None = None


@dataclass(frozen=True)
class LayerInput:
    """Gemma 4's per-layer embedding: `table[token] * scale + norm(projection(e))`.

    `e` is the token's embedding. The activation of `gate` multiplies that sum.
    """

    table: Tensor  # shared by all layers, each of which has a column range
    first_column: int
    scale: float
    projection: Linear
    norm: Norm
    gate: Linear
    output_projection: Linear
    activation: Activation


@dataclass(frozen=True, eq=False)
class NgramTable:
    """A token's embedding is one row for each head, indexed by a hash of the head's n-gram.

    The hash is the XOR of `multipliers[i] * token`, over the tokens `i` positions back. The heads
    are in equal groups, for n = 2, 3, ... An n-gram is padded with `boundary_token` before the
    text's start, and before an earlier `boundary_token`.
    """

    shards: tuple[Tensor, ...]  # of rows; they stay on disk
    multipliers: Ints
    first_rows: Ints  # per head
    row_counts: Ints  # per head
    boundary_token: int

    @property
    def embedding_size(self) -> int:
        return len(self.first_rows) * self.shards[0].shape[1]


@dataclass(frozen=True, eq=False)
class NgramEmbedding:
    """Adds `v + silu(convolution(convolution_norms(v)))` to the residual streams.

    In each stream, `v` is one value, gated by the similarity of the stream to a key of its own.
    """

    table: NgramTable
    input_projections: tuple[Linear, Linear]  # of the table's rows: each stream's key; the value
    key_norms: StreamNorms
    query_norms: StreamNorms
    convolution_norms: StreamNorms
    convolution: Floats  # [kernel_size, channel_count]; dilation is stored as zero taps


@dataclass(frozen=True)
class Parallel:
    # The blocks take the same input, and their residual updates are summed.
    blocks: tuple["Block", ...]


type Sublayer = (
    Attention | DeltaNet | FeedForward | Experts | LayerInput | NgramEmbedding | Parallel
)


@dataclass(frozen=True)
class Block:
    """`x = (x + residual_scale * post_norm(sublayer(norm(x)))) * output_scale`.

    A layer has two or three blocks.
    """

    sublayer: Sublayer
    norm: Norm | HyperConnection | None = None
    post_norm: Norm | None = None
    residual_scale: float = 1.0
    output_scale: float = 1.0

    @property
    def writes_cache(self) -> bool:
        sublayer = self.sublayer
        return isinstance(sublayer, DeltaNet | NgramEmbedding) or (
            isinstance(sublayer, Attention) and not sublayer.source
        )


@dataclass(frozen=True)
class MtpInput:
    """An MTP head's input: a token's embedding and the hidden state that predicted the token."""

    token_norm: Norm
    hidden_state_norm: Norm
    linear: Linear  # projects the concatenation of the two, for each residual stream


@dataclass(frozen=True)
class Spec:
    """A decoder's layers and weights. Arrays are read-only, since backends may share a spec."""

    embedding: Tensor
    blocks: tuple[Block, ...]
    final_norm: Norm | HyperConnection
    lm_head: Tensor  # the same object as `embedding` if the weights are tied
    max_context_length: int
    position_embedding: Tensor | None = None  # learned: [position, hidden]
    embedding_scale: float = 1.0
    logit_softcap: float | None = None  # logits become cap * tanh(logit / cap)
    long_rope_threshold: int | None = None  # see `Rotary.long_frequencies`
    mtp: "Spec | None" = None  # multi-token prediction head, used only for drafting
    mtp_input: MtpInput | None = None  # set only in the spec of an MTP head

    def __post_init__(self) -> None:
        for component in _iter_components(self):
            if isinstance(component, np.ndarray):
                component.flags.writeable = False

    @property
    def residual_size(self) -> int:
        """The width of all residual streams."""
        norm = self.final_norm
        return norm.up.output_size if isinstance(norm, HyperConnection) else len(norm.weight)

    def check_files_unchanged(self) -> None:
        """Raise OSError if a file that the tensors are views of has been modified."""
        for file in {linear.weight.file for linear in self.linears if linear.weight.file}:
            file.check_unchanged()

    @property
    def linears(self) -> list[Linear]:
        """All linears that need packing, without duplicates."""
        all_linears = [
            Linear(self.embedding),
            Linear(self.lm_head),
            *find_linears((self.blocks, self.final_norm, self.mtp_input)),
        ]
        return list(dict.fromkeys([*all_linears, *(self.mtp.linears if self.mtp else ())]))

    def find_components[Component](self, component_type: type[Component]) -> list[Component]:
        return [
            component
            for component in _iter_components(self.blocks)
            if isinstance(component, component_type)
        ]


def find_linears(component: object) -> list[Linear]:
    return list(
        dict.fromkeys(child for child in _iter_components(component) if isinstance(child, Linear))
    )


def _iter_components(component: object) -> Iterator[object]:
    """Yield `component` and its descendants, without descending into a `Linear` or a `Tensor`."""
    yield component
    if is_dataclass(component) and not isinstance(component, Linear | Tensor):
        component = tuple(value for name, value in vars(component).items() if name != "source")
    for child in component if isinstance(component, tuple) else ():
        yield from _iter_components(child)
