"""Fused stages, attention split over the context, and the threads that run them."""

import numpy as np
import pytest

from tests.support import tiny
from tokentiming.backends.cpu import loading
from tokentiming.backends.cpu.codegen.jit import Kernel
from tokentiming.backends.cpu.execution import program as program_module
from tokentiming.backends.cpu.execution.fusion import ColumnAccess, FusedStage
from tokentiming.backends.cpu.execution.program import Program, Variable
from tokentiming.backends.cpu.execution.workers import STAGE_START, TaskQueues, add_to_counter
from tokentiming.backends.cpu.kernels.attention import CHUNK_LENGTH
from tokentiming.backends.pytorch import packed
from tokentiming.runtime.threads import find_fastest_thread_count, get_thread_count

# Widths that are multiples of a group, so that every fusion applies.
ALIGNED = {"hidden_size": 128, "intermediate_size": 160, "head_dim": 32}
ALIGNED |= {"max_position_embeddings": 3 * CHUNK_LENGTH}
FAMILIES = {
    "llama": {},
    "qwen3": {},
    "mistral": {"sliding_window": CHUNK_LENGTH + 9},
    "gpt_oss": {},
    "gemma4-inputs": {"hidden_size_per_layer_input": 32},
    "qwen3_5_moe": {"moe_intermediate_size": 64},
    "qwen4_moe": {"moe_intermediate_size": 64, "hc_lowrank": 32, "indexer_head_dim": 32},
}


@pytest.fixture
def load_backend(monkeypatch):
    def load_for_cores(model, core_count, quantize):
        """The tasks are split for `core_count` threads, and run on this machine's."""
        monkeypatch.setattr(program_module, "get_thread_count", lambda: core_count)
        spec = packed.build_model_spec(model)
        return loading.start_loading_backend("tiny", spec, None, quantize)()

    return load_for_cores


def iter_nodes_across_chunk_boundary(backend):
    return tiny.iter_random_tree_logits(backend, step_count=4, prompt_length=2 * CHUNK_LENGTH - 5)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_logits_across_chunks_match_uncached_forward(name, load_backend):
    model = tiny.create_model(name, **ALIGNED | FAMILIES[name])
    for token_ids, logits in iter_nodes_across_chunk_boundary(load_backend(model, 2, False)):
        expected = tiny.compute_uncached_logits(model, token_ids)
        np.testing.assert_allclose(logits, expected, atol=3e-3)


@pytest.mark.slow
@pytest.mark.parametrize("quantize", [False, True])
@pytest.mark.parametrize("name", FAMILIES)
def test_logits_are_bit_identical_for_any_thread_count(name, quantize, load_backend):
    model = tiny.create_model(name, **ALIGNED | FAMILIES[name])
    expected, *others = (
        [logits for _, logits in iter_nodes_across_chunk_boundary(backend)]
        for backend in (load_backend(model, count, quantize) for count in (1, 2, 5, 64))
    )
    for actual in others:
        assert np.array_equal(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "mistral", "gpt_oss"])
def test_logits_across_chunks_are_independent_of_tree_and_batch(name, load_backend):
    backend = load_backend(tiny.create_model(name, **ALIGNED | FAMILIES[name]), 8, True)
    tiny.assert_rows_are_independent(backend, prompt_length=2 * CHUNK_LENGTH - 12)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_dense_layer_has_seven_stages(name, load_backend):
    models = (tiny.create_model(name, **ALIGNED, num_hidden_layers=count) for count in (2, 3))
    fewer, more = (
        len({task[STAGE_START] for task in load_backend(model, 2, True).graph.program.tasks})
        for model in models
    )
    assert more - fewer == 7


X, OUT, OTHER = (Variable(np.zeros((1, 1), np.float32)) for _ in range(3))


@pytest.mark.parametrize(
    ("access", "expected"),
    [
        (ColumnAccess([(OUT, 0), (OTHER, 7)], 256, 32), True),
        (ColumnAccess([(OUT, 0)], 256, 48), True),
        (ColumnAccess([(OUT, 32)], 128, 32), False),
        (ColumnAccess([(OUT, 0), (X, 0)], 256, 32), False),
        (ColumnAccess([(OUT, 0)], 257, 32), False),
        (ColumnAccess([(OUT, 0)], 256, 80), False),
        (None, False),
    ],
    ids=["local", "wider unit", "shifted", "shared input", "too wide", "too coarse", "whole rows"],
)
def test_column_stage_admits_only_kernels_that_stay_in_their_tile(access, expected):
    stage = FusedStage(Program(), ColumnAccess([(OUT, 0)], 256, 32), [X], max_unit=128)
    assert stage.try_admit(access) == expected


def test_each_queue_gets_a_contiguous_share_of_every_stage():
    tasks = np.zeros((9, 5), np.int64)
    tasks[:, STAGE_START] = [0, 0, 0, 0, 0, 0, 6, 7, 7]
    assert TaskQueues(tasks, 3).owners.tolist() == [0, 0, 1, 1, 2, 2, 0, 0, 1]


@Kernel
def wait_for_other_tasks(task_index, task_count, counter, observed):
    add_to_counter(counter, 1)
    for _ in range(0 if task_index else 2 * 10**9):
        observed[0] = add_to_counter(counter, 0)
        if observed[0] == task_count:
            break


@pytest.mark.skipif(get_thread_count() < 2, reason="needs a second thread")
def test_tasks_behind_a_stalled_task_are_stolen():
    program, observed = Program(), np.zeros(1, np.int64)
    task_count = 4 * program.thread_count
    program.add_kernel(wait_for_other_tasks, np.zeros(1, np.int64), observed, task_count=task_count)
    program.run()
    assert observed[0] == task_count


@pytest.mark.parametrize(
    ("max_count", "fastest", "expected"), [(64, 16, 16), (64, 64, 64), (12, 1, 6), (2, 1, 2)]
)
def test_thread_count_is_halved_while_that_is_faster(max_count, fastest, expected):
    def time_pass(thread_count):
        return thread_count / fastest + fastest / thread_count

    assert find_fastest_thread_count(time_pass, max_count) == expected
