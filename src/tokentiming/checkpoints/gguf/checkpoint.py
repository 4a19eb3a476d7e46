"""A model in a GGUF file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tokentiming.checkpoints.families.spec_builder import build_spec
from tokentiming.checkpoints.gguf import config as gguf_config
from tokentiming.checkpoints.gguf import tokenizer as gguf_tokenizer
from tokentiming.checkpoints.gguf.architectures import ARCHITECTURES
from tokentiming.checkpoints.gguf.ollama_compatibility import translate_ollama_file
from tokentiming.checkpoints.gguf.reader import read_gguf
from tokentiming.checkpoints.spec import NotFusedError, Spec
from tokentiming.checkpoints.tensors import TensorFormat
from tokentiming.checkpoints.tokenizer import Tokenizer
from tokentiming.errors import InputError, summarize_error

_NON_GENERATIVE_TYPES = {
    "mmproj": "a projector for images or sound",
    "adapter": "an adapter",
    "imatrix": "an importance matrix",
}


class GgufCheckpoint:
    dtype: TensorFormat | None = None  # the format varies by tensor

    def __init__(self, name: str, path: Path) -> None:
        self.name, self.path, self.file = name, path, translate_ollama_file(read_gguf(path), path)
        metadata = self.file.metadata
        self.architecture = str(metadata.get("general.architecture", ""))
        file_type = "mmproj" if self.architecture == "clip" else str(metadata.get("general.type"))
        type_description, prefix = _NON_GENERATIVE_TYPES.get(file_type), f"{self.architecture}."
        has_pooling = str(metadata.get(prefix + "pooling_type", 0)) != "0"
        if has_pooling or metadata.get(prefix + "attention.causal") is False:
            type_description = "an embedding model"
        if type_description:
            raise InputError(
                f"{name!r} is {type_description}, and generates no text; choose a language model."
            )

    @property
    def runs_only_on_cpu(self) -> bool:
        architecture = ARCHITECTURES.get(self.architecture)
        return architecture is not None and not architecture.runs_in_torch

    def load_spec(self) -> Spec:
        if self.architecture not in ARCHITECTURES:
            raise NotFusedError(f"the architecture {self.architecture[:80]!r}")
        with self._translate_errors():
            config = gguf_config.build_model_config(self.file.metadata, self.architecture)
            return build_spec(
                config, self.file.tensors, ARCHITECTURES[self.architecture].tensor_names
            )

    def check_tokenizer(self) -> None:
        with self._translate_errors():
            gguf_tokenizer.check_tokenizer_supported(self.file.metadata, self.name)

    def load_tokenizer(self) -> Tokenizer:
        with self._translate_errors():
            return gguf_tokenizer.build_tokenizer(self.file.metadata, self.name)

    def load_generation_config(self) -> dict[str, Any]:
        with self._translate_errors():
            return gguf_config.build_generation_config(
                self.file.metadata, gguf_tokenizer.find_eos_token_ids(self.file.metadata)
            )

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Convert errors to `InputError`. A header can assign a value of any type to any key."""
        try:
            yield
        except InputError:
            raise
        except NotFusedError as reason:  # a fallback to transformers would ignore the feature
            raise InputError(
                f"{self.name!r} has {reason}, which is not supported; choose another file."
            ) from reason
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else summarize_error(error)
            raise InputError(f"{self.path} is damaged ({cause}); download it again.") from error
