"""A request to OpenAI's `/v1/responses`. The server is stateless, so it needs the full history."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from tokentiming.chat.assistant import ChatRequest
from tokentiming.chat.formats import Json
from tokentiming.chat.tools import ToolChoice
from tokentiming.errors import UnsupportedError
from tokentiming.server.apis.chat_completions import Function
from tokentiming.server.apis.choices import ResponseFormat
from tokentiming.server.bodies import (
    ChatBody,
    FailFastList,
    Messages,
    Part,
    Tools,
    build_tool_call,
    extract_text,
    remove_nulls,
)
from tokentiming.server.errors import ApiError


class Item(BaseModel):
    """An input item of any type. The default type is "message"."""

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | FailFastList[Part] | None = None
    summary: FailFastList[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str = "{}"
    output: str | FailFastList[Part] | None = None


class FunctionTool(Function):
    type: str
    name: str = ""  # OpenAI's built-in tools have no name


class Named(BaseModel):
    type: Literal["function"]
    name: str


class AllowedTools(BaseModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Tools[Named]


class TextSettings(BaseModel):
    format: ResponseFormat | None = None


class Reasoning(BaseModel):
    effort: str | None = None


class ResponsesBody(ChatBody):
    ignored_fields = ("stream_options", "truncation", "max_tool_calls", "storage_routing")

    input: str | Messages[Item]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: Tools[FunctionTool] | None = None
    tool_choice: Named | AllowedTools | Literal["none", "auto", "required"] | None = None
    parallel_tool_calls: bool | None = None
    text: TextSettings | None = None
    reasoning: Reasoning | None = None
    include: FailFastList[str] | None = None
    top_logprobs: Literal[0] | None = None
    previous_response_id: str | None = None

    def to_chat_request(self) -> ChatRequest:
        if self.previous_response_id is not None:
            raise UnsupportedError("previous_response_id", "send the whole chat as input")
        if "message.output_text.logprobs" in (self.include or ()):
            raise UnsupportedError("include", "ask /v1/chat/completions for logprobs")
        for tool in self.tools or ():
            if tool.type != "function":
                raise ApiError(f"{tool.type[:40]} in tools is not supported; omit it.", "tools")
        schema = self.text and self.text.format and self.text.format.get_schema("text.format")
        renamed = {"max_tokens": self.max_output_tokens, "json_schema": schema}
        return ChatRequest(
            self._build_messages(),
            self.to_engine_options() | remove_nulls(renamed),
            tuple(tool.to_tool() for tool in self.tools or ()),
            self._build_tool_choice(),
            reasoning_effort=self.reasoning.effort if self.reasoning else None,
        )

    def _build_messages(self) -> list[Json]:
        items = (
            [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        )
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for index, item in enumerate(items):
            _append_item(messages, item, f"input.{index}")
        return messages

    def _build_tool_choice(self) -> ToolChoice:
        parallel = self.parallel_tool_calls is not False
        match self.tool_choice:
            case Named(name=name):
                return ToolChoice("required", (name,), parallel=False)
            case AllowedTools(mode=mode, tools=tools):
                return ToolChoice(mode, tuple(tool.name for tool in tools), parallel)
            case mode:
                return ToolChoice(mode or "auto", None, parallel)


def _append_item(messages: list[Json], item: Item, param: str) -> None:
    """Append `item` to `messages`. The items of one assistant turn are merged into one message."""
    match item:
        case Item(type="message", role="assistant"):
            _ensure_assistant_message(messages)["content"] += extract_text(item.content, param)
        case Item(type="message", role=str(role)):
            messages.append({"role": role, "content": extract_text(item.content, param, "\n\n")})
        case Item(type="reasoning"):
            parts = item.content or item.summary or ""
            text = parts if isinstance(parts, str) else "\n\n".join(part.text for part in parts)
            if text:
                turn = _ensure_assistant_message(messages)
                turn["reasoning_content"] = turn.get("reasoning_content", "") + text
        case Item(type="function_call", name=str(name)):
            call = build_tool_call(item.call_id, name, item.arguments)
            _ensure_assistant_message(messages).setdefault("tool_calls", []).append(call)
        case Item(type="function_call_output"):
            content = extract_text(item.output, param, "\n\n")
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
        case Item(type="message" | "function_call"):
            raise ApiError(f"{param} lacks its role or name; add it.", param)
        case _:
            raise ApiError(f"{item.type[:40]} in {param} is not supported; send it in full.", param)


def _ensure_assistant_message(messages: list[Json]) -> Json:
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]
