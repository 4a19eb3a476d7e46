"""The arguments of each benchmark, and the models that the benchmarks use."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tokentiming.bench.questions import read_benchmark_prompts

SMOLLM3, SMOLLM2 = "HuggingFaceTB/SmolLM3-3B", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SMOLLM2_135M, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
SMOLLM2_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
NO_THINKING = ("--chat-template-kwargs", '{"enable_thinking": false}')


@dataclass(frozen=True)
class Setup:
    prompts: Path
    llama_cpp: Path
    files: Path
    output: Path
    limit: int
    temperature: float

    def find_gguf(self, model, quantization="Q4_K_M"):
        return _find_unique_file(self.files, f"*{Path(model).name}?{quantization}.gguf")

    def find_program(self, name):
        return _find_unique_file(self.llama_cpp, f"*/bin/llama-{name}")

    def read_articles(self):
        """Return the news articles of Spec-Bench's summarization task."""
        prompts = (
            prompt
            for prompt in read_benchmark_prompts(self.prompts)
            if prompt.task == "summarization"
        )
        return "\n\n".join(
            prompt.messages[0]["content"].removeprefix("Summarize: ") for prompt in prompts
        )

    def build_prompt_flags(self):
        """Return the prompt and sampling flags for `bench` and `record`."""
        prompt_flags = ["--prompts", self.prompts, "--limit", self.limit]
        return [*prompt_flags, "--temperature", self.temperature, *NO_THINKING]

    def get_result_path(self, name):
        return self.output / f"{name}-temperature-{self.temperature:g}.json"


def run_tokentiming(*arguments):
    subprocess.run(["tokentiming", *map(str, arguments)], check=True)


def build_messages(prompt):
    return [{"role": "user", "content": prompt}]


def _find_unique_file(directory, pattern):
    if len(matches := list(directory.glob(pattern))) != 1:
        sys.exit(f"{directory} has {len(matches)} files that match {pattern}; expected 1.")
    return str(matches[0])
