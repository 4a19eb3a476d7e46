"""Looks up a checkpoint's tensors by GGUF module name, for either file format."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, takewhile

import numpy as np

from tokentiming.arrays import Floats, Ints
from tokentiming.checkpoints.spec import ExpertLinears, Linear, NotFusedError
from tokentiming.checkpoints.tensors import BYTES, INT64, Tensor, TensorFormat, build_mxfp4_tensor

_MODEL_PREFIX = re.compile(r"^((model|transformer|language_model)\.)+")
# The text model's tensors in a multimodal checkpoint.
_TEXT_MODEL_TENSOR = re.compile(r"(^|\.)(language_model|lm_head|mtp)\.")
_MTP_PREFIX = re.compile(r"^mtp\.(layers\.0\.)?")
# Stored attention masks and RoPE frequencies, and GGUF's vision and audio tensors.
_UNUSED_TENSOR = re.compile(r"rotary_emb\.inv_freq$|\.attn\.(masked_)?bias$|^(v|a|mm)\.")


@dataclass(frozen=True)
class Weights:
    """Loading a tensor consumes it and validates its shape, since kernels do not check bounds."""

    # Key -> (full name, tensor), for the tensors not yet consumed.
    tensors: dict[str, tuple[str, Tensor | None]]
    names: Mapping[str, str]  # GGUF name -> the checkpoint's name, where they differ
    # The modules that have a bias; None to infer them from the tensors.
    biased_modules: Collection[str] | None
    prefix: str = ""  # key prefix of the selected layer

    @classmethod
    def from_tensors(
        cls,
        tensors: Mapping[str, Tensor | None],
        names: Mapping[str, str],
        biased_modules: Collection[str] | None,
    ) -> "Weights":
        """Normalize the tensor names. transformers' MTP head becomes the layer "mtp"."""
        is_multimodal = any("language_model." in name for name in tensors)
        tensors_by_key = {
            _MTP_PREFIX.sub("layers.mtp.", _MODEL_PREFIX.sub("", name)): (name, tensor)
            for name, tensor in tensors.items()
            if not is_multimodal or _TEXT_MODEL_TENSOR.search(name)
        }
        return cls(tensors_by_key, names, biased_modules)

    def select_layer(self, layer_id: int | str) -> "Weights":
        return replace(self, prefix=f"{self.names.get('blk', 'blk')}.{layer_id}.")

    def has_tensor(self, module_name: str, kind: str = "weight") -> bool:
        return self._get_key(module_name, kind) in self.tensors

    def get_rank(self, module_name: str) -> int | None:
        _, tensor = self.tensors.get(self._get_key(module_name, "weight"), ("", None))
        return len(tensor.shape) if tensor else None

    def load_integers(self, module_name: str, length: int) -> Ints:
        tensor = self._pop_tensor(self._get_key(module_name, "weight"), (length,), INT64)
        return tensor.data.view("<i8").copy()

    def load_shards(self, module_name: str) -> tuple[Tensor, ...]:
        """Load a matrix that is stored whole, or as numbered ranges of rows."""
        kinds = takewhile(
            partial(self.has_tensor, module_name), map("shard_{}.weight".format, count())
        )
        return tuple(
            self.load_tensor(module_name, None, None, kind=kind)
            for kind in list(kinds) or ["weight"]
        )

    def load_tensor(self, module_name: str, *shape: int | None, kind: str = "weight") -> Tensor:
        """None in `shape` matches any size."""
        return self._pop_tensor(self._get_key(module_name, kind), shape)

    def load_floats(self, module_name: str, *shape: int | None, kind: str = "weight") -> Floats:
        return self.load_tensor(module_name, *shape, kind=kind).to_float32()

    def load_linear(
        self, module_name: str, output_size: int, input_size: int, is_transposed: bool = False
    ) -> Linear:
        return Linear(
            self._load_matrix(module_name, (output_size, input_size), is_transposed),
            self._load_bias(module_name, output_size),
        )

    def has_expert_linears(self, module_name: str) -> bool:
        return self.has_tensor(module_name) or self.has_tensor(module_name, "blocks")

    def load_expert_linears(
        self,
        module_name: str,
        expert_count: int,
        output_size: int,
        input_size: int,
        is_transposed: bool = False,
    ) -> ExpertLinears:
        """Return one `Linear` per expert, from any of the storage layouts."""
        if self.has_tensor(module_name, "blocks"):
            shape = expert_count, output_size, 0 if input_size % 32 else input_size // 32
            blocks = self._pop_tensor(self._get_key(module_name, "blocks"), (*shape, 16), BYTES)
            scales = self._pop_tensor(self._get_key(module_name, "scales"), shape, BYTES)
            weight = build_mxfp4_tensor(blocks, scales)
        elif self.has_tensor(module_name) or f"{module_name}.each" not in self.names:
            weight = self._load_matrix(
                module_name, (expert_count, output_size, input_size), is_transposed
            )
        else:
            keys = map(self._get_key(module_name, "each").format, range(expert_count))
            return tuple(Linear(self._pop_tensor(key, (output_size, input_size))) for key in keys)
        bias = self._load_bias(module_name, expert_count, output_size)
        return tuple(
            Linear(weight[expert], bias and bias[expert]) for expert in range(expert_count)
        )

    def load_lm_head(self, embedding: Tensor, is_tied: bool) -> Tensor:
        """Return `embedding` for a tied head, even if the file stores a duplicate of it."""
        if is_tied and not self.has_tensor("output"):
            return embedding
        head = self.load_tensor("output", *embedding.shape)
        is_copy = (
            is_tied
            and head.format == embedding.format
            and all(
                np.array_equal(
                    head.data[start_row : start_row + 4096],
                    embedding.data[start_row : start_row + 4096],
                )
                for start_row in range(0, len(head.data), 4096)
            )
        )
        return embedding if is_copy else head

    def ignore_modules(self, *module_names: str) -> None:
        """Discard the tensors of `module_names`, if present."""
        self.discard_tensors(*(self._get_key(module_name, "") for module_name in module_names))

    def discard_tensors(self, *key_prefixes: str) -> None:
        for key in [key for key in self.tensors if key.startswith(key_prefixes)]:
            del self.tensors[key]

    def check_all_consumed(self) -> None:
        for key, (name, _) in self.tensors.items():
            if not _UNUSED_TENSOR.search(key):
                raise NotFusedError(f"the tensor {name[:80]!r}")

    def _pop_tensor(
        self, key: str, shape: tuple[int | None, ...], integer_format: TensorFormat | None = None
    ) -> Tensor:
        if key not in self.tensors:
            raise ValueError(f"it lacks weights such as {key}")
        name, tensor = self.tensors.pop(key)
        if tensor is None or integer_format != (
            tensor.format if tensor.format in (BYTES, INT64) else None
        ):
            raise NotFusedError(f"{name} in an unexpected type")
        if shape[0] == 1 and tensor.shape == shape[1:]:  # llama-quantize drops a leading 1
            tensor = replace(tensor, data=tensor.data[None])
        size_pairs = zip(shape, tensor.shape, strict=False)
        if len(shape) != len(tensor.shape) or not all(
            size and expected_size in (size, None) for expected_size, size in size_pairs
        ):
            raise ValueError(
                f"{name} has the shape {tensor.shape}, and its settings call for {shape}"
            )
        return tensor

    def _load_matrix(self, module_name: str, shape: tuple[int, ...], is_transposed: bool) -> Tensor:
        if is_transposed:
            return self.load_tensor(module_name, *shape[:-2], shape[-1], shape[-2]).to_transposed()
        return self.load_tensor(module_name, *shape)

    def _load_bias(self, module_name: str, *shape: int) -> Tensor | None:
        has_bias = (
            self.has_tensor(module_name, "bias")
            if self.biased_modules is None
            else module_name in self.biased_modules
        )
        return self.load_tensor(module_name, *shape, kind="bias") if has_bias else None

    def _get_key(self, module_name: str, kind: str) -> str:
        return self.prefix + get_stored_tensor_name(self.names, module_name, kind)


def get_stored_tensor_name(names: Mapping[str, str], module_name: str, kind: str) -> str:
    return names.get(f"{module_name}.{kind}", f"{names.get(module_name, module_name)}.{kind}")
