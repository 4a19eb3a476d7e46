"""Builds the n-gram embedding of a layer."""

import numpy as np

from tokentiming.checkpoints.families.layer_reader import LayerReader
from tokentiming.checkpoints.families.weights import Weights
from tokentiming.checkpoints.spec import NgramEmbedding, NgramTable, NotFusedError

_MAX_NGRAM_SIZE = 16


def build_ngram_embedding(layer: LayerReader, model_weights: Weights) -> NgramEmbedding:
    """GGUF stores the table outside the layer, in `model_weights`."""
    table = _build_table(layer, model_weights if layer.is_gguf else layer.weights)
    width, dilation = layer.residual_size, len(table.multipliers)
    taps = layer.load_convolution(
        "ple_conv1d", width, layer.get_positive_int("ple_conv_kernel_size")
    )
    convolution = np.zeros(((len(taps) - 1) * dilation + 1, width), np.float32)
    convolution[::dilation] = taps
    return NgramEmbedding(
        table=table,
        input_projections=(
            layer.load_linear("ple_key", width, table.embedding_size),
            layer.load_linear("ple_value", layer.hidden_size, table.embedding_size),
        ),
        key_norms=layer.load_stream_norms("ple_norm_key"),
        query_norms=layer.load_stream_norms("ple_norm_query"),
        convolution_norms=layer.load_stream_norms("ple_norm_conv"),
        convolution=convolution,
    )


def _build_table(layer: LayerReader, weights: Weights) -> NgramTable:
    ngram_size = layer.get_positive_int("ngram_size")
    if not 2 <= ngram_size <= _MAX_NGRAM_SIZE:
        raise NotFusedError(f"n-grams of size {ngram_size}")
    head_count = (ngram_size - 1) * layer.get_positive_int("heads_per_ngram")
    lengths = {"multipliers": ngram_size, "head_offsets": head_count, "head_sizes": head_count}
    multipliers, first_rows, row_counts = (
        np.array(layer.config[f"ple_{name}"], np.int64).reshape(length)
        if layer.is_gguf
        else weights.load_integers(f"ple_{name}", length)
        for name, length in lengths.items()
    )
    shards = weights.load_shards("per_layer_token_embd")
    row_count = sum(len(shard.data) for shard in shards)
    is_inside = (first_rows >= 0) & (row_counts > 0) & (row_counts <= row_count - first_rows)
    if not is_inside.all() or len({shard.shape[1] for shard in shards}) > 1:
        raise ValueError(f"its n-gram heads do not fit their table of {row_count} rows")
    boundary_token = int(np.ravel(layer.config["eos_token_id"])[0])
    return NgramTable(shards, multipliers, first_rows, row_counts, boundary_token)
