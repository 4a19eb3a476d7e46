"""lm-evaluation-harness, through the server and through transformers. It needs `lm-eval[api]`."""

import json
import os
import random
from pathlib import Path

from benchmarks.serving import start_our_server
from benchmarks.setup import GPT2, SMOLLM2_135M

QUESTION_COUNT, CONTEXT_WORDS, CHOICE_WORDS = 60, 30, 4


def compare_harness_scores(setup):
    """Compare lm-evaluation-harness scores through the server and through transformers."""
    os.environ["HF_DATASETS_OFFLINE"] = "1"
    from lm_eval import simple_evaluate

    task = _build_task(setup.read_articles().split(), Path(setup.output, "continuations.jsonl"))
    with start_our_server(SMOLLM2_135M, GPT2, "--dtype", "float32") as server:
        url = str(server.base_url.join("/v1/completions"))
        server_run = simple_evaluate(
            "local-completions", {"base_url": url, "model": "any"}, [dict(task)]
        )
    settings = {"pretrained": SMOLLM2_135M, "dtype": "float32"}
    transformers_run = simple_evaluate("hf", settings, [dict(task)], device="cpu")
    scores = []
    for name, run in (("the server", server_run), ("transformers", transformers_run)):
        result, samples = run["results"][task["task"]], run["samples"][task["task"]]
        print(f"{name}: acc {result['acc,none']:.4f}, acc_norm {result['acc_norm,none']:.4f}")
        scores.append([response for sample in samples for response in sample["filtered_resps"]])
    pairs = list(zip(*scores, strict=True))
    max_difference = max(abs(a[0] - b[0]) for a, b in pairs)
    print(f"{len(pairs)} log-likelihoods differ by at most {max_difference:.5f}")
    print(f"is_greedy differs for {sum(a[1] != b[1] for a, b in pairs)}")


def _build_task(words, path):
    """Build a multiple-choice task: which of four word spans continues a news text."""
    generator, rows = random.Random(0), []
    for _ in range(QUESTION_COUNT):
        starts = generator.sample(range(CONTEXT_WORDS, len(words) - CHOICE_WORDS), 4)
        correct_start = starts[label := generator.randrange(4)]
        choices = [" ".join(words[start : start + CHOICE_WORDS]) for start in starts]
        text = " ".join(words[correct_start - CONTEXT_WORDS : correct_start])
        rows.append(json.dumps({"text": text, "choices": choices, "label": label}))
    path.write_text("\n".join(rows), encoding="utf-8")
    return {
        "task": "continuations",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(path)}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
