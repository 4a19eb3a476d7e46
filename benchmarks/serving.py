"""Context managers that run our server and llama.cpp's on the loopback interface."""

import json
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import httpx

ROUTE = "/v1/chat/completions"


def start_our_server(model, draft, *flags):
    return _run_server("tokentiming", "serve", "-m", model, "-d", draft, *flags)


def start_llama_server(setup, file, *flags):
    """Start llama-server with one slot and no prompt cache, unless `flags` override that."""
    default_flags = ["--host", "127.0.0.1", "-c", "8192", "-np", "1", "--cache-ram", "0"]
    return _run_server(setup.find_program("server"), "-m", file, *default_flags, *flags)


@contextmanager
def _run_server(*command):
    """Yields a client, whose `pid` is the server's, once the server has loaded its model."""
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        port = str(probe_socket.getsockname()[1])
    null_streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with (
        subprocess.Popen([*command, "--port", port], **null_streams) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600) as client,
    ):
        try:
            while not _is_healthy(client):
                if server.poll() is not None:
                    sys.exit(f"This did not start: {' '.join(command)}")
                time.sleep(0.03)
            client.pid = server.pid
            yield client
        finally:
            server.terminate()


def _is_healthy(client):
    with suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False


def stream_events(client, body, route=ROUTE):
    usage = {"stream_options": {"include_usage": True}} if "completions" in route else {}
    body = body | {"stream": True} | usage
    with client.stream("POST", route, json=body) as reply:
        for line in reply.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                yield json.loads(line[6:])


def stream_text_deltas(client, body):
    for event in stream_events(client, body):
        for choice in event["choices"]:
            yield choice["delta"].get("content") or ""
