"""What llama.cpp's converter writes for Qwen4's own parts, which the `gguf` package lacks."""

import re

_CONNECTIONS = {
    "attn_hyper_connection": "hc_attn",
    "mlp_hyper_connection": "hc_ffn",
    "hyper_connection_mixer": "output_hc",
}
_CONNECTION_PARTS = {
    "hc_norm": "norm",
    "input_mix_weight_down": "down",
    "input_mix_weight_up": "up",
    "block_inject_weight": "inject",
}
_NAME_REPLACEMENTS = {
    r"^model\.layers\.\d+\.ple\.ple_embedding\.ngram_embedding": "per_layer_token_embd",
    r"^model\.layers": "blk",
    r"^model\.": "",
    r"self_attn\.indexer\.(.)_(layer)?(norm|proj)": r"indexer.\1_\3",
    r"ple\.(key|value)_proj": r"ple_\1",
    r"ple\.": "ple_",
} | {
    rf"{connection}\.{part}": f"{gguf_connection}_{gguf_part}"
    for connection, gguf_connection in _CONNECTIONS.items()
    for part, gguf_part in _CONNECTION_PARTS.items()
}
CONNECTION_MERGES = {
    f"{name}_down_inject": (f"{name}_down", f"{name}_inject") for name in ("hc_attn", "hc_ffn")
}


def is_qwen4_tensor(name):
    return bool(re.search(r"hyper_connection|\.ple\.|\.indexer\.", name))


def iter_tensors(name, weight, config):
    """Yield (GGUF name, tensor) for one of transformers' tensors."""
    if "index_qk_proj" in name:
        parts = weight.split(config.indexer_n_heads * config.indexer_head_dim)
        for part_name, part in zip(("q_proj", "k_proj"), parts, strict=True):
            yield from iter_tensors(name.replace("index_qk_proj", part_name), part, config)
        return
    for pattern, replacement in _NAME_REPLACEMENTS.items():
        name = re.sub(pattern, replacement, name)
    yield name, weight + 1 if "norm" in name else weight.squeeze()


def build_metadata(model):
    config = model.config
    metadata = {
        "hyper_connection.count": config.hc_count,
        "hyper_connection.low_rank": config.hc_lowrank,
        "attention.indexer.head_count": config.indexer_n_heads,
        "attention.indexer.key_length": config.indexer_head_dim,
        "attention.indexer.top_k": config.indexer_budget,
        "attention.compress_ratios": [
            0 if "linear" in layer_type else config.indexer_compress_ratio
            for layer_type in config.layer_types
        ],
    }
    for layer_id in getattr(config, "ple_layer_ids", ()):
        embedding = model.model.layers[layer_id - 1].ple.ple_embedding
        metadata |= {
            "ple.layers": [layer_id - 1 for layer_id in config.ple_layer_ids],
            "ple.ngram_size": config.ngram_size,
            "ple.heads_per_ngram": config.heads_per_ngram,
            "ple.conv_kernel": config.ple_conv_kernel_size,
            "ple.eos_token_id": config.eos_token_id,
            "ple.image_token_id": 7,
            "embedding_length_per_layer_input": embedding.ngram_embedding.embedding_dim,
            "ple.layer_multipliers": embedding.layer_multipliers.numpy(),
            "ple.head_offsets": embedding.ngram_heads_offsets.numpy(),
            "ple.head_vocab_sizes": embedding.ngram_heads_vocab_sizes.numpy(),
        }
    return metadata
