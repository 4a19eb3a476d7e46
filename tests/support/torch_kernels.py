"""Torch replacements for the Triton kernels, for tests of whole models.

Triton's interpreter takes minutes on those. These read the same tables as the kernels, using
operations that `Tape` can record.
"""

import torch

_MAX_KEYS = 2048


def compute_attention(self, layer, query, key, value, rotation=None):
    if rotation:
        query = _apply_rope(query, rotation.query_norm, rotation)
        key = _apply_rope(key, rotation.key_norm, rotation)
    stored = self._kv_pool.get_layer_kv(layer.index, key)
    _, position, pool_index, first_key, row_key = self._row_table.long().T[:, :, None]
    pool_indices, positions, ends = self._kv_pool.key_table[:_MAX_KEYS].long().T
    new_entries = [key.where(value.isfinite(), torch.nan), value.nan_to_num(0, 0, 0)]
    stored[:, :, pool_index[:, 0]] = torch.stack(new_entries).transpose(1, 2)
    key_index = torch.arange(len(pool_indices))
    visible = (first_key <= key_index) & (key_index <= row_key) & (row_key < ends)
    if layer.window:
        visible &= positions > position - layer.window
    keys, values = stored[:, :, pool_indices].repeat_interleave(query.shape[1] // key.shape[1], 1)
    scores = query.transpose(0, 1) @ keys.mT * layer.scale
    scores = torch.tanh(scores / layer.soft_cap) * layer.soft_cap if layer.soft_cap else scores
    sinks = torch.full((len(keys),), -1e30) if layer.sinks is None else layer.sinks
    scores = [
        scores.masked_fill(~visible, -torch.inf),
        sinks[:, None, None].expand(-1, len(key), 1),
    ]
    return (torch.cat(scores, 2).softmax(2)[:, :, :-1] @ values).transpose(0, 1).contiguous()


def apply_gated_silu(gate, up):
    return torch.nn.functional.silu(gate) * up


def _apply_rope(heads, norm, rotation):
    if norm is not None:
        heads = torch.nn.functional.rms_norm(heads, norm.shape, norm, rotation.epsilon)
    first, second = heads.chunk(2, 2)
    return heads * rotation.cos[:, None] + torch.cat([-second, first], 2) * rotation.sin[:, None]
