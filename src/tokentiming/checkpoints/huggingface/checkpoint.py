"""A checkpoint in transformers' format: a local directory, or a snapshot of a hub repository."""

import json
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from tokentiming.checkpoints.families.spec_builder import build_spec
from tokentiming.checkpoints.huggingface import hub, saved_tokenizer
from tokentiming.checkpoints.huggingface.safetensors_file import read_safetensors
from tokentiming.checkpoints.huggingface.text_config import extract_text_config
from tokentiming.checkpoints.spec import NotFusedError, Spec
from tokentiming.checkpoints.tensors import TensorFormat, parse_dtype
from tokentiming.checkpoints.tokenizer import Tokenizer
from tokentiming.errors import InputError, summarize_error

_WEIGHTS_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_GENERATION_CONFIG_FILE = "generation_config.json"
# Qwen4's repositories have their tokenizer.json only here.
_TOKENIZER_SUBDIRECTORY = "tokenizer-compat"
_VOCABULARY_FILES = ("*tokenizer.json", *saved_tokenizer.LEGACY_TOKENIZER_FILES)


def is_snapshot_complete(repository: hub.Repository) -> bool:
    """Whether a snapshot without a cached listing has its weights, tokenizer and settings."""
    if not (snapshot := repository.snapshot):
        return False
    files, unresolved_files = set(repository.list_cached_files()), set(snapshot.unresolved_files)
    if HfCheckpoint(repository.name, snapshot.path).has_inline_chat_template:
        unresolved_files.discard("chat_template.jinja")
    return (
        not unresolved_files
        and "config.json" in files
        and any(fnmatch(file, pattern) for file in files for pattern in _VOCABULARY_FILES)
        and not files.isdisjoint((_WEIGHTS_FILE, _INDEX_FILE, "pytorch_model.bin"))
    )


class HfCheckpoint:
    def __init__(
        self,
        name: str,
        path: Path,
        repository: hub.Repository | None = None,
        files: Sequence[str] = (),
    ) -> None:
        self.name, self.path, self._repository = name, path, repository
        self._files = files if repository else hub.list_files(path, "*")

    @classmethod
    def from_hub(
        cls, repository: hub.Repository, files: Sequence[str], use_latest: bool
    ) -> "HfCheckpoint":
        """Download the config and tokenizer files. The weights are downloaded on first use."""
        patterns = [*saved_tokenizer.TOKENIZER_FILES, _GENERATION_CONFIG_FILE, _INDEX_FILE]
        if "tokenizer.json" not in files:
            patterns += (*saved_tokenizer.LEGACY_TOKENIZER_FILES, f"{_TOKENIZER_SUBDIRECTORY}/*")
        metadata_files = [
            file
            for file in files
            for pattern in patterns
            if fnmatch(file, pattern) and file.count("/") == pattern.count("/")
        ]
        return cls(
            repository.name,
            repository.download_files(metadata_files, use_latest),
            repository,
            files,
        )

    @property
    def dtype(self) -> TensorFormat | None:
        """The dtype in config.json, or None if it is missing or unsupported."""
        config = self._read_json("config.json")
        dtype_name = config.get("dtype") or config.get("torch_dtype")
        return parse_dtype(dtype_name) if dtype_name in ("float32", "bfloat16", "float16") else None

    @property
    def adapter_base(self) -> str | None:
        """The base model's name if this directory contains a LoRA adapter, otherwise None."""
        if (
            "config.json" in self._files
            or "adapter_config.json" not in self._files
            or self._repository
        ):
            return None
        return str(self._read_json("adapter_config.json").get("base_model_name_or_path"))

    @property
    def has_tokenizer(self) -> bool:
        return "tokenizer_config.json" in self._files

    @property
    def has_inline_chat_template(self) -> bool:
        return bool(self._read_json("tokenizer_config.json").get("chat_template"))

    @property
    def has_remote_code(self) -> bool:
        return any(
            "auto_map" in self._read_json(file) for file in ("config.json", "tokenizer_config.json")
        )

    def load_spec(self) -> Spec:
        if self.adapter_base:
            raise NotFusedError("an adapter")
        if "config.json" not in self._files:
            raise InputError(
                f"Cannot load {self.name!r} (it has no config.json); give a model's directory."
            )
        try:
            config = extract_text_config(self._read_json("config.json"))
            files = self.fetch_weight_files()
            if not files:
                raise NotFusedError("no weights in safetensors")
            tensors = {
                name: tensor for file in files for name, tensor in read_safetensors(file).items()
            }
            return build_spec(config, tensors)
        except InputError:
            raise
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            # transformers supports more tensor naming schemes, so fall back to it.
            cause = f"damaged files or unusual names for its weights ({summarize_error(error)})"
            raise NotFusedError(cause) from error

    def fetch_weight_files(self) -> list[Path]:
        """Return the paths of the safetensors files, downloading any that are missing."""
        names = (
            [_WEIGHTS_FILE]
            if _WEIGHTS_FILE in self._files
            else sorted({*self._read_json(_INDEX_FILE).get("weight_map", {}).values()})
        )
        directory = (
            self._repository.download_files(names) if self._repository and names else self.path
        )
        return [directory / name for name in names]

    def load_tokenizer(self) -> Tokenizer:
        directories = self.path, self.path / _TOKENIZER_SUBDIRECTORY
        directory = next((d for d in directories if (d / "tokenizer.json").exists()), self.path)
        return saved_tokenizer.load_cached_tokenizer(self.name, directory)

    def load_generation_config(self) -> dict[str, Any]:
        """Read generation_config.json, or config.json if that file is absent."""
        file = _GENERATION_CONFIG_FILE if _GENERATION_CONFIG_FILE in self._files else "config.json"
        settings = self._read_json(file)
        settings = {
            **(settings.get("text_config") or {}),
            **{k: v for k, v in settings.items() if v is not None},
        }
        eos_token_ids = settings.get("eos_token_id", [])
        eos_id_list = eos_token_ids if isinstance(eos_token_ids, list) else [eos_token_ids or 0]
        if not all(isinstance(token, int) for token in eos_id_list):
            raise InputError(
                f"Cannot use {self.path / file} (eos_token_id is {eos_token_ids!r}); correct it."
            )
        return settings

    def _read_json(self, file: str) -> dict[str, Any]:
        if file not in self._files:
            return {}
        try:
            return {**json.loads((self.path / file).read_bytes())}
        except (OSError, TypeError, ValueError) as error:
            raise InputError(
                f"Cannot use {self.path / file} ({summarize_error(error)}); correct or delete it."
            ) from error
