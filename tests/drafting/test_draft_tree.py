"""The tree that a draft with a known distribution yields, as the target receives it."""

import gc
import weakref

import numpy as np
import pytest

from tests.support import scripted
from tests.support.scripted import ScriptedBackend, create_random_backend
from tests.support.tokenizers import train_tokenizer
from tokentiming import Tree

TOKENIZER = train_tokenizer(257)
A, B, C = 10, 11, 12


def get_first_tree(draft_probs, max_children=None, **settings):
    """Return the paths of the first draft tree. The draft always predicts `draft_probs`."""
    logits = np.full(len(TOKENIZER), -40.0)
    logits[list(draft_probs)] = np.log(list(draft_probs.values()))
    scored_paths = []
    target = ScriptedBackend(
        TOKENIZER,
        lambda ids: scored_paths.append(ids) or scripted.create_one_hot_logits(len(TOKENIZER), 99),
        max_children=max_children,
    )
    engine = scripted.create_engine(target, ScriptedBackend(TOKENIZER, lambda ids: logits))
    engine.generate([5], max_tokens=9, method=Tree(lookup=False, recycle=False, **settings))
    return {tuple(ids[2:]) for ids in scored_paths if ids[2:] and ids[2] != 99}


def test_confident_draft_yields_chain():
    assert get_first_tree({A: 0.98, B: 0.02}, nodes=3, depth=3) == {(A,), (A, A), (A, A, A)}


def test_uncertain_draft_yields_siblings():
    assert get_first_tree({A: 0.36, B: 0.33, C: 0.31}, nodes=3, depth=3) == {(A,), (B,), (C,)}


@pytest.mark.parametrize("depth", [1, 2, 4])
def test_depth_option_limits_tree_depth(depth):
    assert max(map(len, get_first_tree({A: 0.9, B: 0.1}, nodes=20, depth=depth))) == depth


def test_chain_only_target_receives_most_probable_chain():
    assert get_first_tree({A: 0.6, B: 0.4}, max_children=1, nodes=3, depth=2) == {(A,), (A, A)}


def test_proposers_free_their_state_when_a_request_ends():
    engine = scripted.create_engine(
        create_random_backend(TOKENIZER), create_random_backend(TOKENIZER)
    )
    request = engine.prepare_request([5], {"max_tokens": 20})
    assert engine.run_requests([request])[0].stats.accepted_tokens > 0
    context = weakref.ref(request.context)
    del request
    gc.collect()
    assert context() is None
