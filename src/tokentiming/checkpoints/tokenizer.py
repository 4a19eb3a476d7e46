"""A fast-loading tokenizer with the subset of transformers' interface that this package uses.

Importing transformers takes longer than the rest of startup. Every `tokenizer` parameter accepts
either this class or a transformers tokenizer.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import tokenizers

from tokentiming.checkpoints.templates import render_chat


@dataclass(eq=False)
class Tokenizer:
    backend_tokenizer: tokenizers.Tokenizer
    special_tokens_map: dict[str, Any]  # by role, such as "eos_token"
    chat_template: str | dict[str, str] | None = None
    response_template: dict[str, Any] | None = None
    # Prefix of every rendered chat, added if the template omits it.
    chat_prefix: str = ""
    chat_template_warning: str | None = None  # Logged if a target loads with this chat_template.

    @staticmethod
    def serialize_tokenizer(hf_tokenizer: Any) -> str:
        """Serialize a transformers tokenizer as two lines of JSON."""
        settings = [
            hf_tokenizer.special_tokens_map,
            hf_tokenizer.chat_template,
            getattr(hf_tokenizer, "response_template", None),
        ]
        return f"{json.dumps(settings)}\n{hf_tokenizer.backend_tokenizer.to_str()}"

    @classmethod
    def from_serialized(cls, text: str) -> "Tokenizer":
        settings, _, definition = text.partition("\n")
        backend = tokenizers.Tokenizer.from_str(definition)
        backend.no_truncation()
        backend.no_padding()
        return cls(backend, *json.loads(settings))

    @property
    def eos_token_id(self) -> int | None:
        return self._get_special_token_id("eos_token")

    @property
    def unk_token_id(self) -> int | None:
        return self._get_special_token_id("unk_token")

    def __call__(
        self, texts: list[str], add_special_tokens: bool = True, **_: Any
    ) -> dict[str, Any]:
        encodings = self.backend_tokenizer.encode_batch_fast(
            texts, add_special_tokens=add_special_tokens
        )
        return {"input_ids": [encoding.ids for encoding in encodings]}

    def encode(self, text: str, add_special_tokens: bool = True, **_: Any) -> list[int]:
        return list(self([text], add_special_tokens)["input_ids"][0])

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return str(self.backend_tokenizer.decode(list(ids), skip_special_tokens))

    def apply_chat_template(
        self,
        conversation: Sequence[Mapping[str, Any]],
        chat_template: str | None = None,
        *,
        tokenize: Literal[False],
        **variables: Any,
    ) -> str:
        """`chat_template` is template source, or the name of one of the model's templates."""
        model_templates = self.chat_template
        named_templates = (
            model_templates
            if isinstance(model_templates, dict)
            else {"default": model_templates or ""}
        )
        uses_tool_template = variables.get("tools") is not None and "tool_use" in named_templates
        template_or_name = chat_template or ("tool_use" if uses_tool_template else "default")
        if template_or_name == "default" and template_or_name not in named_templates:
            raise ValueError("the model has no default one, so give one with --chat-template")
        text = render_chat(
            named_templates.get(template_or_name, template_or_name),
            conversation,
            self.special_tokens_map | variables,
        )
        return self.chat_prefix + text.removeprefix(self.chat_prefix)

    def _get_special_token_id(self, role: str) -> int | None:
        name = self.special_tokens_map.get(role)
        return self.backend_tokenizer.token_to_id(name) if name else None
