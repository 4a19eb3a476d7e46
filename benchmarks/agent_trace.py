"""A coding agent trace: a long system prompt with tools, then turns that read and edit a file."""

import json
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.answers import NGRAM_FLAGS
from benchmarks.edits import CODE
from benchmarks.serving import ROUTE, start_llama_server, start_our_server
from benchmarks.setup import SMOLLM2_135M, SMOLLM3
from tokentiming.chat.template_patch import patch_template

PROMPT_TOKENS, PATH = 3000, "orders.py"
SYSTEM_RULES = (
    "You are a coding agent. Do what the user asks by calling exactly one tool, and say nothing "
    "else. Change no more than you are asked to. The notes below are background only.\n\n"
)
READ_REQUEST = f"Read {PATH}."
EDITS = (
    "rename the function to order_report",
    'skip orders whose status is "refunded", in the place of "cancelled"',
    "rename the variable totals to sums",
    "give tax_rate a default of 0.2",
    "print three decimals in the place of two",
)
TURNS = [
    task
    for edit in EDITS
    for task in (READ_REQUEST, f"With write_file, save {PATH} again, but {edit}.")
]


def _define_tool(name, description, *arguments):
    properties = {argument: {"type": "string"} for argument in arguments}
    parameters = {"type": "object", "properties": properties, "required": list(arguments)}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [
    _define_tool("read_file", "Returns the text of a file.", "path"),
    _define_tool("write_file", "Replaces the whole text of a file.", "path", "content"),
    _define_tool("list_files", "Lists the files in a folder.", "folder"),
    _define_tool("search", "Finds the lines that match a regular expression.", "pattern"),
    _define_tool("run", "Runs a shell command, and returns what it printed.", "command"),
]
SETTINGS = {"tools": TOOLS, "temperature": 0, "max_tokens": 400, "parallel_tool_calls": False}
SETTINGS |= {"chat_template_kwargs": {"enable_thinking": False}}


class AgentSession:
    """One server's conversation, and the file that its tool calls modify."""

    def __init__(self, client, system):
        self._client, self._messages = client, [{"role": "system", "content": system}]
        self.file = CODE
        self.seconds = []
        self.completion_token_count = 0
        self.recomputed_token_count = 0
        self._expected_cached_count = 0

    def run_turn(self, request):
        self._messages.append({"role": "user", "content": request})
        start = time.perf_counter()
        reply = self._client.post(ROUTE, json=SETTINGS | {"messages": self._messages})
        self.seconds.append(time.perf_counter() - start)
        usage = reply.raise_for_status().json()["usage"]
        self.completion_token_count += usage["completion_tokens"]
        self.recomputed_token_count += max(
            self._expected_cached_count - usage["prompt_tokens_details"]["cached_tokens"], 0
        )
        # The last token is never in the KV cache.
        self._expected_cached_count = usage["total_tokens"] - 1
        self._messages.append(message := reply.json()["choices"][0]["message"])
        for call in message.get("tool_calls") or ():
            result = self._call_tool(
                call["function"]["name"], json.loads(call["function"]["arguments"])
            )
            self._messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})

    def _call_tool(self, name, arguments):
        if name == "write_file":
            self.file = arguments["content"]
            return "Saved."
        return self.file


def measure_agent_trace(setup):
    """Time ten turns of a coding agent on SmolLM3-3B, interleaved with llama.cpp."""
    file = setup.find_gguf(SMOLLM3)
    with ExitStack() as stack:
        clients = {"ours": stack.enter_context(start_our_server(file, SMOLLM2_135M))}
        # The model's own template drops calls, so llama.cpp gets the patched one.
        source = clients["ours"].get("/tokenizer_info").json()["chat_template"]
        template = Path(setup.output, "patched.jinja")
        template.write_text(patch_template(source), encoding="utf-8")
        server = start_llama_server(
            setup, file, "--chat-template-file", str(template), *NGRAM_FLAGS
        )
        clients["llama.cpp"] = stack.enter_context(server)
        system = _build_system_prompt(clients["ours"], setup.read_articles())
        sessions = {name: AgentSession(client, system) for name, client in clients.items()}
        for turn_index, request in enumerate(TURNS):
            for active_session in list(sessions.values())[:: -1 if turn_index % 2 else 1]:
                active_session.run_turn(request)
            print(
                turn_index,
                *(f"{session.seconds[-1]:.1f} s" for session in sessions.values()),
                flush=True,
            )
    our_session = sessions["ours"]
    for name, session in sessions.items():
        total = sum(session.seconds)
        print(
            f"{name}: {total:.0f} s ({total / sum(our_session.seconds):.2f}x ours), first turn "
            f"{session.seconds[0]:.0f} s, wrote {session.completion_token_count} tokens, read "
            f"{session.recomputed_token_count} again, "
            f"same file: {session.file == our_session.file}"
        )
    print(our_session.file)


def _build_system_prompt(client, notes):
    """Truncate `notes` so that the first prompt has about `PROMPT_TOKENS` tokens."""
    length = 4 * PROMPT_TOKENS
    for _ in range(3):
        messages = [{"role": "system", "content": SYSTEM_RULES + notes[:length]}]
        token_count = client.post("/tokenize", json=SETTINGS | {"messages": messages}).json()[
            "count"
        ]
        length += 4 * (PROMPT_TOKENS - token_count)
    return SYSTEM_RULES + notes[:length]
