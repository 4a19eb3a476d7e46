"""OpenAI's `/v1/completions`."""

import codecs
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field

from tokentiming.chat.formats import Json
from tokentiming.decoding.request import Request
from tokentiming.options import MAX_LOGPROBS
from tokentiming.results import Chunk
from tokentiming.server import limits
from tokentiming.server.apis.choices import (
    ChoicesBody,
    ChoicesReply,
    build_logprob_entries,
    build_logprob_entry,
)
from tokentiming.server.bodies import FailFastList
from tokentiming.server.errors import ApiError
from tokentiming.server.planning import RequestPlanner


class CompletionBody(ChoicesBody):
    prompt: str | FailFastList[int] | FailFastList[str] | FailFastList[FailFastList[int]]
    logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | None = None
    echo: bool | None = None

    @property
    def prompts(self) -> list[Any]:
        is_single_prompt = (
            not self.prompt or isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        )
        return [self.prompt] if is_single_prompt else list(self.prompt)

    @property
    def choice_count(self) -> int:
        if (choice_count := super().choice_count * len(self.prompts)) > limits.MAX_CHOICES:
            raise ApiError(
                f"prompt and n ask for {choice_count} choices; the limit is {limits.MAX_CHOICES}.",
                "prompt",
            )
        return choice_count

    @property
    def is_echo_only(self) -> bool:
        return bool(self.echo) and self.max_tokens == 0

    def to_engine_options(self) -> Json:
        options = super().to_engine_options() | {"logprobs": self.logprobs}
        if self.max_tokens is None:
            options.setdefault("max_tokens", max(16, self.min_tokens or 0))
        if self.is_echo_only:
            # The last prefill pass produces one token at no extra cost.
            options["max_tokens"] = 1
        return options | {"prompt_logprobs": self.logprobs if self.echo else None}


class CompletionChoice:
    def __init__(self, request: Request, echo: str, is_echo_only: bool) -> None:
        self.request, self._echo, self._is_echo_only = request, echo, is_echo_only
        self._vocabulary = request.origin.vocabulary
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._text_length = 0

    def build_payload(self, chunks: list[Chunk], is_first: bool) -> Json:
        """Return the choice's JSON for `chunks`. Pass each chunk exactly once, in order."""
        finish_reason = result.finish_reason if (result := chunks[-1].result) else None
        if self._is_echo_only:
            chunks, finish_reason = [], "length"
        text = self._echo * is_first + "".join(chunk.text for chunk in chunks)
        if (entries := build_logprob_entries(self, chunks)) is None:
            return {"text": text, "logprobs": None, "finish_reason": finish_reason}
        token_bytes = [self._vocabulary.get_token_bytes(chunk.token_id) for chunk in chunks]
        if is_first and self._echo:
            prompt = self.request.context.token_ids[: self.request.context.prompt_tokens]
            # Evaluation harnesses drop the last entry as the generated token's, so include an entry
            # for an end token too.
            entries = self._build_prompt_entries(prompt) + [
                build_logprob_entry(self._vocabulary, chunk.token_id, chunk.logprobs)
                for chunk in chunks
                if chunk.logprobs
            ]
            prompt_bytes = [self._vocabulary.decode_with_control_names([token]) for token in prompt]
            token_bytes = prompt_bytes + token_bytes
        logprobs = {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": list(map(_get_top_logprobs, entries)),
            "text_offset": list(map(self._advance_offset, token_bytes))[: len(entries)],
        }
        return {"text": text, "logprobs": logprobs, "finish_reason": finish_reason}

    def _build_prompt_entries(self, prompt: list[int]) -> list[Json]:
        """Return the prompt's logprob entries. The first token has no logprob."""
        first_token = self._vocabulary.decode_with_control_names(prompt[:1]).decode(
            errors="backslashreplace"
        )
        remaining_tokens = zip(prompt[1:], self.request.prompt_logprobs, strict=True)
        return [
            {"token": first_token, "logprob": None},
            *(build_logprob_entry(self._vocabulary, *pair) for pair in remaining_tokens),
        ]

    def _advance_offset(self, token_bytes: bytes) -> int:
        offset = self._text_length
        self._text_length += len(self._decoder.decode(token_bytes))
        return offset


def _get_top_logprobs(entry: Json) -> dict[str, float] | None:
    if entry["logprob"] is None:
        return None
    return {
        candidate["token"]: candidate["logprob"] for candidate in (*entry["top_logprobs"], entry)
    }


def prepare_completion_choices(
    planner: RequestPlanner, body: CompletionBody
) -> Iterator[CompletionChoice]:
    for prompt in body.prompts:
        for request in planner.prepare_completions(body, prompt, body.n or 1):
            echo = prompt if body.echo else ""
            if not isinstance(echo, str):
                echo = request.origin.vocabulary.decode_with_control_names(echo).decode(
                    errors="replace"
                )
            yield CompletionChoice(request, echo, body.is_echo_only)


class CompletionReply(ChoicesReply[CompletionChoice]):
    id_prefix, object_types = "cmpl", ("text_completion", "text_completion")

    def build_delta(self, choice: CompletionChoice, chunks: list[Chunk]) -> Json | None:
        if not self._body.stream:
            return None
        delta = choice.build_payload(chunks[-1:], is_first=len(chunks) == 1)
        return delta if any(delta.values()) else None

    def build_choice(self, choice: CompletionChoice, chunks: list[Chunk]) -> Json:
        return choice.build_payload(chunks, is_first=True)

    def count_completion_tokens(self) -> int:
        return 0 if self._body.max_tokens == 0 else super().count_completion_tokens()
