"""A request to Anthropic's `/v1/messages`."""

import json
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from tokentiming.chat.assistant import ChatRequest
from tokentiming.chat.formats import Json
from tokentiming.chat.tools import Tool, ToolChoice
from tokentiming.errors import UnsupportedError
from tokentiming.server.apis.choices import ResponseFormat
from tokentiming.server.bodies import (
    ChatBody,
    FailFastList,
    Messages,
    Part,
    StopStrings,
    Tools,
    build_tool_call,
    extract_text,
    remove_nulls,
)
from tokentiming.server.errors import ApiError

_ASSISTANT_BLOCK_TYPES = ("thinking", "redacted_thinking", "tool_use")


class Block(Part):
    """A content block of any type."""

    thinking: str = ""
    id: str | None = None
    name: str = ""
    input: Json = Field(default_factory=dict)
    tool_use_id: str | None = None
    content: str | FailFastList[Part] | Json | None = None
    is_error: bool | None = None


class Message(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: str | FailFastList[Block]

    def to_chat_messages(self, param: str) -> Iterator[Json]:
        """Yield each tool result as a separate message, before any text."""
        blocks = (
            [Block(type="text", text=self.content)]
            if isinstance(self.content, str)
            else self.content
        )
        non_text_types = _ASSISTANT_BLOCK_TYPES if self.role == "assistant" else ("tool_result",)
        text_blocks: list[Part] = [block for block in blocks if block.type not in non_text_types]
        message: Json = {"role": self.role, "content": extract_text(text_blocks, param, "\n\n")}
        if self.role == "assistant":
            calls = [
                build_tool_call(block.id, block.name, block.input)
                for block in blocks
                if block.type == "tool_use"
            ]
            thinking = "".join(block.thinking for block in blocks)
            yield message | remove_nulls(
                {"tool_calls": calls or None, "reasoning_content": thinking or None}
            )
        else:
            yield from (
                _convert_tool_result(block, param)
                for block in blocks
                if block.type == "tool_result"
            )
            if text_blocks:
                yield message


def _convert_tool_result(block: Block, param: str) -> Json:
    if isinstance(block.content, dict):
        raise ApiError(f"A tool_result in {param} holds an object; send text.", param)
    content = "Error: " * bool(block.is_error) + extract_text(block.content, param, "\n\n")
    return {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}


class CustomTool(BaseModel):
    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: Json = {}
    input_examples: FailFastList[Json] | None = None
    strict: bool | None = None

    def to_tool(self) -> Tool:
        if self.type not in (None, "custom"):
            raise ApiError(f"{self.type:.40} in tools is not supported; omit it.", "tools")
        examples = [
            json.dumps(example, ensure_ascii=False) for example in self.input_examples or ()
        ]
        description = "\nExample: ".join([self.description or "", *examples])
        return Tool(self.name, description, self.input_schema, bool(self.strict))


class Choice(BaseModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None

    def to_tool_choice(self) -> ToolChoice:
        if self.type == "tool":
            return ToolChoice("required", (self.name,), parallel=False)
        mode = "required" if self.type == "any" else self.type
        return ToolChoice(mode, None, not self.disable_parallel_tool_use)


class Thinking(BaseModel):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    budget_tokens: Annotated[int, Field(ge=1)] | None = None


class OutputConfig(BaseModel, extra="forbid"):
    effort: str | None = None
    format: ResponseFormat | None = None


class ContextManagement(BaseModel):
    edits: FailFastList[Json] = []


class MessagesBody(ChatBody):
    ignored_fields = ("speed", "inference_geo", "diagnostics", "billing_policy")

    messages: Messages[Message]
    system: str | FailFastList[Part] | None = None
    stop_sequences: StopStrings | None = None
    tools: Tools[CustomTool] | None = None
    tool_choice: Choice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    # The beta API's name for `output_config.format`.
    output_format: ResponseFormat | None = None
    context_management: ContextManagement | None = None

    def to_chat_request(self) -> ChatRequest:
        edits = self.context_management.edits if self.context_management else []
        if any(edit.get("keep") != "all" for edit in edits):
            raise UnsupportedError("context_management", "edit the messages in the client")
        thinking, output = self.thinking or Thinking(), self.output_config or OutputConfig()
        format = output.format or self.output_format
        schema = format and format.get_schema("output_config.format")
        renamed = {"stop": self.stop_sequences or None, "json_schema": schema}
        options = self.to_engine_options() | remove_nulls(renamed)
        messages = [
            chat_message
            for index, message in enumerate(self.messages)
            for chat_message in message.to_chat_messages(f"messages.{index}.content")
        ]
        if messages and messages[-1]["role"] == "assistant":  # an assistant prefill
            if messages[-1]["content"]:
                options["chat_template_kwargs"] |= {"continue_final_message": True}
            elif "tool_calls" not in messages[-1]:
                messages.pop()
        if system := extract_text(self.system, "system", "\n\n"):
            messages.insert(0, {"role": "system", "content": system})
        return ChatRequest(
            messages,
            options,
            tuple(tool.to_tool() for tool in self.tools or ()),
            (self.tool_choice or Choice()).to_tool_choice(),
            enable_thinking=thinking.type != "disabled",
            reasoning_effort=output.effort,
            thinking_budget=thinking.budget_tokens,
        )
