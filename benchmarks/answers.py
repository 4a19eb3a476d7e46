"""`tokentiming bench` compared with llama.cpp, on the same file."""

import sys
from contextlib import ExitStack

from benchmarks.serving import start_llama_server
from benchmarks.setup import GPT2, SMOLLM2, SMOLLM2_135M, SMOLLM2_360M, SMOLLM3, run_tokentiming

# The fastest flags depend on the processor and the prompts; `peer_settings` compares more of them.
# Repacking speeds up the prefill of Q4_K_M on a Skylake Xeon, and slows it on a Zen 3.
PLAIN_FLAGS = ("-fa", "off", "--no-repack")
NGRAM_FLAGS = (*PLAIN_FLAGS, "--spec-type", "ngram-mod")
REPACKED_NGRAM_FLAGS = ("-fa", "off", "--spec-type", "ngram-mod")
BEST_PEER_FLAGS = {
    "plain": PLAIN_FLAGS,
    "ngram-mod": NGRAM_FLAGS,
    "ngram-mod, repacked": REPACKED_NGRAM_FLAGS,
}


def build_draft_flags(setup, max_draft_tokens=7, min_probability=0.5):
    draft_flags = [
        "-fa",
        "off",
        "--spec-type",
        "draft-simple",
        "-md",
        setup.find_gguf(SMOLLM2_135M, "Q8_0"),
    ]
    return [
        *draft_flags,
        "--spec-draft-n-max",
        str(max_draft_tokens),
        "--spec-draft-p-min",
        str(min_probability),
    ]


def compare_llama_settings(setup):
    """Compare llama.cpp's settings, to select its flags for the other benchmarks."""
    base_flags = ["-fa", "off"]
    settings = {
        "-fa on": ["-fa", "on"],
        "-fa off": base_flags,
        "--no-repack": [*base_flags, "--no-repack"],
        "ngram-simple": [*base_flags, "--spec-type", "ngram-simple"],
        "ngram-mod": [*base_flags, "--spec-type", "ngram-mod"],
        "135M, 3 tokens": build_draft_flags(setup, 3, 0),
        "135M, up to 7": build_draft_flags(setup, 7, 0.5),
    }
    _run_bench(setup, "peer-settings", setup.find_gguf(SMOLLM2), [], settings)


def measure_smollm3(setup):
    """Measure SmolLM3-3B in Q4_K_M, with the 135M as the draft model."""
    _run_bench(setup, "smollm3", setup.find_gguf(SMOLLM3), [SMOLLM2_135M], BEST_PEER_FLAGS)


def measure_smollm2(setup):
    """Measure SmolLM2-1.7B in Q4_K_M, with gpt2, the 135M and no draft model."""
    _run_bench(
        setup, "smollm2", setup.find_gguf(SMOLLM2), [GPT2, SMOLLM2_135M, "none"], BEST_PEER_FLAGS
    )


def measure_weight_formats(setup):
    """Measure SmolLM2-1.7B in formats from Q2_K to bfloat16, with the 135M as the draft model.

    llama.cpp's draft model helps where its forward passes are memory-bound.
    """
    settings = {"135M": build_draft_flags(setup), "ngram-mod": REPACKED_NGRAM_FLAGS}
    for quantization in ("Q3_K_M", "Q2_K", "IQ3_S", "IQ4_XS", "Q8_0", "bf16"):
        _run_bench(
            setup, quantization, setup.find_gguf(SMOLLM2, quantization), [SMOLLM2_135M], settings
        )


def measure_expensive_draft(setup):
    """Measure SmolLM2-360M in bfloat16, with no draft model and with the relatively slow 135M."""
    _run_bench(setup, "dear-draft", SMOLLM2_360M, [SMOLLM2_135M, "none"], {})


def _run_bench(setup, name, file, drafts, settings):
    engine_flags = [f"--draft-model={draft}" for draft in drafts] or ["--method=none"]
    if (result_path := setup.get_result_path(name)).exists():
        sys.exit(f"{result_path} exists; change --output.")
    with ExitStack() as stack:
        servers = [
            stack.enter_context(start_llama_server(setup, file, "-c", "2048", *flags))
            for flags in settings.values()
        ]
        peers = [
            f"--peer=llama.cpp ({label})={server.base_url}"
            for label, server in zip(settings, servers, strict=True)
        ]
        bench_flags = [*setup.build_prompt_flags(), "--first-turn", "-o", result_path]
        run_tokentiming("bench", "-m", file, *engine_flags, *peers, *bench_flags)
