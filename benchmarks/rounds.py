"""The overhead of a decoding step outside the forward passes."""

from benchmarks.setup import SMOLLM2_135M, SMOLLM3, build_messages
from tokentiming import Engine

SAMPLING = {
    "greedy": {"temperature": 0},
    "temperature 0.7": {"temperature": 0.7, "top_p": 1.0},
    "with top_p 0.95": {"temperature": 0.7, "top_p": 0.95},
}


def measure_step_overhead(setup):
    """Time a decoding step outside its forward passes, at a vocabulary size of 128,000."""
    engine = Engine(setup.find_gguf(SMOLLM3), SMOLLM2_135M)
    messages = build_messages("Write a long letter to a friend about learning to keep bees.")
    common_options = {
        "max_tokens": 128,
        "seed": 0,
        "chat_template_kwargs": {"enable_thinking": False},
    }
    engine.generate(build_messages("Name three rivers."), **common_options | {"max_tokens": 24})
    for name, options in SAMPLING.items():
        stats = engine.generate(messages, cache_salt=name, **common_options, **options).stats
        seconds = (stats.decode_s - stats.verify_s - stats.draft_s) / stats.target_passes
        print(f"{name}: {seconds * 1e3:.2f} ms, for {stats.tokens_per_pass:.1f} tokens", flush=True)
