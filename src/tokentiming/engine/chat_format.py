"""Encodes a chat. Only the template can emit control tokens; message content stays plain text."""

import re
import secrets
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import Any

from tokentiming.alignment.vocabulary import Vocabulary
from tokentiming.checkpoints.templates import to_json_types
from tokentiming.drafting.pair import Messages
from tokentiming.engine.template_check import check_chat_template
from tokentiming.engine.tokenizing import check_prompt_text, tokenize_texts
from tokentiming.errors import InputError

_PROBE_CONTENT = "Zq7"  # the content of a probing message
_PROBE_ROLES = (("user", "assistant", "user"), ("system", "user"), ("user", "assistant", "tool"))


class ChatFormat:
    def __init__(self, tokenizer: Any, vocabulary: Vocabulary) -> None:
        self.tokenizer, self._vocabulary = tokenizer, vocabulary
        self._check_template = lru_cache(8)(partial(check_chat_template, tokenizer))
        # The first call resets the tokenizer's padding, which is not thread-safe.
        tokenize_texts(tokenizer, [""])

    @cached_property
    def end_ids(self) -> list[int]:
        """The tokenizer's end token, and the template's terminator of an assistant message."""
        terminators = self._find_terminators(("user", "assistant"), add_generation_prompt=False)
        terminator = terminators[-1] if terminators else None
        end_ids = self._vocabulary.end_id, self._vocabulary.added_ids.get(terminator or "")
        return [token for token in end_ids if token is not None]

    @cached_property
    def control_tokens(self) -> dict[str, int]:
        """Ids by name of special tokens, and of added tokens that terminate messages."""
        return self._vocabulary.control_ids | self._terminator_ids

    def find_message_ends(self, ids: list[int]) -> list[int]:
        """Return the index after each message terminator. Message content never contains one."""
        terminators = {*self._terminator_ids.values(), *self.end_ids}
        return [index for index, token in enumerate(ids[1:], 2) if token in terminators]

    def encode_chat(
        self, messages: Messages, template_kwargs: Mapping[str, Any], max_context: int = sys.maxsize
    ) -> list[int]:
        """Return transformers' ids, unless `messages` or `template_kwargs` contain a control token.

        To detect that, the chat is rendered again with every character that could start a control
        token masked. This also finds a name split over two fields or assembled by the template.
        """
        text = self._render_template(messages, template_kwargs)
        template = template_kwargs.get("chat_template")
        self._check_template(None if template is None else str(template))
        check_prompt_text(text, max_context, self.tokenizer)
        if not self.control_tokens:
            return tokenize_texts(self.tokenizer, [text])[0]
        prefix_mask = _TextMask(self._control_prefix_pattern)
        masked = self._render_template(messages, template_kwargs, prefix_mask.mask_strings)
        template_controls = self._control_pattern.findall(masked)
        if self._control_pattern.findall(text) == template_controls:
            (ids,) = tokenize_texts(self.tokenizer, [text])
            if self._filter_control_ids(ids) == self._filter_control_ids(
                map(self.control_tokens.__getitem__, template_controls)
            ):
                return ids
        # A template may search messages for tags, so first mask only whole control token names.
        name_mask = _TextMask(self._control_pattern)
        text = self._render_template(messages, template_kwargs, name_mask.mask_strings)
        if self._control_pattern.findall(text) == template_controls:
            return self._encode_masked(text, name_mask)
        return self._encode_masked(masked, prefix_mask)

    def _render_template(
        self,
        messages: Messages,
        template_kwargs: Mapping[str, Any],
        apply_mask: Callable[[Any], Any] = lambda value: value,
    ) -> str:
        if not self.tokenizer.chat_template and "chat_template" not in template_kwargs:
            raise InputError("This model has no chat template; give the prompt as a string.")
        try:
            arguments = {
                "add_generation_prompt": not template_kwargs.get("continue_final_message"),
                **{
                    k: v if k == "chat_template" else apply_mask(to_json_types(v))
                    for k, v in template_kwargs.items()
                },
                "tokenize": False,
            }
            return str(
                self.tokenizer.apply_chat_template(apply_mask(to_json_types(messages)), **arguments)
            )
        except Exception as error:  # a template can raise any exception
            raise InputError(
                f"The chat template refused the messages ({error}); fix them or replace it."
            ) from error

    def _encode_masked(self, text: str, mask: "_TextMask") -> list[int]:
        """Tokenize each segment with its adjacent control tokens, which may strip whitespace."""
        # Control tokens alternate with text segments.
        segments = ["", *self._control_pattern.split(text), ""]
        delimited_segments = [
            "".join(segments[start : start + 3]) for start in range(0, len(segments) - 2, 2)
        ]
        ids: list[int] = []
        for index, tokens in enumerate(tokenize_texts(self.tokenizer, delimited_segments)):
            before, segment, after = segments[2 * index : 2 * index + 3]
            segment_ids = tokens[bool(before) : len(tokens) - bool(after)]
            unmasked = mask.unmask_text(segment)
            ids += (
                self._encode_literal_text(unmasked)
                if unmasked != segment or self._filter_control_ids(segment_ids)
                else segment_ids
            )
            ids += [self.control_tokens[after]] if after else []
        return ids

    def _encode_literal_text(self, text: str) -> list[int]:
        vocabulary, ids = self._vocabulary, []
        for token in vocabulary.encode(text.encode(), context=b"\n").ids:
            if self._filter_control_ids([token]):  # a non-special added token or a base token
                name = vocabulary.decode_with_control_names([token])
                ids += vocabulary.encode_longest_match(name[:1]) + vocabulary.encode_longest_match(
                    name[1:]
                )
            else:
                ids.append(token)
        return ids

    def _filter_control_ids(self, ids: Iterable[int]) -> list[int]:
        """Return the control tokens in `ids`, except the unknown token, which text can produce."""
        unknown_id = self.tokenizer.unk_token_id
        return [token for token in ids if token in self._control_ids and token != unknown_id]

    def _find_terminators(
        self, roles: tuple[str, ...], add_generation_prompt: bool
    ) -> list[str | None]:
        """For each message of a probe chat with `roles`, return the added token after its text."""
        chat, text = [{"role": role, "content": _PROBE_CONTENT} for role in roles], ""
        with suppress(InputError):  # a template may reject system messages
            text = self._render_template(chat, {"add_generation_prompt": add_generation_prompt})
        names = sorted(filter(str.strip, self._vocabulary.added_ids), key=len, reverse=True)
        return [
            next(filter(suffix.lstrip().startswith, names), None)
            for suffix in text.split(_PROBE_CONTENT)[1:]
        ]

    @cached_property
    def _terminator_ids(self) -> dict[str, int]:
        return {
            name: self._vocabulary.added_ids[name]
            for roles in _PROBE_ROLES
            for name in self._find_terminators(roles, add_generation_prompt=True)
            if name
        }

    @cached_property
    def _control_ids(self) -> frozenset[int]:
        return frozenset(self.control_tokens.values())

    @cached_property
    def _control_pattern(self) -> re.Pattern[str]:
        return _compile_alternation(self.control_tokens)

    @cached_property
    def _control_prefix_pattern(self) -> re.Pattern[str]:
        return _compile_alternation(
            {name if name[0].isalnum() else name[0] for name in self.control_tokens}
        )


class _TextMask:
    """Replaces matches of `pattern` with numeric placeholders, which templates leave unchanged."""

    def __init__(self, pattern: re.Pattern[str]) -> None:
        self._pattern, self._nonce = pattern, str(secrets.randbelow(10**15) + 10**15)
        self._placeholders: dict[str, str] = {}

    def mask_strings(self, data: Any) -> Any:
        """Mask every string in the JSON value `data`, including keys."""
        if isinstance(data, str):
            return self._pattern.sub(self._get_placeholder, data)
        if isinstance(data, Mapping):
            return {self.mask_strings(key): self.mask_strings(value) for key, value in data.items()}
        return list(map(self.mask_strings, data)) if isinstance(data, list | tuple) else data

    def unmask_text(self, text: str) -> str:
        originals = (
            {placeholder: name for name, placeholder in self._placeholders.items()}
            if self._nonce in text
            else {}
        )
        return re.sub(
            self._nonce + r"\d{6}", lambda placeholder: originals.get(placeholder[0], ""), text
        )

    def _get_placeholder(self, match: re.Match[str]) -> str:
        return self._placeholders.setdefault(match[0], f"{self._nonce}{len(self._placeholders):06}")


def _compile_alternation(names: Iterable[str]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, sorted(names, key=len, reverse=True)))})")
