"""Lowers a `Spec` to a sequence of `Ops`. The lowering is device-independent."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import assert_never

from tokentiming.checkpoints.spec import (
    Activation,
    Attention,
    Block,
    DeltaNet,
    Experts,
    FeedForward,
    HyperConnection,
    LayerInput,
    Linear,
    MtpInput,
    NgramEmbedding,
    NgramTable,
    Norm,
    Parallel,
    Spec,
    StreamNorms,
    Sublayer,
)
from tokentiming.checkpoints.tensors import Tensor
from tokentiming.runtime.ops import Columns, Ops


@dataclass(frozen=True)
class GraphBuffers[Buffer]:
    """The buffers that a back end writes before each forward pass, or may read after it."""

    # After the final norm, or before a final hyper-connection. They are of all tokens if
    # `spec.mtp`, and else of the outputs.
    hidden_states: Buffer
    input_hidden_states: Buffer | None  # of an MTP head, from `SequenceInput.hidden_states`
    layer_embeddings: tuple[Tensor, Buffer] | None  # the host reads each token's row of the table
    ngram_embeddings: dict[NgramTable, Buffer]  # the host reads each token's rows of these too


def lower_spec[Buffer](
    spec: Spec, all_tokens: Ops[Buffer], output_tokens: Ops[Buffer]
) -> GraphBuffers[Buffer]:
    """After the last block that writes to the cache, only tokens that need logits continue."""
    builder = _GraphBuilder(spec, all_tokens)
    input_hidden_states = builder.add_embeddings()
    table = builder.layer_embedding_table
    layer_embeddings = (table, builder.get_layer_embeddings(table)) if table else None
    last_cached_block = [block for block in spec.blocks if block.writes_cache][-1]
    for block in spec.blocks:
        builder.add_block(block, builder.residual, builder.residual)
        if block is last_cached_block and not spec.mtp:  # an MTP head needs every hidden state
            builder.narrow_tokens(output_tokens)
    head_input = builder.add_norm(spec.final_norm, builder.residual)
    hidden_states = head_input if isinstance(spec.final_norm, Norm) else builder.residual
    if spec.mtp:
        output_rows = output_tokens.get_buffer("normalized", builder.hidden_size)
        output_tokens.gather_rows(head_input, output_rows)
        head_input = output_rows
    output_tokens.compute_logits(spec.lm_head, head_input, spec.logit_softcap)
    return GraphBuffers(
        hidden_states, input_hidden_states, layer_embeddings, builder.ngram_embeddings
    )


class _GraphBuilder[Buffer]:
    def __init__(self, spec: Spec, ops: Ops[Buffer]) -> None:
        self._spec, self._ops = spec, ops
        self.hidden_size = spec.lm_head.shape[1]
        self._stream_columns = range(0, spec.residual_size, self.hidden_size)
        self.ngram_embeddings: dict[NgramTable, Buffer] = {}
        self.layer_embedding_table = next(
            (layer.table for layer in spec.find_components(LayerInput)), None
        )

    @property
    def residual(self) -> Buffer:
        return self._ops.get_buffer("residual", self._spec.residual_size)

    def get_layer_embeddings(self, table: Tensor) -> Buffer:
        return self._ops.get_buffer("layer embeddings", table.shape[1])

    def add_embeddings(self) -> Buffer | None:
        """Return the buffer for input hidden states, if the spec is an MTP head."""
        spec, ops, residual, width = self._spec, self._ops, self.residual, self.hidden_size
        ops.embed_tokens(spec.embedding, residual)
        if spec.embedding_scale != 1:
            ops.add_scaled((residual, 0), spec.embedding_scale, (residual, 0), 0, width)
        if spec.position_embedding:
            ops.add_position_embeddings(spec.position_embedding, residual)
        if self.layer_embedding_table:
            ops.add_scaled((residual, 0), 1, (ops.get_buffer("embeddings", width), 0), 0, width)
        if spec.mtp_input:
            return self._add_mtp_input(spec.mtp_input)
        for column in self._stream_columns[1:]:
            ops.add_scaled((residual, 0), 1, (residual, column), 0, width)
        return None

    def _add_mtp_input(self, join: MtpInput) -> Buffer:
        ops, width = self._ops, self.hidden_size
        hidden_states = ops.get_buffer("input hidden states", self._spec.residual_size)
        normalized = self.add_norm(join.hidden_state_norm, hidden_states)
        concatenated = ops.get_buffer("concatenated", 2 * width)
        ops.apply_norm(join.token_norm, (self.residual, 0), (concatenated, 0))
        for column in self._stream_columns:
            ops.add_scaled((normalized, column), 1, (concatenated, width), 0, width)
            stream = self._add_linears([join.linear], concatenated, "result")
            ops.add_scaled((stream, 0), 1, (self.residual, column), 0, width)
        return hidden_states

    def narrow_tokens(self, ops: Ops[Buffer]) -> None:
        """Continue with the tokens of `ops`, copying the buffers that later blocks read."""
        widths = {"residual": self._spec.residual_size}
        if self.layer_embedding_table:
            widths |= {
                "embeddings": self.hidden_size,
                "layer embeddings": self.layer_embedding_table.shape[1],
            }
        for name, width in widths.items():
            ops.gather_rows(self._ops.get_buffer(name, width), ops.get_buffer(name, width))
        self._ops = ops

    def add_norm(self, norm: Norm | HyperConnection, x: Buffer, name: str = "normalized") -> Buffer:
        if isinstance(norm, HyperConnection):
            return self._mix_streams(norm, x)[0]
        out = self._ops.get_buffer(name, len(norm.weight))
        self._ops.apply_norm(norm, (x, 0), (out, 0))
        return out

    def _add_stream_norms(self, norms: StreamNorms, x: Buffer, out: Buffer) -> None:
        for norm, column in zip(norms, self._stream_columns, strict=True):
            self._ops.apply_norm(norm, (x, column), (out, column))

    def _mix_streams(self, connection: HyperConnection, streams: Buffer) -> tuple[Buffer, Buffer]:
        """Return the sublayer's input, and the outputs of `down` and `injection`."""
        ops, width = self._ops, self._spec.residual_size
        normalized = ops.get_buffer("normalized streams", width)
        self._add_stream_norms(connection.norms, streams, normalized)
        linears = [linear for linear in (connection.down, connection.injection) if linear]
        projections = self._add_linears(linears, normalized, "stream projections")
        low_rank = self._add_activation("silu", (projections, 0), None, connection.down.output_size)
        gates = self._add_linears([connection.up], low_rank, "stream gates")
        gated = self._add_activation("sigmoid", (gates, 0), (normalized, 0), width)
        out = ops.get_buffer("normalized", self.hidden_size)
        for column in self._stream_columns:
            ops.add_scaled((gated, column), 1, (out, 0), column > 0, self.hidden_size)
        return out, projections

    def _add_connected_layer(
        self, layer: Sublayer, connection: HyperConnection, streams: Buffer
    ) -> None:
        x, projections = self._mix_streams(connection, streams)
        result = self._ops.get_buffer("result", self.hidden_size)
        self._add_layer(layer, x, result, accumulate=False)
        for gate_column, column in enumerate(self._stream_columns, connection.down.output_size):
            gate = projections, gate_column
            self._ops.add_gated(result, gate, 2, (streams, column), self.hidden_size)

    def add_block(self, block: Block, x: Buffer, out: Buffer, accumulate: bool = True) -> None:
        if isinstance(block.norm, HyperConnection):
            return self._add_connected_layer(block.sublayer, block.norm, x)
        normalized = self.add_norm(block.norm, x) if block.norm else x
        if not block.post_norm and block.residual_scale == block.output_scale == 1:
            return self._add_layer(block.sublayer, normalized, out, accumulate)
        result = self._ops.get_buffer("result" if out is x else "inner result", self.hidden_size)
        self._add_layer(block.sublayer, normalized, result, accumulate=False)
        if block.post_norm:
            self._ops.apply_norm(block.post_norm, (result, 0), (result, 0))
        scale = block.residual_scale * block.output_scale
        self._ops.add_scaled(
            (result, 0), scale, (out, 0), accumulate * block.output_scale, self.hidden_size
        )

    def _add_layer(self, layer: Sublayer, x: Buffer, out: Buffer, accumulate: bool) -> None:
        match layer:
            case Attention():
                self._ops.apply_linears(
                    [layer.output_projection], self._add_attention(layer, x), out, accumulate
                )
            case DeltaNet():
                self._ops.apply_linears(
                    [layer.output_projection], self._add_delta_net(layer, x), out, accumulate
                )
            case LayerInput():
                self._ops.apply_linears(
                    [layer.output_projection], self._add_layer_input(layer, x), out, accumulate
                )
            case FeedForward():
                self._ops.apply_linears(
                    [layer.output_projection], self._add_mlp(layer, x), out, accumulate
                )
            case Experts():
                self._add_experts(layer, x, out, accumulate)
            case NgramEmbedding():
                self._add_ngram_embedding(layer, x, out)
            case Parallel():
                for index, block in enumerate(layer.blocks):
                    self.add_block(block, x, out, accumulate or index > 0)
            case _:
                assert_never(layer)

    def _add_attention(self, attention: Attention, x: Buffer) -> Buffer:
        indexer, head_dim = attention.indexer, attention.head_dim
        projections = attention.input_projections + (indexer.input_projections if indexer else ())
        qkv = self._add_linears(projections, x, "qkv")
        kv_heads = 0 if attention.source else attention.kv_head_count  # that this layer computes
        head_counts, column = (attention.head_count, kv_heads, kv_heads), 0
        for norm, head_count in zip(attention.head_norms, head_counts, strict=False):
            self._ops.apply_norm(norm, (qkv, column), (qkv, column), head_count)
            column += head_count * head_dim
        if indexer:
            queries = qkv, attention.projection_size
            self._ops.apply_norm(indexer.query_norm, queries, queries, indexer.head_count)
        width = attention.head_count * head_dim
        out = self._ops.get_buffer("mixer output", width)
        self._ops.apply_attention(attention, qkv, out)
        if not attention.is_gated:
            return out
        return self._add_activation("sigmoid", (qkv, sum(head_counts) * head_dim), (out, 0), width)

    def _add_delta_net(self, delta_net: DeltaNet, x: Buffer) -> Buffer:
        projections = self._add_linears(delta_net.input_projections, x, "qkv")
        width = delta_net.head_count * delta_net.head_dim
        out = self._ops.get_buffer("mixer output", width)
        self._ops.apply_delta_net(delta_net, projections, out)
        self._ops.apply_norm(delta_net.norm, (out, 0), (out, 0), delta_net.head_count)
        gate_column = delta_net.convolution.shape[1] + 2 * delta_net.head_count
        gates = projections, gate_column
        return self._add_activation(delta_net.gate_activation, gates, (out, 0), width)

    def _add_ngram_embedding(self, layer: NgramEmbedding, streams: Buffer, out: Buffer) -> None:
        ops, width = self._ops, self._spec.residual_size
        embeddings = self.ngram_embeddings[layer.table] = ops.get_buffer(
            f"n-gram embeddings {len(self.ngram_embeddings)}", layer.table.embedding_size
        )
        keys = self._add_linears(layer.input_projections, embeddings, "n-gram keys and value")
        normalized = ops.get_buffer("normalized streams", width)
        values = ops.get_buffer("n-gram values", width)
        self._add_stream_norms(layer.key_norms, keys, keys)
        self._add_stream_norms(layer.query_norms, streams, normalized)
        ops.apply_similarity_gates(normalized, keys, values, self.hidden_size, len(layer.key_norms))
        self._add_stream_norms(layer.convolution_norms, values, normalized)
        ops.apply_convolution(layer.convolution, normalized, normalized)
        for term in (values, normalized):
            ops.add_scaled((term, 0), 1, (out, 0), 1, width)

    def _add_layer_input(self, layer_spec: LayerInput, x: Buffer) -> Buffer:
        embeddings = self._ops.get_buffer("embeddings", self.hidden_size)
        width = layer_spec.gate.output_size
        layer_input = self._add_linears([layer_spec.projection], embeddings, "layer input")
        self._ops.apply_norm(layer_spec.norm, (layer_input, 0), (layer_input, 0))
        table_columns = self.get_layer_embeddings(layer_spec.table), layer_spec.first_column
        self._ops.add_scaled(table_columns, layer_spec.scale, (layer_input, 0), 1, width)
        gates = self._add_linears([layer_spec.gate], x, "gates")
        return self._add_activation(layer_spec.activation, (gates, 0), (layer_input, 0), width)

    def _add_mlp(self, mlp: FeedForward, x: Buffer) -> Buffer:
        intermediate = self._add_linears(mlp.input_projections, x, "inner")
        width = mlp.input_projections[0].output_size
        factors = (intermediate, width) if len(mlp.input_projections) > 1 else None
        return self._add_activation(mlp.activation, (intermediate, 0), factors, width)

    def _add_experts(self, experts: Experts, x: Buffer, out: Buffer, accumulate: bool) -> None:
        norms, shared = experts.norms, experts.shared_expert
        router_input = self.add_norm(norms[0], x, "router input") if norms else x
        routers = [experts.router, shared[1]] if shared else [experts.router]
        router_logits = self._add_linears(routers, router_input, "router logits")
        expert_input = self.add_norm(norms[1], x) if norms else x
        self._ops.apply_experts(experts, router_logits, expert_input, out, accumulate)
        if shared:
            shared_output = self._ops.get_buffer("shared expert", self.hidden_size)
            self._add_layer(shared[0], x, shared_output, accumulate=False)
            self._ops.add_gated(
                shared_output,
                (router_logits, len(experts.output_projection)),
                1,
                (out, 0),
                self.hidden_size,
            )

    def _add_linears(self, linears: Sequence[Linear], x: Buffer, name: str) -> Buffer:
        out = self._ops.get_buffer(name, sum(linear.output_size for linear in linears))
        self._ops.apply_linears(linears, x, out)
        return out

    def _add_activation(
        self,
        activation: Activation,
        x: Columns[Buffer],
        factors: Columns[Buffer] | None,
        width: int,
    ) -> Buffer:
        out = self._ops.get_buffer("activations", width)
        self._ops.apply_activation(activation, x, factors, out, width)
        return out
