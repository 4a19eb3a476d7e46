"""Builds a `Spec` from the config and tensors of a safetensors or GGUF checkpoint.

Anything in a checkpoint that is neither used nor known to be ignorable raises `NotFusedError`.
"""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tokentiming.checkpoints.families import mixers, rope
from tokentiming.checkpoints.families.family import Config
from tokentiming.checkpoints.families.feed_forwards import (
    LayerInputBuilder,
    build_feed_forward_block,
)
from tokentiming.checkpoints.families.layer_reader import LayerReader
from tokentiming.checkpoints.families.layer_rules import get_layer_overrides
from tokentiming.checkpoints.families.ngrams import build_ngram_embedding
from tokentiming.checkpoints.families.registry import FAMILIES
from tokentiming.checkpoints.families.weights import Weights
from tokentiming.checkpoints.spec import (
    Attention,
    Block,
    DeltaNet,
    Linear,
    MtpInput,
    Norm,
    NotFusedError,
    Spec,
)
from tokentiming.checkpoints.tensors import Tensor

logger = logging.getLogger(__name__)


def build_spec(
    model_config: Config,
    tensors: Mapping[str, Tensor | None],
    gguf_names: Mapping[str, str] | None = None,
) -> Spec:
    """Raise ValueError or another built-in error if `model_config` and `tensors` disagree.

    For a GGUF file, `gguf_names` holds the architecture's overrides of the standard tensor names.
    """
    family = FAMILIES[model_config["model_type"]]
    config = family.apply_defaults(model_config)
    if gguf_names is None:
        biased_modules = [
            module_name
            for setting, module_names in family.biases.items()
            if setting is None or config.get(setting)
            for module_name in module_names
        ]
        weights = Weights.from_tensors(tensors, family.names, biased_modules)
    else:
        weights = Weights.from_tensors(tensors, gguf_names, None)
    spec = _SpecBuilder(LayerReader(family, config, weights, gguf_names is not None)).build_spec()
    weights.check_all_consumed()
    return spec


class _SpecBuilder:
    def __init__(self, model: LayerReader) -> None:
        self._model, self._layer_count = model, model.get_positive_int("num_hidden_layers")
        self._max_positions = model.get_positive_int("max_position_embeddings")
        self._rotary_builder = rope.RotaryBuilder(
            model.weights, "partial_rotary_factor" in model.family.defaults
        )
        # The last attention that has its own keys and values, keyed by is_sliding.
        self._kv_sources: dict[bool, Attention] = {}

    def build_spec(self) -> Spec:
        model, config, position_embedding = self._model, self._model.config, None
        embedding = model.weights.load_tensor("token_embd", None, model.hidden_size)
        blocks = self._build_all_blocks(len(embedding.data))
        norm = model.load_input_norm("output_norm", "output_hc", is_final=True)
        if isinstance(norm, Norm):
            norm = replace(norm, weight=norm.weight * (1 / float(config["logits_scaling"])))
        if (position_offset := model.family.position_offset) is not None:
            position_embedding = model.weights.load_tensor(
                "position_embd", position_offset + self._max_positions, model.hidden_size
            )
        scale = math.sqrt(model.hidden_size) if model.family.scales_embedding else 1
        spec = Spec(
            embedding,
            blocks,
            norm,
            lm_head=model.weights.load_lm_head(embedding, config["tie_word_embeddings"]),
            max_context_length=max(self._max_positions, self._rotary_builder.context_limit),
            position_embedding=position_embedding and position_embedding[position_offset:],
            embedding_scale=scale * float(config["embedding_multiplier"]),
            logit_softcap=float(config["final_logit_softcapping"] or 0) or None,
            long_rope_threshold=self._rotary_builder.long_rope_threshold,
        )
        return replace(spec, mtp=self._build_mtp_spec(spec)) if model.family.has_mtp else spec

    def _build_all_blocks(self, vocab_size: int) -> tuple[Block, ...]:
        model, blocks = self._model, list[Block]()
        layer_input_builder = model.config["hidden_size_per_layer_input"] and LayerInputBuilder(
            model, vocab_size
        )
        for layer in map(self._create_layer_reader, range(self._layer_count)):
            if layer.index + 1 in (model.config["ple_layer_ids"] or ()):
                blocks.append(Block(build_ngram_embedding(layer, model.weights)))
            blocks += self._build_layer_blocks(layer, self._build_mixer(layer))
            if layer_input_builder:
                blocks.append(layer_input_builder.build_block(layer))
            if model.family.has_layer_scales and layer.weights.has_tensor("layer_output_scale"):
                output_scale = float(layer.weights.load_floats("layer_output_scale", 1)[0])
                blocks[-1] = replace(blocks[-1], output_scale=output_scale)
        return tuple(blocks)

    def _create_layer_reader(self, index: int) -> LayerReader:
        model, config = self._model, self._model.config
        settings = {
            **config,
            **model.family.derive_layer_config(config, index),
            **get_layer_overrides(config, index),
        }
        return replace(
            model, config=settings, weights=model.weights.select_layer(index), index=index
        )

    def _build_mixer(self, layer: LayerReader) -> Attention | DeltaNet:
        family, config = layer.family, layer.config
        if family.is_recurrent_layer(config, layer.index):
            return mixers.build_delta_net(layer)
        is_sliding = family.is_sliding_layer(config, layer.index)
        if layer.index < self._layer_count - config["num_kv_shared_layers"]:
            self._kv_sources[is_sliding] = mixers.build_attention(layer, self._rotary_builder, None)
            return self._kv_sources[is_sliding]
        if is_sliding not in self._kv_sources:
            raise ValueError(f"no earlier layer has keys for layer {layer.index} to share")
        return mixers.build_attention(layer, self._rotary_builder, self._kv_sources[is_sliding])

    @staticmethod
    def _build_layer_blocks(layer: LayerReader, mixer: Attention | DeltaNet) -> tuple[Block, ...]:
        blocks = {
            "post_attention_norm": Block(mixer, layer.load_input_norm("attn_norm", "hc_attn")),
            "post_ffw_norm": build_feed_forward_block(layer),
        }
        return tuple(
            replace(
                block,
                post_norm=layer.load_norm(norm_name) if layer.family.has_post_norms else None,
                residual_scale=float(layer.config["residual_multiplier"]),
            )
            for norm_name, block in blocks.items()
        )

    def _build_mtp_spec(self, spec: Spec) -> Spec | None:
        """Build the MTP head's first layer. The head only drafts, so an invalid one is skipped."""
        model, layer_id = self._model, self._layer_count if self._model.is_gguf else "mtp"
        layer = replace(
            self._create_layer_reader(self._layer_count),
            weights=model.weights.select_layer(layer_id),
        )
        if not layer.weights.has_tensor("nextn.enorm"):
            return None
        try:
            mtp_input = MtpInput(
                layer.load_norm("nextn.enorm"),
                layer.load_norm("nextn.hnorm", layer.residual_size),
                _load_mtp_projection(layer),
            )
            blocks = self._build_layer_blocks(
                layer, mixers.build_attention(layer, self._rotary_builder, None)
            )
            norm = layer.load_input_norm("nextn.shared_head_norm", "nextn.hc_head", is_final=True)
            return replace(spec, mtp_input=mtp_input, blocks=blocks, final_norm=norm)
        except (NotFusedError, ValueError) as reason:
            logger.warning("The model's MTP head is not used: %s.", reason)
            return None
        finally:
            layer.weights.discard_tensors(layer.weights.prefix)


def _load_mtp_projection(layer: LayerReader) -> Linear:
    """Some checkpoints store the columns for the embedding and for the hidden state apart."""
    size = layer.hidden_size
    if not layer.weights.has_tensor("nextn.e_proj"):
        return layer.load_linear("nextn.eh_proj", size, 2 * size)
    first, second = (layer.weights.load_tensor(f"nextn.{part}_proj", size, size) for part in "eh")
    if first.format != second.format:
        raise NotFusedError("input projections of two types")
    return Linear(Tensor(first.format, np.hstack([first.data, second.data])))
