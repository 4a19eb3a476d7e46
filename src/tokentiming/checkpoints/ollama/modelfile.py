"""Applies an Ollama model's Modelfile: its template, system prompt, messages and parameters."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from tokentiming.checkpoints.gguf.checkpoint import GgufCheckpoint
from tokentiming.checkpoints.ollama.go_template import (
    GoTemplateError,
    build_failing_expression,
    translate_go_template,
)
from tokentiming.checkpoints.tokenizer import Tokenizer
from tokentiming.errors import InputError

# Generation config keys by parameter name.
_SETTINGS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    # The engine rejects typical_p when sampling.
    "typical_p": "typical_p",
    "seed": "default_seed",
    "num_predict": "max_new_tokens",
    "stop": "stop_strings",
}
# `WindowPenalties` fields by parameter name.
_PENALTIES = {
    "repeat_last_n": "window_size",
    "repeat_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
}
_DEFAULT_REPEAT_LAST_N = 64
_INTEGER_PARAMETERS = {"top_k", "seed", "num_predict", "repeat_last_n"}
_IGNORED_PARAMETERS = {
    # Resource settings. No prompt is truncated here, so num_ctx and num_keep have no effect.
    *("num_ctx", "num_keep", "num_batch", "num_gpu", "main_gpu", "num_thread", "use_mmap"),
    "draft_num_predict",
    # Parameters of earlier Ollama versions, which Ollama ignores too.
    *("mirostat", "mirostat_tau", "mirostat_eta", "tfs_z", "penalize_newline", "num_gqa", "numa"),
    *("low_vram", "f16_kv", "logits_all", "vocab_only", "use_mlock", "embedding_only"),
    *("rope_frequency_base", "rope_frequency_scale"),
}

# Whether a template handles tools or thinking.
_JINJA_CAPABILITIES = re.compile(r"tools|tool_call|</think>")
_GO_CAPABILITIES = re.compile(r"\.(Tools|Thinking)\b")


@dataclass(frozen=True)
class Modelfile:
    template: str | None  # In Go's template language.
    renderer: str | None  # The name of a chat format in Ollama's code, which replaces `template`.
    system_prompt: str | None
    messages: list[dict[str, str]]
    parameters: dict[str, Any]

    @classmethod
    def from_layers(cls, texts: Mapping[str, str]) -> Self:
        """Parse the layers' contents, keyed by the last part of their media type."""
        messages = json.loads(texts.get("messages", "null")) or ()
        parameters = json.loads(texts.get("params", "null")) or {}
        return cls(
            template=texts.get("template", texts.get("prompt")),
            renderer=json.loads(texts.get("config", "{}")).get("renderer"),
            system_prompt=texts.get("system"),
            messages=[{key: str(item[key]) for key in ("role", "content")} for item in messages],
            parameters={name: value for name, value in parameters.items() if value is not None},
        )


class OllamaCheckpoint(GgufCheckpoint):
    def __init__(self, name: str, path: Path, modelfile: Modelfile) -> None:
        super().__init__(name, path)
        self.modelfile = modelfile

    def load_tokenizer(self) -> Tokenizer:
        """Return the file's tokenizer, with the Modelfile's template where that applies."""
        tokenizer, modelfile = super().load_tokenizer(), self.modelfile
        if modelfile.renderer:
            if tokenizer.chat_template:
                return tokenizer
            return self._disable_chat_template(tokenizer, f"RENDERER {modelfile.renderer!s:.80}")
        if not modelfile.template:
            return tokenizer
        if _JINJA_CAPABILITIES.search(str(tokenizer.chat_template)):
            if not _GO_CAPABILITIES.search(modelfile.template):
                return tokenizer  # Ollama also prefers the template with more capabilities.
            warning = (
                f"{self.name} runs with its GGUF file's chat template instead of its Ollama "
                "TEMPLATE, so prompts may differ from Ollama's."
            )
            return replace(tokenizer, chat_template_warning=warning)
        try:
            return replace(tokenizer, chat_template=translate_go_template(modelfile.template))
        except GoTemplateError as error:
            return self._disable_chat_template(tokenizer, f"a TEMPLATE with {error}")

    def load_generation_config(self) -> dict[str, Any]:
        """Return the file's generation config, overridden by the Modelfile."""
        config, modelfile = super().load_generation_config(), self.modelfile
        parameters = {
            name: self._parse_parameter(name, value)
            for name, value in modelfile.parameters.items()
            if name not in _IGNORED_PARAMETERS
        }
        config |= {_SETTINGS[name]: parameters[name] for name in parameters.keys() & _SETTINGS}
        config["do_sample"] = bool(config.get("temperature"))
        if names := parameters.keys() & _PENALTIES:
            config["window_penalties"] = {
                "window_size": _DEFAULT_REPEAT_LAST_N,
                "repetition_penalty": config.pop("repetition_penalty", 1.0),
            } | {_PENALTIES[name]: parameters[name] for name in names}
        return config | {
            "default_system_prompt": modelfile.system_prompt or None,
            "default_messages": modelfile.messages or None,
        }

    def _parse_parameter(self, name: str, value: Any) -> Any:
        """Validate `value`, and convert Ollama's values for "disabled" to ours."""
        if name == "stop":
            if isinstance(value, list) and all(isinstance(stop, str) for stop in value):
                return list(filter(None, value))
        elif name in _SETTINGS | _PENALTIES and type(value) in (int, float) and abs(value) < 1e38:
            number = int(value) if name in _INTEGER_PARAMETERS else value
            if name in ("temperature", "top_k"):
                return max(number, 0)
            if name == "top_p":
                return max(number, math.ulp(0))
            if name == "num_predict":
                return number if number > 0 else None
            if name != "repeat_penalty" or number > 0:
                return number
        raise InputError(
            f"{self.name!r} has PARAMETER {name[:80]} {value!r:.60}, which is not supported; "
            "remove it from the Modelfile."
        )

    def _disable_chat_template(self, tokenizer: Tokenizer, cause: str) -> Tokenizer:
        """Return a tokenizer whose template fails for every chat. Raw prompts still work."""
        failure = build_failing_expression(f"{self.name!r} has {cause}, which is not supported")
        return replace(tokenizer, chat_template=f"{{{{ {failure} }}}}")
