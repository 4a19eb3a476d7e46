import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from tokentiming import Engine

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        sys.platform != "linux" or torch.get_num_threads() < 2, reason="needs a team of GNU OpenMP"
    ),
]


def get_thread_ids():
    # A joined thread remains listed briefly.
    time.sleep(0.05)
    return {thread.id for thread in psutil.Process().threads()}


@pytest.mark.parametrize(
    ("work", "leaves_a_team"),
    [
        (lambda engine, model_directories: torch.ones(1 << 20).exp(), True),
        (lambda engine, model_directories: Engine(*model_directories), False),
        (lambda engine, model_directories: engine.generate("Once", max_tokens=4), False),
        (lambda engine, model_directories: list(engine.stream("Once", max_tokens=4)), False),
    ],
    ids=["torch", "loading", "generate", "stream"],
)
def test_calling_thread_retains_no_idle_openmp_threads(model_directories, work, leaves_a_team):
    engine = Engine(*model_directories)
    engine.generate("Once", max_tokens=4)  # the tokenizers start their own threads once
    with ThreadPoolExecutor(1) as caller:
        initial_thread_ids = caller.submit(get_thread_ids).result()
        caller.submit(work, engine, model_directories).result()
        assert bool(get_thread_ids() - initial_thread_ids) == leaves_a_team
