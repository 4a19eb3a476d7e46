"""Patches a chat template that requests Hermes tool calls but omits them from the history.

SmolLM3's template does that. A Jinja preamble moves each call and its preceding thinking into the
message's content, and wraps each tool result in Hermes tags. The patch is Jinja because only a
template may emit control tokens.

Thinking is always delimited by newlines, although SmolLM3 omits them around short thinking. Without
them in the history, it repeats its last tool call indefinitely and never answers.
"""

import json

_PREAMBLE = """\
{%- set chat = namespace(messages=[]) -%}
{%- for message in messages -%}
  {%- set content -%}
    {%- if adds_thinking and enable_thinking != false
        and message.tool_calls and message.reasoning_content -%}
      {{- "<think>\\n" ~ message.reasoning_content ~ "\\n</think>\\n" -}}
    {%- endif -%}
    {%- if adds_tags and message.role == "tool" -%}
      {{- "<tool_response>\\n" ~ message.content ~ "\\n</tool_response>" -}}
    {%- else -%}
      {{- message.content -}}
    {%- endif -%}
    {%- for call in message.tool_calls or [] -%}
      {%- set shown = {"name": call.function.name, "arguments": call.function.arguments} -%}
      {{- "\\n" if message.content or not loop.first -}}
      {{- "<tool_call>\\n" ~ (shown | tojson) ~ "\\n</tool_call>" -}}
    {%- endfor -%}
  {%- endset -%}
  {%- set chat.messages = chat.messages + [dict(message, content=content, tool_calls=[])] -%}
{%- endfor -%}
{%- set messages = chat.messages -%}
"""


def patch_template(source: str) -> str:
    settings = {
        "adds_thinking": "<think>" in source and "reasoning_content" not in source,
        "adds_tags": "<tool_response>" not in source,
    }
    lines = [f"{{%- set {name} = {json.dumps(value)} -%}}\n" for name, value in settings.items()]
    return "".join(lines) + _PREAMBLE + source
