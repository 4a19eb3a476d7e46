"""Verifies a back end's logits against the model's own forward pass before it is used."""

from typing import Any

import numpy as np
import torch

from tokentiming.arrays import Floats, to_host
from tokentiming.backends.pytorch.devices import get_input_device
from tokentiming.runtime.backend import Backend, SequenceInput


class Probe:
    """A short token sequence, and its reference logits from the model's own forward pass."""

    def __init__(self, model: Any, length: int) -> None:
        vocab_size = model.get_input_embeddings().num_embeddings
        # Arbitrary token ids, above the special and byte tokens that start many vocabularies.
        self._token_ids = [(260 + 37 * index) % vocab_size for index in range(length)]
        self._rejected_token = 300 % vocab_size
        with torch.inference_mode():
            inputs = torch.tensor([self._token_ids], device=get_input_device(model))
            self._expected_logits: Floats = (
                model(inputs, use_cache=False).logits[0].float().cpu().numpy()
            )
        self.vocab_size: int = self._expected_logits.shape[1]

    def measure_error(self, backend: Backend) -> float:
        """Prefill with a wrong draft token, roll it back, continue, and return the logit error."""
        ids, half_length, cache = self._token_ids, len(self._token_ids) // 2, backend.create_cache()
        if backend.capabilities.max_children is None:
            tokens = [ids[0], self._rejected_token, *ids[1:-1]]
            sequence = SequenceInput(
                cache, tokens, [-1, 0, 0, *range(2, len(ids) - 1)], len(tokens)
            )
        else:
            rejected_tokens = [self._rejected_token] * 2 * backend.capabilities.max_children
            tokens = ids[:half_length] + rejected_tokens
            sequence = SequenceInput.from_chain(cache, tokens, len(tokens))
        # Skip the first token's row: it is an attention sink, where bfloat16 has a large error.
        logits_by_position = {1: backend.compute_logits([sequence])[0][tokens.index(ids[1])]}
        for end in (len(ids) - 1, len(ids)):
            cache.rollback_to_prefix(ids[:end], uncached_count=0)
            if uncached_tokens := ids[len(cache) : end]:
                continuation = SequenceInput.from_chain(cache, uncached_tokens, 1)
                logits_by_position[end - 1] = backend.compute_logits([continuation])[0][0]
        logits = np.stack([to_host(row) for row in logits_by_position.values()])
        return compute_relative_error(logits, self._expected_logits[list(logits_by_position)])


def compute_relative_error(logits: Floats, expected: Floats) -> float:
    """Return the maximum over rows of std(logits - expected) / std(expected)."""
    errors = (logits - expected).std(axis=1) / np.maximum(expected.std(axis=1), 1e-6)
    return float(np.nan_to_num(errors, nan=np.inf).max())


def get_logit_tolerance(*dtypes: torch.dtype) -> float:
    """Return a bound well above the rounding error of `dtypes`. A wrong model's error is near 1."""
    min_itemsize = min(dtype.itemsize for dtype in dtypes)
    backends: Any = torch.backends  # incomplete type annotations
    matmul_backends = backends.cuda.matmul, backends.mkldnn.matmul
    # tf32 and bf16 matmuls have at most 16-bit precision.
    if any(backend.fp32_precision in ("tf32", "bf16") for backend in matmul_backends):
        min_itemsize = min(min_itemsize, 2)
    return {1: 0.3, 2: 0.15}.get(min_itemsize, 1e-3)
