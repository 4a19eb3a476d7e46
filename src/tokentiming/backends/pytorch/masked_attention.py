"""Masked attention for one sequence, implemented with torch operations."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend

from tokentiming.backends.pytorch.tree_attention import AttentionLayer

# cuDNN attention is excluded: it builds a plan for every new sequence length.
SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_MAX_SCORE_COUNT = 1 << 26  # float32 scores in memory at once; prefill rows run in blocks


def compute_masked_attention(
    layer: AttentionLayer, query: Tensor, cached_kv: Tensor, mask: Tensor
) -> Tensor:
    """`query` and the result are [row, head, dim]. `cached_kv` is [2, kv_head, slot, dim]."""
    grouped_query = torch.unflatten(query.transpose(0, 1), 0, (cached_kv.shape[1], -1))
    if layer.soft_cap is None and layer.sinks is None:
        keys, values = cached_kv[:, :, None].expand(-1, -1, grouped_query.shape[1], -1, -1)
        output = nn.functional.scaled_dot_product_attention(
            grouped_query, keys, values, mask, scale=layer.scale
        )
    else:
        block_row_count = max(_MAX_SCORE_COUNT // (query.shape[1] * cached_kv.shape[2]), 1)
        blocks = zip(
            torch.split(grouped_query, block_row_count, 2),
            torch.split(mask, block_row_count),
            strict=True,
        )
        output = torch.cat(
            [
                _compute_eager_attention(layer, query_block, cached_kv, mask_block)
                for query_block, mask_block in blocks
            ],
            2,
        )
    return output.flatten(0, 1).transpose(0, 1)


def _compute_eager_attention(
    layer: AttentionLayer, grouped_query: Tensor, cached_kv: Tensor, mask: Tensor
) -> Tensor:
    """Compute attention as two matmuls, with the soft cap and sinks that torch's SDPA lacks."""
    keys, values = cached_kv
    scores = _multiply_in_float32(grouped_query.flatten(1, 2), keys.mT).mul_(layer.scale)
    scores = scores.view(*grouped_query.shape[:3], -1)  # [kv_head, group, row, slot]
    if layer.soft_cap is not None:
        scores = torch.tanh(scores / layer.soft_cap) * layer.soft_cap
    scores.masked_fill_(~mask, -torch.inf)
    if layer.sinks is not None:
        sink_scores = layer.sinks.view(*scores.shape[:2], 1, 1).expand(*scores.shape[:3], 1)
        scores = torch.cat([scores, sink_scores.to(scores.dtype)], -1)
    weights = scores.softmax(-1)[..., : keys.shape[1]].to(values.dtype)
    return cast(Tensor, weights.flatten(1, 2) @ values).view(*grouped_query.shape[:3], -1)


def _multiply_in_float32(left: Tensor, right: Tensor) -> Tensor:
    """Batched matmul in float32. Some models' scores are in the hundreds, too coarse in 16 bits."""
    if left.is_cuda and _supports_float32_output(left.dtype, left.device):
        return torch.bmm(left, right, out_dtype=torch.float32)  # avoids a float32 key copy
    return torch.bmm(left.float(), right.float())


def _supports_float32_output(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether `device` supports a matmul with `dtype` inputs and a float32 output."""
    if dtype == torch.bfloat16:
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return dtype == torch.float16
