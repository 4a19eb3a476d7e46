"""The cost model, evaluated by generation time on recorded pass timings."""

from pathlib import Path

import numpy as np
import pytest

from tests.support import scripted
from tests.support.scripted import create_random_backend
from tests.support.tokenizers import train_tokenizer
from tokentiming.bench.timing import MeteredBackend
from tokentiming.runtime.costs import Costs

pytestmark = pytest.mark.slow

TOKENIZER = train_tokenizer(400)
TOKEN_COUNTS = [1, 2, 3, 4, 6, 9, 12]
RECORDED_SECONDS = np.loadtxt(Path(__file__).with_name("pass_timings.txt")) / 1e3
LOADS = {
    "as recorded": lambda pass_index: 1,
    "a slow spell": lambda pass_index: 3 if 40 <= pass_index < 120 else 1,
    "stalls": lambda pass_index: 8 if pass_index % 17 == 1 else 1,
}


def generate_under_load(monkeypatch, load, method):
    """Return the generation's stats, and the total time of its passes without `load`."""
    target = create_random_backend(TOKENIZER)
    draft = create_random_backend(TOKENIZER, noise_std=0.7)
    engine, seconds = scripted.create_engine(target, draft), []

    def compute_logits(self, sequences):
        pass_index, costs = len(target.passes), scripted.DRAFT_COSTS
        if self._backend is target:
            costs = Costs(
                TOKEN_COUNTS, RECORDED_SECONDS[pass_index % len(RECORDED_SECONDS)].tolist(), 0.0
            )
        seconds.append(
            float(
                costs.estimate_forward_seconds(sum(len(sequence.tokens) for sequence in sequences))
            )
        )
        with self._clock.charge_time(seconds[-1] * load(pass_index)):
            return self._backend.compute_logits(sequences)

    monkeypatch.setattr(MeteredBackend, "compute_logits", compute_logits)
    options = {"max_tokens": 500, "temperature": 0.6, "seed": 0, "method": method}
    return engine.generate([1], **options).stats, sum(seconds)


@pytest.mark.parametrize("load", LOADS)
def test_cost_model_is_within_2_percent_of_best_fixed_size_and_does_not_pause(monkeypatch, load):
    stats, seconds = generate_under_load(monkeypatch, LOADS[load], "tree")
    fixed_methods = [
        f"tree,nodes={nodes},depth={depth}" for nodes, depth in ((2, 2), (3, 2), (5, 2))
    ]
    assert seconds < 1.02 * min(
        generate_under_load(monkeypatch, LOADS[load], method)[1] for method in fixed_methods
    )
    assert stats.note is None
