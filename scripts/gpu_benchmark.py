"""Times forward passes and decoding steps on a GPU, with random weights at real model shapes.

python scripts/gpu_benchmark.py [--tiny]

Nothing is downloaded. --tiny uses small shapes on any device, to test this script.
"""

import gc
import sys
import time
from statistics import median

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.attention import sdpa_kernel
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache, PreTrainedTokenizerFast

from tokentiming import Engine, Tree
from tokentiming.backends.pytorch.devices import parse_device
from tokentiming.backends.pytorch.masked_attention import SDPA_BACKENDS
from tokentiming.runtime.backend import SequenceInput


def create_config(
    model_type,
    vocab_size,
    hidden_size,
    intermediate_size,
    layer_count,
    head_count,
    max_context,
    **overrides,
):
    sizes = {"vocab_size": vocab_size, "hidden_size": hidden_size, "num_hidden_layers": layer_count}
    sizes |= {"ffn_dim" if model_type == "opt" else "intermediate_size": intermediate_size}
    sizes |= {"num_attention_heads": head_count, "max_position_embeddings": max_context}
    return AutoConfig.for_model(model_type, eos_token_id=None, **sizes, **overrides)


GQA_SETTINGS = {"num_key_value_heads": 8, "head_dim": 128}
POST_NORM = {"word_embed_proj_dim": 512, "do_layer_norm_before": False}
PAIRS = {  # from the models' published configs
    "Qwen3-32B with Qwen3-0.6B": (
        create_config("qwen3", 151936, 5120, 25600, 64, 64, 40960, **GQA_SETTINGS),
        create_config(
            "qwen3", 151936, 1024, 3072, 28, 16, 40960, tie_word_embeddings=True, **GQA_SETTINGS
        ),
    ),
    "Llama-3.1-8B with OPT-350M": (
        create_config("llama", 128256, 4096, 14336, 32, 32, 131072, **GQA_SETTINGS),
        create_config("opt", 50272, 1024, 4096, 24, 16, 2048, **POST_NORM),
    ),
}
CONTEXT_LENGTHS = (1000, 32000)
NODE_COUNTS = (1, 4, 8, 16, 32, 64)
REPEATS = 9
DTYPE = torch.bfloat16
if TINY := "--tiny" in sys.argv:
    PAIRS = {
        "tiny": (
            create_config("llama", 900, 64, 64, 2, 2, 512),
            create_config("opt", 700, 64, 64, 2, 2, 256),
        )
    }
    CONTEXT_LENGTHS, REPEATS, DTYPE = (50, 300), 2, torch.float32
DEVICE = parse_device("auto")


def measure_median_ms(function, repeats=REPEATS):
    def measure_once():
        start = time.perf_counter()
        function()
        if DEVICE.type != "cpu":
            torch.accelerator.synchronize()
        return (time.perf_counter() - start) * 1e3

    measure_once()  # warm-up, which may capture a CUDA graph
    return median(measure_once() for _ in range(repeats))


def measure_bytes_per_ms():
    block = torch.ones(1 << (20 if TINY else 29), device=DEVICE)
    return block.nbytes / measure_median_ms(block.sum)


def create_model(config):
    with DEVICE:
        model = AutoModelForCausalLM.from_config(config, dtype=DTYPE).eval().requires_grad_(False)
    if DEVICE.type == "cuda":
        from tokentiming.backends.pytorch.gpu.layers import stack_projections

        stack_projections(model)  # as for a model that is loaded by name
    return model


def create_word_tokenizer(vocab_size):
    token_to_id = {f"w{token_id}": token_id for token_id in range(vocab_size)}
    tokenizer = Tokenizer(models.WordLevel(token_to_id, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def clamp_context_length(model, context_length):
    return min(context_length, model.config.max_position_embeddings - 2 * NODE_COUNTS[-1])


@torch.inference_mode()
def measure_transformers_step(model, context_length):
    token, cache = torch.ones(1, 1, dtype=torch.long, device=DEVICE), DynamicCache()
    model(token, past_key_values=cache)
    for layer_index, layer in enumerate(cache.layers):  # simulate a prefilled KV cache
        dummy_kv = layer.keys.expand(-1, -1, clamp_context_length(model, context_length), -1)
        cache.update(dummy_kv, dummy_kv, layer_index)
    with sdpa_kernel(SDPA_BACKENDS):  # the engine's kernels; cuDNN planning would bias the baseline
        return measure_median_ms(lambda: model(token, past_key_values=cache))


def measure_forward_passes(model, backend, context_length, node_counts, bandwidth):
    """Return ms for prefill, for one read of weights and KV cache, and per tree size."""
    token_ids = torch.randint(500, (clamp_context_length(model, context_length),)).tolist()
    chunk_size = backend.capabilities.prefill_chunk
    cache = backend.create_cache()

    def prefill_prompt():
        cache.rollback_to_prefix([])
        for start in range(0, len(token_ids), chunk_size):
            backend.compute_logits(
                [SequenceInput.from_chain(cache, token_ids[start : start + chunk_size], 0)]
            )

    def verify_tree(node_count):
        cache.rollback_to_prefix(token_ids, uncached_count=0)
        # The nodes form a binary tree.
        parents = [len(token_ids) - 1 + (node + 1) // 2 for node in range(node_count)]
        backend.compute_logits(
            [SequenceInput(cache, range(500, 500 + node_count), parents, node_count)]
        )

    weight_bytes = sum(weight.nbytes for weight in model.parameters())
    if not model.config.tie_word_embeddings:  # only a few embedding rows are read
        weight_bytes -= model.get_input_embeddings().weight.nbytes
    memory_bound_ms = (
        weight_bytes + len(token_ids) * backend.capabilities.bytes_per_token
    ) / bandwidth
    prefill_ms = measure_median_ms(prefill_prompt, repeats=1)
    return (
        prefill_ms,
        memory_bound_ms,
        {
            node_count: measure_median_ms(lambda node_count=node_count: verify_tree(node_count))
            for node_count in node_counts
        },
    )


def measure_decoding_step(engine, context_length, temperature):
    prompt = torch.randint(500, (context_length,), generator=torch.manual_seed(0)).tolist()
    options = {"max_tokens": 40, "temperature": temperature, "method": Tree(nodes=31, depth=4)}
    for seed in range(2):  # the first run prefills and captures missing CUDA graphs
        stats = engine.generate(prompt, seed=seed, **options).stats
    total_ms, verify_ms, draft_ms = (
        1e3 * seconds / stats.target_passes
        for seconds in (stats.decode_s, stats.verify_s, stats.draft_s)
    )
    mean_node_count = stats.drafted_tokens / stats.target_passes
    return (
        f"{total_ms:.2f} ms with {mean_node_count:.0f} guesses: verify {verify_ms:.2f}, draft "
        f"{draft_ms:.2f}, "
        f"rest {total_ms - verify_ms - draft_ms:.2f}"
    )


def benchmark_pair(configs, bandwidth):
    target, draft = map(create_model, configs)
    draft.lm_head.weight *= 10  # raise draft probabilities enough to expand a tree
    transformers_ms = {
        (m, c): measure_transformers_step(m, c) for m in (target, draft) for c in CONTEXT_LENGTHS
    }
    tokenizer, draft_tokenizer = (create_word_tokenizer(config.vocab_size) for config in configs)
    engine = Engine(
        target, draft, tokenizer=tokenizer, draft_tokenizer=draft_tokenizer, cache_bytes=1 << 40
    )
    for context_length in CONTEXT_LENGTHS:
        print(f"  context {context_length}")
        for role, model, backend, node_counts in (
            ("target", target, engine.target.backend, NODE_COUNTS),
            ("draft", draft, engine.draft.get_backend(int8=True), NODE_COUNTS[:2]),
        ):
            prefill_ms, memory_bound_ms, pass_ms = measure_forward_passes(
                model, backend, context_length, node_counts, bandwidth
            )
            token_count = clamp_context_length(model, context_length)
            print(
                f"    {role} ({backend.capabilities.description}) reads {token_count} tokens in "
                f"{prefill_ms:.0f} ms"
            )
            print(
                f"      memory floor {memory_bound_ms:.2f} ms, transformers "
                f"{transformers_ms[model, context_length]:.2f} ms"
            )
            for node_count, ms in pass_ms.items():
                ratios = ms / memory_bound_ms, transformers_ms[model, context_length] / ms
                line = "{:>8} nodes {:.2f} ms: {:.2f}x the floor, {:.1f}x transformers' speed"
                print(line.format(node_count, ms, *ratios), flush=True)
        for temperature in (0, 0.7):
            print(f"    round at temperature {temperature}:", end=" ")
            print(measure_decoding_step(engine, context_length, temperature), flush=True)
        engine.scheduler.prefix_cache.clear()


if __name__ == "__main__":
    if DEVICE.type != "cuda" and not TINY:
        sys.exit("This benchmark needs a CUDA GPU.")
    bandwidth = measure_bytes_per_ms()
    device_name = torch.cuda.get_device_name() if DEVICE.type == "cuda" else DEVICE
    print(f"{device_name}, torch {torch.__version__}: reads {bandwidth / 1e6:.0f} GB/s")
    for name, configs in PAIRS.items():
        print(name)
        try:
            benchmark_pair(configs, bandwidth)
        except torch.OutOfMemoryError:
            print("  The rest does not fit on this card.")
        gc.collect()
        torch.cuda.empty_cache()
