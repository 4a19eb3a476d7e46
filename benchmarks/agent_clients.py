"""Two tasks of three tool calls, through each agent library with its defaults.

Requires openai, openai-agents, pydantic-ai and anthropic. They read the server's URL from their
standard environment variables.
"""

import json
import os
import time
from dataclasses import dataclass

from benchmarks.serving import start_our_server
from benchmarks.setup import SMOLLM2_135M, SMOLLM3

MODEL, MAX_TURNS = "any", 10
MAX_ATTEMPTS = 4  # the model samples, and often fails the task
calls = []


def _look_up_key(table, key):
    calls.append(key)
    return table.get(key, f"Error: {key} is not known.")


def find_port(ship: str) -> str:
    """The port where a ship lies."""
    ports = {"Marigold": "Tromso", "Petrel": "Cadiz", "Osprey": "Hobart"}
    return _look_up_key(
        {key: f"The {key} lies in the port of {ports[key]}." for key in ports}, ship
    )


def find_station(port: str) -> str:
    """The code of a port's tide station."""
    return _look_up_key({"Tromso": "The tide station of Tromso has the code K-4417."}, port)


def high_tide(station: str) -> str:
    """The time of high tide at the station with this code."""
    return _look_up_key({"K-4417": "High tide at K-4417 is at 14:37."}, station)


TOOLS = {tool.__name__: tool for tool in (find_port, find_station, high_tide)}


@dataclass(frozen=True)
class Task:
    question: str
    tools: tuple
    expected_substrings: tuple  # required in the final response
    system: str = "Use the tools, and then answer in one sentence."

    @property
    def messages(self):
        return {"role": "system", "content": self.system}, {
            "role": "user",
            "content": self.question,
        }


TASKS = {
    "three lookups": Task(
        "In which ports do the ships Marigold, Petrel and Osprey lie?",
        (find_port,),
        ("Tromso", "Cadiz", "Hobart"),
        "/no_think Use the tools, and then answer in one sentence.",
    ),
    "a chain": Task(
        "At what time is high tide where the ship Marigold is? First find the ship's port, then "
        "that port's tide station, then the station's high tide. Call one tool at a time.",
        tuple(TOOLS.values()),
        ("14:37",),
    ),
}


def _build_openai_tools(task):
    from openai import pydantic_function_tool
    from pydantic import create_model

    return [
        pydantic_function_tool(
            create_model(name, **{tool.__code__.co_varnames[0]: str}), description=tool.__doc__
        )
        for name, tool in TOOLS.items()
        if tool in task.tools
    ]


def run_openai_chat(task):
    from openai import OpenAI

    messages = list(task.messages)
    for _ in range(MAX_TURNS):
        reply = OpenAI().chat.completions.parse(
            model=MODEL, messages=messages, tools=_build_openai_tools(task)
        )
        messages.append(message := reply.choices[0].message)
        if not message.tool_calls:
            break
        for call in message.tool_calls:
            result = TOOLS[call.function.name](**dict(call.function.parsed_arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return message.content


def run_openai_responses(task):
    from openai import OpenAI

    items = list(task.messages)
    for _ in range(MAX_TURNS):
        with OpenAI().responses.stream(
            model=MODEL, input=items, tools=_build_openai_tools(task)
        ) as stream:
            response = stream.get_final_response()
        items += response.output
        if not (
            function_calls := [item for item in response.output if item.type == "function_call"]
        ):
            break
        for call in function_calls:
            result = TOOLS[call.name](**json.loads(call.arguments))
            items.append(
                {"type": "function_call_output", "call_id": call.call_id, "output": result}
            )
    return response.output_text


def run_openai_agents(task):
    from agents import Agent, Runner, function_tool

    agent = Agent("Pilot", instructions=task.system, tools=list(map(function_tool, task.tools)))
    return Runner.run_sync(agent, task.question).final_output


def run_pydantic_ai(task):
    from pydantic_ai import Agent

    return (
        Agent(f"openai:{MODEL}", instructions=task.system, tools=list(task.tools))
        .run_sync(task.question)
        .output
    )


def run_anthropic(task, **settings):
    from anthropic import Anthropic, beta_tool

    runner = Anthropic().beta.messages.tool_runner(
        model=MODEL,
        max_tokens=4096,
        system=task.system,
        max_iterations=MAX_TURNS,
        messages=[{"role": "user", "content": task.question}],
        tools=list(map(beta_tool, task.tools)),
        **settings,
    )
    return "".join(block.text for block in runner.until_done().content if block.type == "text")


def run_anthropic_thinking(task):
    """Anthropic's API enables thinking only on request."""
    return run_anthropic(task, thinking={"type": "adaptive"})


CLIENTS = (
    run_anthropic,
    run_anthropic_thinking,
    run_openai_chat,
    run_openai_responses,
    run_openai_agents,
    run_pydantic_ai,
)


def check_agent_clients(setup):
    """Run tasks of three tool calls on SmolLM3-3B, through each agent library."""
    with start_our_server(
        setup.find_gguf(SMOLLM3), SMOLLM2_135M, "--max-context", "2500"
    ) as server:
        url = str(server.base_url).rstrip("/")
        os.environ |= {"OPENAI_BASE_URL": f"{url}/v1", "ANTHROPIC_BASE_URL": url}
        os.environ |= {"OPENAI_API_KEY": "unused", "ANTHROPIC_API_KEY": "unused"}
        os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
        for name, task in TASKS.items():
            print(name)
            for client in CLIENTS:
                any(_run_attempt(client, task) for _ in range(MAX_ATTEMPTS))


def _run_attempt(client, task):
    calls.clear()
    start = time.perf_counter()
    try:
        answer = client(task) or ""
    except Exception as error:
        answer = repr(error)
    status = (
        "right" if all(substring in answer for substring in task.expected_substrings) else "WRONG"
    )
    seconds = time.perf_counter() - start
    print(f"{client.__name__.removeprefix('run_')}: {status} after {calls} in {seconds:.0f} s")
    print(f"    {answer!r:.300}", flush=True)
    return status == "right"
