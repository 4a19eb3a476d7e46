"""The tokenization routes. They accept the fields of vLLM and llama.cpp."""

from typing import Annotated, Literal

from pydantic import AliasChoices, BaseModel, Field, RootModel

from tokentiming.chat.formats import Json
from tokentiming.engine.tokenizing import check_prompt_text, tokenize_texts
from tokentiming.errors import InputError
from tokentiming.server import limits
from tokentiming.server.apis.chat_completions import ChatCompletionBody
from tokentiming.server.apis.messages_body import MessagesBody
from tokentiming.server.apis.responses_body import ResponsesBody
from tokentiming.server.bodies import FailFastList
from tokentiming.server.planning import RequestPlanner


class TextBody(BaseModel, extra="forbid"):
    model: str | None = None
    with_pieces: Literal[False] | None = None
    prompt: str = Field(validation_alias=AliasChoices("prompt", "content"))
    add_special_tokens: bool = Field(
        True, validation_alias=AliasChoices("add_special_tokens", "add_special")
    )


class TokenizeBody(RootModel[Json]):
    """A `TextBody` or a `ChatCompletionBody`."""


class DetokenizeBody(BaseModel, extra="forbid"):
    model: str | None = None
    tokens: Annotated[FailFastList[int], Field(max_length=limits.MAX_COUNTED_TOKENS)]


def tokenize_body(planner: RequestPlanner, body: TokenizeBody) -> Json:
    if "messages" in body.root:
        token_ids = planner.encode_chat(ChatCompletionBody.model_validate(body.root))
    else:
        is_llama_cpp_request = "content" in body.root and "add_special_tokens" not in body.root
        text_body = TextBody.model_validate(
            ({"add_special": False} if is_llama_cpp_request else {}) | body.root
        )
        tokenizer = planner.engine.target.tokenizer
        check_prompt_text(text_body.prompt, planner.max_counted_tokens, tokenizer)
        (token_ids,) = tokenize_texts(tokenizer, [text_body.prompt], text_body.add_special_tokens)
    return {
        "tokens": token_ids,
        "count": _count_tokens(planner, token_ids),
        "max_model_len": planner.engine.max_context,
    }


def detokenize_body(planner: RequestPlanner, body: DetokenizeBody) -> Json:
    target = planner.engine.target
    vocabulary_size = len(target.vocabulary)
    if not all(0 <= token < vocabulary_size for token in body.tokens):
        raise InputError(f"tokens has an unknown id; use ids from 0 to {vocabulary_size - 1}.")
    text = target.tokenizer.decode(body.tokens, skip_special_tokens=False)
    return {"prompt": text, "content": text}


def count_input_tokens(planner: RequestPlanner, body: MessagesBody | ResponsesBody) -> Json:
    object_field = {"object": "response.input_tokens"} if isinstance(body, ResponsesBody) else {}
    return object_field | {"input_tokens": _count_tokens(planner, planner.encode_chat(body))}


def _count_tokens(planner: RequestPlanner, token_ids: list[int]) -> int:
    if len(token_ids) > planner.max_counted_tokens:
        raise InputError(
            f"The text has over {planner.max_counted_tokens} tokens; send it in parts."
        )
    return len(token_ids)
