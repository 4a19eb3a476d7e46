"""OpenAI's `/v1/chat/completions`."""

from collections import defaultdict
from typing import Annotated, Literal

from pydantic import AliasChoices, BaseModel, Field

from tokentiming.chat.assistant import ChatRequest
from tokentiming.chat.formats import Json
from tokentiming.chat.tools import Tool, ToolChoice
from tokentiming.chat.turn import Part, PartKind, Turn
from tokentiming.options import MAX_LOGPROBS
from tokentiming.results import Chunk
from tokentiming.server import bodies
from tokentiming.server.apis.choices import ChoicesBody, ChoicesReply, build_logprob_entries
from tokentiming.server.bodies import (
    FailFastList,
    Messages,
    Tools,
    build_tool_call,
    extract_text,
    remove_nulls,
)
from tokentiming.server.errors import ApiError

_TEXT_FIELDS: dict[PartKind, str] = {"thinking": "reasoning_content", "text": "content"}
_FINISH_REASONS = {"stop": "stop", "length": "length", "calls": "tool_calls"}


class Call(BaseModel):
    name: str
    arguments: str | Json = "{}"


class ToolCall(BaseModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: Call


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | FailFastList[bodies.Part] | None = None
    name: str | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: FailFastList[ToolCall] | None = None
    tool_call_id: str | None = None
    audio: None = None
    function_call: None = None

    def to_chat_message(self, index: int) -> Json:
        calls = [
            build_tool_call(call.id, call.function.name, call.function.arguments)
            for call in self.tool_calls or ()
        ]
        content = extract_text(self.content, f"messages.{index}.content")
        return remove_nulls(dict(self) | {"content": content, "tool_calls": calls or None})


class Function(BaseModel):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def to_tool(self) -> Tool:
        return Tool(self.name, self.description or "", self.parameters or {}, bool(self.strict))


class FunctionTool(BaseModel):
    type: Literal["function"]
    function: Function


class Allowed(BaseModel):
    mode: Literal["auto", "required"]
    tools: Tools[FunctionTool]


class AllowedTools(BaseModel):
    type: Literal["allowed_tools"]
    allowed_tools: Allowed


class ChatCompletionBody(ChoicesBody, bodies.ChatBody):
    messages: Messages[Message]
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | None = None
    tools: Tools[FunctionTool] | None = None
    tool_choice: FunctionTool | AllowedTools | Literal["none", "auto", "required"] | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    # This field and the next are vLLM extensions.
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    def to_chat_request(self) -> ChatRequest:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs; set that to true.", "top_logprobs")
        options = self.to_engine_options()
        options["logprobs"] = self.top_logprobs or 0 if self.logprobs else None
        options["chat_template_kwargs"] |= self.model_dump(
            include={"continue_final_message", "add_generation_prompt"}, exclude_none=True
        )
        return ChatRequest(
            [message.to_chat_message(index) for index, message in enumerate(self.messages)],
            options,
            tuple(tool.function.to_tool() for tool in self.tools or ()),
            self._build_tool_choice(),
            reasoning_effort=self.reasoning_effort,
            choice_count=self.choice_count,
        )

    def _build_tool_choice(self) -> ToolChoice:
        parallel = self.parallel_tool_calls is not False
        match self.tool_choice:
            case FunctionTool(function=function):
                return ToolChoice("required", (function.name,), parallel=False)
            case AllowedTools(allowed_tools=allowed):
                names = tuple(tool.function.name for tool in allowed.tools)
                return ToolChoice(allowed.mode, names, parallel)
            case mode:
                return ToolChoice(mode or "auto", None, parallel)


class ChatCompletionReply(ChoicesReply[Turn]):
    id_prefix, object_types = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def build_first_delta(self, choice: Turn) -> Json:
        return {
            "delta": {"role": "assistant", "content": ""},
            "logprobs": None,
            "finish_reason": None,
        }

    def build_delta(self, choice: Turn, chunks: list[Chunk]) -> Json | None:
        chunk, texts, calls = chunks[-1], defaultdict[str, str](str), dict[int, Json]()
        for kind, part, text in choice.process_chunk(chunk):
            if part.kind != "call":
                texts[_TEXT_FIELDS[part.kind]] += text
            elif kind == "opened":
                calls[part.call_index] = _build_call(part, "")
            elif text:
                call = calls.setdefault(part.call_index, {"function": {"arguments": ""}})
                call["function"]["arguments"] += text
        delta: Json = {field: text for field, text in texts.items() if text}
        if calls:
            delta["tool_calls"] = [{"index": index} | call for index, call in calls.items()]
        if not (delta or chunk.logprobs or chunk.result):
            return None
        return {"delta": delta} | _build_finish_fields(choice, [chunk], choice.parts)

    def build_choice(self, choice: Turn, chunks: list[Chunk]) -> Json:
        parts = choice.complete_parts
        calls = [_build_call(part, part.text) for part in parts if part.kind == "call"]
        message: Json = {"role": "assistant", "content": None if calls else "", "refusal": None}
        for kind, field in _TEXT_FIELDS.items():
            if text := choice.get_text(kind):
                message[field] = text
        message |= {"tool_calls": calls} if calls else {}
        return {"message": message} | _build_finish_fields(choice, chunks, parts)


def _build_call(part: Part, arguments: str) -> Json:
    return {
        "id": f"call_{part.id}",
        "type": "function",
        "function": {"name": part.name, "arguments": arguments},
    }


def _build_finish_fields(turn: Turn, chunks: list[Chunk], sent_parts: list[Part]) -> Json:
    entries = build_logprob_entries(turn, chunks)
    return {
        "logprobs": None if entries is None else {"content": entries, "refusal": None},
        "finish_reason": _FINISH_REASONS[turn.get_finish_reason(sent_parts)]
        if chunks[-1].result
        else None,
    }
