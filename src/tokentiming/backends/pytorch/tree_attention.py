"""Delegates the attention in transformers' model code to a back end, which owns the cache."""

from dataclasses import dataclass
from typing import Any, Protocol, cast

from torch import Tensor
from transformers import AttentionInterface

from tokentiming.arrays import Array
from tokentiming.backends.pytorch.shapes import has_per_layer_config
from tokentiming.checkpoints.families.family import LINEAR

# Families whose logits are tested node by node. Others can pass a short probe and still be wrong:
# qwen2_moe, for example, encodes its sliding window in a mask that `_dispatch_attention` never
# receives.
FAMILIES = frozenset(
    {"llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "phi3", "olmo2"}
    | {"gemma2", "gemma3_text", "opt", "gpt2", "gpt_neox", "gpt_oss", "smollm3", "ministral"}
    | {"ministral3", "granite", "olmo3", "glm4", "gemma4_text", "gemma4_unified_text"}
    | {"granitemoehybrid"}
)


def supports_tree_attention(config: Any) -> bool:
    """False with recurrent layers. Per-layer configs are tested only for Gemma 4."""
    text_config = config.get_text_config(decoder=True)
    has_recurrent_layers = not {LINEAR, "mamba"}.isdisjoint(
        getattr(text_config, "layer_types", None) or ()
    )
    is_tested = text_config.model_type.startswith("gemma4") or not has_per_layer_config(config)
    return text_config.model_type in FAMILIES and is_tested and not has_recurrent_layers


@dataclass(frozen=True)
class AttentionLayer:
    index: int
    scale: float
    window: int | None = None
    soft_cap: float | None = None  # Gemma 2's soft cap on scores
    sinks: Tensor | None = None  # gpt-oss's attention sink logit for each head


class Attention(Protocol):
    """The attention of one forward pass. Tensors are [row, head, dim], requests concatenated."""

    def compute_attention(
        self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        """Store the rows' keys and values, and attend to each row's ancestors and to itself."""


def _dispatch_attention(
    module: Any,
    query: Tensor,  # [1, head, row, dim]
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attention: Attention,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    layer = AttentionLayer(module.layer_idx, scaling, sliding_window, softcap, s_aux)
    row_major_qkv = (heads[0].transpose(0, 1) for heads in (query, key, value))
    return attention.compute_attention(layer, *row_major_qkv)[None], None


AttentionInterface.register("tokentiming", _dispatch_attention)


def install_tree_attention(model: Any) -> Any:
    model.config.get_text_config(decoder=True)._attn_implementation = "tokentiming"
    return model


def run_tree_forward(
    model: Any, tokens: Tensor, positions: Tensor, attention: Attention, output_rows: Array
) -> Tensor:
    """Return the logits of the rows in `output_rows`, or of all rows if it is 0."""
    output = model(
        input_ids=tokens[None],
        position_ids=positions[None],
        logits_to_keep=output_rows,
        use_cache=False,
        attention=attention,
    )
    return cast(Tensor, output.logits[0])
