"""On a GPU these tests run CUDA graphs; on a CPU, `Tape` and torch kernels replace them."""

import pytest
import torch

from tests.support import torch_kernels
from tests.support.tape import Tape
from tokentiming.backends.pytorch.gpu.capture import CudaGraphs
from tokentiming.backends.pytorch.modules import copy_model_structure
from tokentiming.runtime.backend import BackendCapabilities

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
needs_gpu = pytest.mark.skipif(DEVICE.type == "cpu", reason="needs a CUDA GPU")


def create_recorder(device):
    return CudaGraphs(device) if device.type == "cuda" else Tape


@pytest.fixture
def create_graph_backend(monkeypatch):
    """A factory that builds a `GraphModel` from a model on the CPU."""
    pytest.importorskip("triton")
    from tokentiming.backends.pytorch.gpu import attention, layers
    from tokentiming.backends.pytorch.gpu.graphs import GraphModel

    def create_backend(
        model, recorder=create_recorder, dtype=torch.float32, stacked=True, use_torch_kernels=True
    ):
        if use_torch_kernels and DEVICE.type == "cpu":
            monkeypatch.setattr(
                attention.KvPoolAttention, "compute_attention", torch_kernels.compute_attention
            )
            monkeypatch.setattr(layers, "_apply_gated_silu", torch_kernels.apply_gated_silu)
        capabilities = BackendCapabilities(
            "trees", model.config.vocab_size, model.config.max_position_embeddings
        )
        clone = copy_model_structure(model, dtype, DEVICE)
        if stacked:
            layers.stack_projections(clone)
        return GraphModel(clone, capabilities, recorder)

    return create_backend
