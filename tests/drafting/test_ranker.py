import numpy as np
import pytest

from tokentiming.drafting.candidates import MATCHED, MODEL_COLUMNS, FeatureTable
from tokentiming.drafting.ranker import Ranker


def create_candidates(draft_probs=None, match_lengths=None, models=("draft",)):
    table = FeatureTable(temperature=0)
    for model in models if draft_probs else ():
        table.models.append(model)
        for token, prob in draft_probs.items():
            table.rows[token][MODEL_COLUMNS[model]] = 1, np.log(prob) / 2, prob
    for token, length in (match_lengths or {}).items():
        table.rows[token][MATCHED : MATCHED + 2] = 1, np.log(length)
    return table.to_candidates()


def test_probabilities_are_ordered_by_evidence_and_sum_below_one():
    for candidates in (create_candidates({1: 0.9, 2: 0.1}), create_candidates(None, {1: 64, 2: 1})):
        first, second = Ranker().predict_probs(candidates)
        assert 0 < second < first < 0.99 - second


@pytest.mark.parametrize("acceptance_rate", [0.1, 0.5, 0.9])
def test_learning_converges_to_the_acceptance_rate(acceptance_rate):
    ranker, candidates = Ranker(), create_candidates({1: 0.6})
    for is_accepted in np.random.default_rng(0).random(2000) < acceptance_rate:
        ranker.update_weights(candidates, 1 if is_accepted else 2)
    assert ranker.predict_probs(candidates)[0] == pytest.approx(acceptance_rate, abs=0.07)


def test_wrong_draft_does_not_change_lookup_ranking():
    ranker, matches = Ranker(), create_candidates(None, {1: 8})
    for _ in range(100):
        ranker.update_weights(create_candidates({1: 0.9}, {1: 8}), 2)
    assert ranker.predict_probs(matches) == Ranker().predict_probs(matches)


def test_two_identical_models_rank_like_one():
    probs = [
        Ranker().predict_probs(create_candidates({1: 0.7, 2: 0.2}, models=models))
        for models in (["draft"], ["draft", "mtp"])
    ]
    np.testing.assert_allclose(*probs)


def test_removing_model_retains_candidates_of_other_sources():
    remaining = create_candidates({1: 0.7, 2: 0.2}, {2: 4}).remove_model("draft")
    assert remaining.tokens == [2]
    assert np.array_equal(remaining.features, create_candidates(None, {2: 4}).features)
