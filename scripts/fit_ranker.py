"""Fits the ranker's initial weights by replay, and writes them to drafting/ranker.json.

python scripts/fit_ranker.py GREEDY_RECORDING SAMPLED_RECORDING
"""

import json
import sys
from dataclasses import replace
from functools import partial
from importlib.resources import files
from pathlib import Path

import numpy as np
from scipy.optimize import minimize

from tokentiming import Tree
from tokentiming.alignment.vocabulary import Vocabulary
from tokentiming.bench.recording import Recording
from tokentiming.bench.replay import replay_recording
from tokentiming.drafting.candidates import FEATURES, MTP_PREFIX
from tokentiming.drafting.ranker import Ranker
from tokentiming.engine.loader import Loader

DRAFTS = (None, "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")


def build_noisy_prediction(vocabulary, completion):
    """Return `completion` as text, with 2% or all of its tokens replaced by prompt tokens."""
    rng = np.random.default_rng(completion.seed)
    replacement_ids = rng.choice(completion.prompt_ids, len(completion.token_ids))
    ids = np.where(
        rng.random(len(replacement_ids)) < rng.choice([0.02, 1]),
        replacement_ids,
        completion.token_ids,
    )
    return vocabulary.decode_bytes(ids.tolist()).decode(errors="ignore")


def collect_examples(recordings):
    """Return (candidates, sampled_token) for every tree node on the target's accepted path."""
    examples, method = [], Tree(nodes=8)
    Ranker.update_weights = lambda _, *example: examples.append(example)
    vocabulary = Vocabulary(Loader().load_tokenizer(recordings[0].model))
    for name in DRAFTS:
        draft = name and Loader().load_draft(name)
        for recording in recordings:
            list(replay_recording(recording, vocabulary, draft, method))
        short_recording = replace(recordings[0], answers=recordings[0].answers[:36])
        list(
            replay_recording(
                short_recording,
                vocabulary,
                draft,
                method,
                get_prediction=partial(build_noisy_prediction, vocabulary),
            )
        )
    return [
        (candidates, sampled_token) for candidates, sampled_token in examples if candidates.tokens
    ]


def fit_weights(nodes):
    """Return the maximum-likelihood weights with L2 regularization."""
    features = np.concatenate([candidates.features for candidates, _ in nodes])
    is_sampled = np.concatenate(
        [np.equal(candidates.tokens, sampled_token) for candidates, sampled_token in nodes]
    )
    node_indices = np.repeat(range(len(nodes)), [len(candidates.tokens) for candidates, _ in nodes])

    def compute_loss_and_gradient(weights):
        scores = features @ weights
        normalizers = 1 + np.bincount(node_indices, np.exp(scores))
        loss = np.log(normalizers).sum() - scores[is_sampled].sum() + weights @ weights
        return loss, (
            np.exp(scores) / normalizers[node_indices] - is_sampled
        ) @ features + 2 * weights

    return minimize(
        compute_loss_and_gradient, np.zeros(len(FEATURES)), jac=True, method="L-BFGS-B"
    ).x


def write_weights(nodes):
    weights = [
        fit_weights([node for node in nodes if node[0].is_drafted == is_drafted])
        for is_drafted in (False, True)
    ]
    rows = zip(FEATURES, np.transpose(weights).round(2).tolist(), strict=True)
    lines = ",\n".join(
        f"  {json.dumps(name)}: {pair}" for name, pair in rows if MTP_PREFIX not in name
    )
    Path(files("tokentiming.drafting") / "ranker.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    write_weights(collect_examples([Recording.from_file(Path(path)) for path in sys.argv[1:]]))
