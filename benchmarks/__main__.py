"""Runs the benchmarks of docs/benchmarks.md by name, with the virtual environment active."""

import argparse
import inspect
from pathlib import Path

from benchmarks import (
    accuracy,
    agent_clients,
    agent_trace,
    alignment,
    answers,
    batches,
    clients,
    contexts,
    edits,
    families,
    harness,
    interfaces,
    kv_cache,
    options,
    passes,
    replays,
    rounds,
    schedule,
    soak,
    start,
    templates,
)
from benchmarks.setup import Setup

BENCHMARKS = {
    "peer_settings": answers.compare_llama_settings,
    "smollm3": answers.measure_smollm3,
    "smollm2": answers.measure_smollm2,
    "formats": answers.measure_weight_formats,
    "dear_draft": answers.measure_expensive_draft,
    "prompts": contexts.measure_prefill,
    "long_context": contexts.measure_long_context,
    "clients": clients.measure_concurrent_clients,
    "agent_trace": agent_trace.measure_agent_trace,
    "agent_clients": agent_clients.check_agent_clients,
    "batch": batches.measure_batch_job,
    "harness": harness.compare_harness_scores,
    "templates": templates.check_chat_templates,
    "passes": passes.measure_forward_passes,
    "schedule": schedule.project_schedule,
    "rounds": rounds.measure_step_overhead,
    "replays": replays.compare_methods,
    "alignment": alignment.measure_alignment,
    "interfaces": interfaces.compare_interfaces,
    "edits": edits.measure_edits,
    "options": options.measure_option_overhead,
    "start": start.measure_startup,
    "accuracy": accuracy.measure_kl_divergence,
    "token_ids": accuracy.compare_token_ids,
    "family_logits": families.compare_family_logits,
    "family_speed": families.compare_family_speed,
    "qwen4_speed": families.compare_qwen4_speed,
    "kv_memory": kv_cache.measure_kv_memory,
    "kv_int8": kv_cache.measure_int8_divergence,
    "soak": soak.run_soak_test,
}


def main():
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="\n".join(
            f"{name:14} {inspect.getdoc(function).splitlines()[0]}"
            for name, function in BENCHMARKS.items()
        ),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="+", choices=BENCHMARKS, metavar="NAME", help="see below")
    parser.add_argument("--prompts", type=Path, required=True, help="Spec-Bench's question.jsonl")
    parser.add_argument(
        "--llama-cpp", type=Path, required=True, help="llama.cpp's source tree, with a build"
    )
    parser.add_argument("--files", type=Path, required=True, help="the directory of GGUF files")
    parser.add_argument("--output", type=Path, default=Path("results"), help="the output directory")
    parser.add_argument("--limit", type=int, default=24, help="the number of prompts")
    parser.add_argument("--temperature", type=float, default=0.0)
    arguments = vars(parser.parse_args())
    arguments["output"].mkdir(parents=True, exist_ok=True)
    for name in arguments.pop("names"):
        print(f"# {name}", flush=True)
        BENCHMARKS[name](Setup(**arguments))


if __name__ == "__main__":
    main()
