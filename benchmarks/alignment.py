"""The effect of the alignment band and of probability transfer, measured by replay."""

import time
from collections import Counter
from dataclasses import replace
from statistics import fmean
from unittest.mock import patch

from benchmarks.replays import ensure_recording
from benchmarks.setup import SMOLLM2_135M
from tokentiming import Paper, Tree, align
from tokentiming.alignment.translator import Translator
from tokentiming.alignment.vocabulary import Vocabulary
from tokentiming.bench.recording import Recording
from tokentiming.bench.replay import replay_recording
from tokentiming.drafting.draft_model.draft_tree import DraftTree
from tokentiming.engine.loader import Loader
from tokentiming.results import compute_tokens_per_pass


def compare_bands(score_method):
    """Compare band widths on one replay, since greedy draft tokens do not depend on the band."""
    token_pairs, seconds, translate = [], [], Translator.translate_tokens

    def record_and_align(*pair):
        token_pairs.append(pair[:2])
        return align(*pair)

    def time_translation(*arguments):
        start = time.perf_counter()
        proxy = translate(*arguments)
        seconds.append(time.perf_counter() - start)
        return proxy

    with patch.object(Translator, "translate_tokens", time_translation):
        score_method(Paper(depth=8, aligner=record_and_align))
    print(f"Re-encoding, alignment and transfer of 8 tokens: {fmean(seconds) * 1e6:.0f} us")
    unbanded_paths = [align(*pair, None) for pair in token_pairs]
    offsets = Counter(max((abs(i - j) for i, j in path), default=0) for path in unbanded_paths)
    print("Chains by their path's largest offset:", sorted(offsets.items()))
    for band in (4, 8, 16):
        changed_count = sum(
            align(*pair, band) != path
            for pair, path in zip(token_pairs, unbanded_paths, strict=True)
        )
        print(f"A band of {band} changes {changed_count} of {len(token_pairs)} paths")


def rank_by_depth(tree, to_proxies=DraftTree.to_proxies):
    """Return the same trie, with each node's probability set to half of its parent's."""
    root = to_proxies(tree)
    nodes = [root]
    for node in nodes:
        for child in node.children.values():
            child.origins = {None: node.prob / 2}
            nodes.append(child)
    return root


def measure_alignment(setup):
    """Measure the effect of the band and of probability transfer, from the 135M to SmolLM3."""
    recorded = Recording.from_file(ensure_recording(replace(setup, temperature=0)))
    draft = Loader().load_draft(SMOLLM2_135M)
    target = Vocabulary(Loader().load_tokenizer(recorded.model))

    def score_method(method):
        return compute_tokens_per_pass(list(replay_recording(recorded, target, draft, method)))

    print(
        f"The draft has {Translator(draft.vocabulary, target).shared_token_fraction:.1%} of the "
        "target's tokens"
    )
    compare_bands(score_method)
    draft_only = Tree(nodes=5, depth=3, lookup=False, recycle=False)
    print(f"Tokens a pass with transferred probabilities: {score_method(draft_only):.2f}")
    with patch.object(DraftTree, "to_proxies", rank_by_depth):
        print(f"Tokens a pass with ranking by depth alone: {score_method(draft_only):.2f}")
