"""A batch job over a CSV file, with completions constrained by a JSON schema."""

import csv
import json
import random
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import jsonschema

from benchmarks.serving import ROUTE, start_llama_server
from benchmarks.setup import SMOLLM2, SMOLLM2_135M, build_messages

ROW_COUNT, SLOT_COUNT, MAX_TOKENS = 200, 8, 100
PEER_SETTINGS = ("-fa on", "-fa off --kv-unified", "-fa on --no-repack")
TEMPLATE = "Extract the customer, the item, the quantity and the city as JSON from: {text}"
FIELDS = {"customer": "string", "item": "string", "quantity": "integer", "city": "string"}
SCHEMA = {
    "type": "object",
    "properties": {name: {"type": kind} for name, kind in FIELDS.items()},
    "required": list(FIELDS),
    "additionalProperties": False,
}
SENTENCES = (
    "{customer} ordered {quantity} {item}, to be delivered to {city} by Friday.",
    "Please ship {quantity} {item} to our {city} branch; the buyer is {customer}.",
    'From {city}, {customer} writes: "We need {quantity} more {item}, and soon."',
)
FIELD_VALUES = {
    "customer": ["the Harbour Bakery", "Northside School", "the Old Mill Hotel", "Green Lane Farm"],
    "item": ["oak chairs", "desk lamps", "wool blankets", "copper pans", "garden hoses", "maps"],
    "city": ["Leeds", "Porto", "Tampere", "Graz", "Nantes", "Halifax", "Cork", "Malmö"],
    "quantity": range(2, 90),
}


def measure_batch_job(setup):
    """Time an interrupted and resumed job of 200 CSV rows, against llama.cpp with 8 slots.

    Our time includes two startups, and llama.cpp's none. llama.cpp runs between our two halves.
    """
    choose, output_directory = random.Random(0).choice, setup.output
    rows = [
        {name: choose(values) for name, values in FIELD_VALUES.items()} for _ in range(ROW_COUNT)
    ]
    texts = [choose(SENTENCES).format(**row) for row in rows]
    with (output_directory / "orders.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(texts)])
    (output_directory / "schema.json").write_text(json.dumps(SCHEMA))
    (output := output_directory / "orders.jsonl").unlink(missing_ok=True)
    command = [
        "tokentiming",
        "generate",
        "-m",
        setup.find_gguf(SMOLLM2),
        "-d",
        SMOLLM2_135M,
        "-o",
        output,
    ]
    command += [
        "--prompts",
        output_directory / "orders.csv",
        "--json-schema",
        output_directory / "schema.json",
    ]
    command += ["--template", TEMPLATE, "-n", str(MAX_TOKENS), "--temperature", "0"]

    seconds = _run_first_half(command, output)
    peers = {flags: _time_llama_server(setup, texts, flags) for flags in PEER_SETTINGS}
    start = time.perf_counter()
    subprocess.run(command, check=True)
    seconds += time.perf_counter() - start
    records = [json.loads(line) for line in output.read_text().splitlines()]
    for record in records:
        jsonschema.validate(record["json"], SCHEMA)
    token_count = sum(len(record["token_ids"]) for record in records)
    ids = {record["id"] for record in records}
    print(f"Ours: {len(ids)} valid rows, {token_count} tokens, {seconds:.0f} s")
    for flags, (peer_seconds, token_count) in peers.items():
        print(
            f"llama.cpp {flags}: {token_count} tokens, {peer_seconds:.0f} s, "
            f"{peer_seconds / seconds:.2f}x ours"
        )


def _run_first_half(command, output):
    start = time.perf_counter()
    with subprocess.Popen(command, preexec_fn=_restore_sigint_handler) as process:
        while not output.exists() or output.read_text().count("\n") < ROW_COUNT // 2:
            assert process.poll() is None
            time.sleep(0.2)
        process.send_signal(signal.SIGINT)
    return time.perf_counter() - start


def _restore_sigint_handler():
    """Restore the default SIGINT handler, since a background job inherits SIG_IGN."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def _time_llama_server(setup, texts, flags):
    response_format = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    settings = {"response_format": response_format, "temperature": 0, "max_tokens": MAX_TOKENS}
    slot_flags = "-np", str(SLOT_COUNT), "-c", "2048", *flags.split()
    with (
        start_llama_server(setup, setup.find_gguf(SMOLLM2), *slot_flags) as server,
        ThreadPoolExecutor(SLOT_COUNT) as pool,
    ):

        def request_completion(text):
            reply = server.post(
                ROUTE, json=settings | {"messages": build_messages(TEMPLATE.format(text=text))}
            )
            return reply.raise_for_status().json()["usage"]["completion_tokens"]

        start = time.perf_counter()
        token_count = sum(pool.map(request_completion, texts))
        return time.perf_counter() - start, token_count
