"""The decoding overhead of each option.

The values exercise each option's code but barely change the text, so speeds are comparable.
"""

from benchmarks.race import InterleavedComparison

MAX_TOKENS = 64
PROMPTS = (
    "Describe Paris as JSON with the keys name, country, population and description.",
    "Describe the owl as JSON with the keys name, habitat, diet and description.",
)
OPTIONS = {
    "no option": {},
    "penalties": {
        "presence_penalty": 1e-6,
        "frequency_penalty": 1e-6,
        "repetition_penalty": 1.000001,
    },
    "logit_bias": {"logit_bias": dict.fromkeys(range(3, 303), 1e-6)},
    "min_tokens": {"min_tokens": MAX_TOKENS},
    "stop": {"stop": ["Berlin", "\n\n\n\n"]},
    "logprobs": {"logprobs": 20},
    "sampling": {"temperature": 0.01, "top_k": 50, "top_p": 0.9, "min_p": 0.05, "seed": 0},
    "logits_processors": {"logits_processors": [lambda _, scores: scores]},
    "regex": {"regex": "[^~]*"},
    "json_schema": {"json_schema": {"type": "object"}},
    "a wrong prediction": {"prediction": "The harbour was quiet that night. " * 50},
}


def measure_option_overhead(setup):
    """Measure the decoding speed with each option, relative to the speed with no option."""
    comparison = InterleavedComparison(setup)
    configurations = {
        name: overrides | {"max_tokens": MAX_TOKENS} for name, overrides in OPTIONS.items()
    }
    for prompt in PROMPTS:
        comparison.start_streams(prompt, configurations)
        comparison.finish_streams()
    comparison.print_speedups("no option")
