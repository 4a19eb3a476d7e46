"""Gives the sublayer builders access to one layer's settings and tensors."""

from dataclasses import dataclass

import numpy as np

from tokentiming.arrays import Floats
from tokentiming.checkpoints.families.family import Config, Family
from tokentiming.checkpoints.families.weights import Weights
from tokentiming.checkpoints.spec import (
    Activation,
    HyperConnection,
    Linear,
    Norm,
    NotFusedError,
    StreamNorms,
)

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "relu": "relu",
    "gelu_new": "tanh_gelu",
    "gelu_pytorch_tanh": "tanh_gelu",
    "clamped_swiglu": "clamped_swiglu",
}


@dataclass(frozen=True)
class LayerReader:
    """With the model-level config and weights, it also reads the modules outside the layers."""

    family: Family
    config: Config
    weights: Weights
    is_gguf: bool
    index: int = 0

    @property
    def hidden_size(self) -> int:
        return self.get_positive_int("hidden_size")

    @property
    def residual_size(self) -> int:
        return self.hidden_size * (
            self.get_positive_int("hc_count") if self.config["hc_count"] else 1
        )

    @property
    def is_gpt2_like(self) -> bool:
        return self.family.position_offset is not None

    @property
    def activation(self) -> Activation:
        if self.config["hidden_act"] not in _ACTIVATIONS:
            raise NotFusedError(f"the activation {self.config['hidden_act']!r}")
        return _ACTIVATIONS[self.config["hidden_act"]]

    @property
    def eps(self) -> float:
        return float(self.config["layer_norm_epsilon" if self.is_gpt2_like else "rms_norm_eps"])

    def get_positive_int(self, key: str, default: int | None = None) -> int:
        """Return `config[key]`, or `default` if it is unset. It must be an integer >= 1."""
        if key not in self.config and default is None:
            raise NotFusedError(f"no setting {key}")
        value = default if self.config.get(key) is None else self.config[key]
        if type(value) is not int or value < 1:
            raise ValueError(f"{key} is {str(value)[:80]}")
        return value

    def load_linear(
        self, module_name: str, output_size: int, input_size: int | None = None
    ) -> Linear:
        is_transposed = self.family.has_conv1d_weights and not self.is_gguf
        return self.weights.load_linear(
            module_name, output_size, input_size or self.hidden_size, is_transposed
        )

    def load_linears(
        self, output_sizes: dict[str, int], fused_name: str, input_size: int | None = None
    ) -> list[Linear]:
        """Load projections of the same input, stored separately or fused as `fused_name`."""
        if self.weights.has_tensor(next(iter(output_sizes))) or not self.weights.has_tensor(
            fused_name
        ):
            return [
                self.load_linear(module_name, size, input_size)
                for module_name, size in output_sizes.items()
            ]
        fused_linear = self.load_linear(fused_name, sum(output_sizes.values()), input_size)
        end_rows = np.cumsum(list(output_sizes.values()))
        return [
            fused_linear[end - size : end]
            for size, end in zip(output_sizes.values(), end_rows, strict=True)
        ]

    def load_norm(self, module_name: str, size: int | None = None) -> Norm:
        weight = self.weights.load_floats(module_name, size or self.hidden_size)
        if self.is_gpt2_like:
            return Norm(
                weight, self.eps, self.weights.load_floats(module_name, len(weight), kind="bias")
            )
        is_zero_centered = self.family.has_zero_centered_norms and not self.is_gguf
        return Norm(weight + 1 if is_zero_centered else weight, self.eps)

    def load_stream_norms(self, module_name: str, scale: float = 1.0) -> StreamNorms:
        weights = self.load_norm(module_name, self.residual_size).weight * scale
        return tuple(Norm(weight, self.eps) for weight in weights.reshape(-1, self.hidden_size))

    def load_input_norm(
        self, norm_name: str, connection_name: str, is_final: bool = False
    ) -> Norm | HyperConnection:
        """Load the norm before a sublayer or the head, or the hyper-connection that replaces it."""
        if not self.config["hc_count"]:
            return self.load_norm(norm_name)
        stream_count, rank = self.get_positive_int("hc_count"), self.get_positive_int("hc_lowrank")
        sizes = {f"{connection_name}_down": rank}
        sizes |= {} if is_final else {f"{connection_name}_inject": stream_count}
        down, *rest = self.load_linears(sizes, f"{connection_name}_down_inject", self.residual_size)
        return HyperConnection(
            # All three uses of the normalized streams divide by `stream_count`.
            self.load_stream_norms(f"{connection_name}_norm", 1 / stream_count),
            down,
            self.load_linear(f"{connection_name}_up", self.residual_size, rank),
            None if is_final else rest[0],
        )

    def load_convolution(self, module_name: str, channel_count: int, kernel_size: int) -> Floats:
        """Return [kernel_size, channel_count]."""
        shape = (channel_count, *(1,) * (self.weights.get_rank(module_name) == 3), kernel_size)
        return self.weights.load_floats(module_name, *shape).reshape(-1, kernel_size).T.copy()
