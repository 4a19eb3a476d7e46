"""The target and draft models: their back ends, tokenizers and chat formats."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

from tokentiming.alignment.vocabulary import Vocabulary
from tokentiming.drafting.pair import Messages
from tokentiming.engine.chat_format import ChatFormat
from tokentiming.engine.prompts import render_plain_chat
from tokentiming.errors import InputError
from tokentiming.runtime.backend import Backend
from tokentiming.runtime.progress import show_compile_progress


@dataclass(frozen=True)
class Target:
    """The target model. It retains no transformers model, so packed weights are not duplicated."""

    backend: Backend
    tokenizer: Any
    vocabulary: Vocabulary
    generation_config: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def chat_format(self) -> ChatFormat:
        return ChatFormat(self.tokenizer, self.vocabulary)


class DraftModel:
    def __init__(
        self,
        tokenizer: Any,
        load_quantized: Callable[[], Backend],
        load_unquantized: Callable[[], Backend],
    ) -> None:
        """Both loaders are called lazily. `load_unquantized` retains a memory map of the file."""
        self.tokenizer, self.vocabulary = tokenizer, Vocabulary(tokenizer)
        self._chat_format = ChatFormat(self.tokenizer, self.vocabulary)
        self._load_quantized = cache(load_quantized)
        self._load_unquantized = cache(load_unquantized)

    @property
    def weight_bytes(self) -> int:
        """The weight size of the default, quantized back end."""
        return self._load_quantized().capabilities.weight_bytes

    def get_backend(self, int8: bool) -> Backend:
        if (backend := self._load_quantized()).capabilities.max_children == 0:
            raise InputError("This draft model cannot roll its cache back; choose another one.")
        if int8 or not backend.capabilities.is_quantized_at_load:
            return backend
        with show_compile_progress():
            return self._load_unquantized()

    def encode_chat(self, messages: Messages, template_kwargs: Mapping[str, Any]) -> list[int]:
        draft_kwargs = {
            key: value for key, value in template_kwargs.items() if key != "chat_template"
        }
        if self.tokenizer.chat_template:
            try:
                ids = self._chat_format.encode_chat(messages, draft_kwargs)
                # Retain a caller's system message: `sharing.py` relies on its bytes being present.
                return (
                    self._strip_default_system_message(ids)
                    if messages[0].get("role") == "user"
                    else ids
                )
            except InputError:
                pass  # the draft's template may reject a chat that the target's accepts
        return (
            self.vocabulary.start_ids
            + self.vocabulary.encode(render_plain_chat(messages).encode()).ids
        )

    def _strip_default_system_message(self, ids: list[int]) -> list[int]:
        """The template's default system message costs prefill time and improves no draft token."""
        length = len(self._default_system_ids)
        has_default_system = length and ids[:length] == self._default_system_ids
        return self.vocabulary.start_ids + ids[length:] if has_default_system else ids

    @cached_property
    def _default_system_ids(self) -> list[int]:
        ids = self._chat_format.encode_chat([{"role": "user", "content": "Hello"}], {})
        message_ends = self._chat_format.find_message_ends(ids)
        if len(message_ends) != 2:  # the system message and the user message
            return []
        system_end = message_ends[0]
        has_trailing_whitespace = self.vocabulary.get_token_bytes(ids[system_end]).isspace()
        return ids[: system_end + has_trailing_whitespace]
