"""Runs each command on Linux and under Wine, and compares the outputs. For check_windows.sh."""

import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import httpx
from huggingface_hub import snapshot_download

TARGET_NAME, DRAFT_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
PROMPT = "Describe a café in 東京."
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Zürich", "São Paulo"]}, "is_open": {"type": "boolean"}},
    "required": ["city", "is_open"],
    "additionalProperties": False,
}
TIMEOUT_SECONDS = 1200  # the first command compiles the kernels


@dataclass
class Platform:
    python_command: list
    environment: dict
    model_arguments: list
    working_directory: Path

    def start_command(self, name, *arguments):
        """All three streams are pipes, since Python under Wine cannot use Linux's files."""
        entry_point = "from tokentiming.cli.main import main; main()"
        return subprocess.Popen(
            [*self.python_command, "-c", entry_point, name, *self.model_arguments, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=os.environ | self.environment,
            cwd=self.working_directory,
        )

    def run_command(self, *arguments, stdin=""):
        process = self.start_command(*arguments)
        stdout, stderr = process.communicate(stdin.encode(), TIMEOUT_SECONDS)
        assert process.returncode == 0, stderr.decode(errors="replace")
        return stdout.decode()


def run_generate(platform):
    result = json.loads(platform.run_command("generate", "-n", "32", "--json", PROMPT))
    assert result["stats"]["accepted_tokens"] > 0, result["stats"]
    return result["token_ids"]


def run_sampling(platform):
    arguments = "generate", "-n", "32", "--json", "--temperature", "1", "--seed", "7"
    return json.loads(platform.run_command(*arguments, stdin=PROMPT))["token_ids"]


def run_schema(platform):
    (platform.working_directory / "schema.json").write_text(json.dumps(SCHEMA))
    arguments = "generate", "-n", "64", "--json", "--json-schema", "schema.json", PROMPT
    result = json.loads(platform.run_command(*arguments))
    assert set(json.loads(result["text"])) == set(SCHEMA["required"])
    return result["token_ids"]


def run_batch(platform):
    """The second run resumes from the first row of the output file."""
    directory = platform.working_directory
    rows = f"id,prompt\r\n1,{PROMPT}\r\n2,Why is the sky blue?\r\n3,Count to five.\r\n"
    (directory / "prompts.csv").write_bytes(rows.encode())
    arguments = "generate", "-n", "16", "--prompts", "prompts.csv", "-o", "output.jsonl"
    platform.run_command(*arguments)
    output_path = directory / "output.jsonl"
    output_path.write_bytes(output_path.read_bytes().splitlines(keepends=True)[0])
    platform.run_command(*arguments)
    records = list(map(json.loads, output_path.read_bytes().splitlines()))
    assert len(records) == 3, records
    return {record["id"]: record["text"] for record in records}


def run_chat(platform):
    text = platform.run_command("chat", "-n", "16", stdin=f"{PROMPT}\r\nAnd in Zürich?\r\n")
    assert text.strip()
    return text


def run_server(platform):
    """The API has no token ids, so this returns the bytes of each token."""
    process = platform.start_command("serve", "--port", "0")
    try:
        log = ""
        while not (match := re.search(r"http://127\.0\.0\.1:(\d+)/v1", log)):
            log += (line := process.stderr.readline().decode())
            assert line, log
        url, port = match[0] + "/chat/completions", match[1]
        body = {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": 32}
        with httpx.Client(timeout=TIMEOUT_SECONDS, trust_env=False) as client:
            (choice,) = client.post(url, json=body | {"logprobs": True}).json()["choices"]
            stream = client.post(url, json=body | {"stream": True}).text
        events = map(json.loads, re.findall(r"^data: (\{.*)", stream, re.MULTILINE))
        deltas = [event["choices"][0]["delta"].get("content") or "" for event in events]
        assert "".join(deltas) == choice["message"]["content"]
        second_server = platform.start_command("serve", "--port", port)
        try:
            assert b"Cannot listen" in second_server.stderr.readline()
        finally:
            second_server.kill()
        return [bytes(entry["bytes"]) for entry in choice["logprobs"]["content"]]
    finally:
        process.kill()


def write_target(path):
    """Convert the target to a Q8_0 GGUF file."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from tests.support import gguf_files

    tokenizer = AutoTokenizer.from_pretrained(TARGET_NAME)
    token_ids, special_ids = range(len(tokenizer)), set(tokenizer.added_tokens_decoder)
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    metadata = {
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": tokenizer.convert_ids_to_tokens(token_ids),
        "tokenizer.ggml.token_type": [3 if index in special_ids else 1 for index in token_ids],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in merges],
        "tokenizer.ggml.eos_token_id": tokenizer.eos_token_id,
        "tokenizer.chat_template": tokenizer.chat_template,
    }
    model = AutoModelForCausalLM.from_pretrained(TARGET_NAME, dtype=torch.float32)
    gguf_files.write_gguf(path.with_suffix(".tmp"), model, ("Q8_0",), metadata).replace(path)


def to_windows_path(path):
    return "Z:" + str(path).replace("/", "\\")


def compare_platforms(cache_directory, windows_python, site_directory, working_directory):
    target_path, draft_path = cache_directory / "target.gguf", cache_directory / "draft"
    if not target_path.exists():
        patterns = ["*.json", "merges.txt", "model.safetensors"]
        snapshot_download(
            DRAFT_NAME, local_dir=draft_path, allow_patterns=patterns, ignore_patterns="*/*"
        )
        write_target(target_path)
    source_directory = Path("src").resolve()
    linux = Platform(
        [sys.executable],
        {"PYTHONPATH": str(source_directory)},
        ["-m", target_path, "-d", draft_path],
        working_directory / "linux",
    )
    windows = Platform(
        ["wine", windows_python],
        {
            "PYTHONPATH": ";".join(map(to_windows_path, (source_directory, site_directory))),
            "NUMBA_CACHE_DIR": to_windows_path(cache_directory / "kernels"),
        },
        ["-m", to_windows_path(target_path), "-d", to_windows_path(draft_path)],
        working_directory / "windows",
    )
    linux.working_directory.mkdir()
    windows.working_directory.mkdir()
    for run_case in (run_generate, run_sampling, run_schema, run_batch, run_chat, run_server):
        name = run_case.__name__.removeprefix("run_")
        actual, expected = run_case(windows), run_case(linux)
        assert expected and actual == expected, f"{name}: Windows {actual!r}, Linux {expected!r}"
        print(f"{name}: identical on Windows and Linux: {actual!r:.60}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        compare_platforms(*map(Path, (*sys.argv[1:], temporary_directory)))
