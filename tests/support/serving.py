"""Real servers on loopback: in a thread for any engine, or as a `tokentiming serve` process."""

import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import openai
import uvicorn

from tokentiming.server.app import create_app
from tokentiming.server.connections import configure_server

COMMAND = str(Path(sys.executable).with_name("tokentiming"))


def create_openai_client(url, api_key="none"):
    return openai.OpenAI(base_url=url, api_key=api_key, max_retries=0, timeout=60)


def get_route_url(client, route):
    return str(client.base_url.join(route))


@contextmanager
def serve_engine(engine, **settings):
    app = create_app(engine, "m", **settings)
    server = uvicorn.Server(configure_server(app))
    server.config.timeout_graceful_shutdown = 5
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        try:
            with create_openai_client(url, settings.get("api_key", "none")) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def run_serve_command(*arguments, env=None, program=(COMMAND,)):
    """Run `tokentiming serve` on a free port; yield the process and its URL."""
    command_line = [*program, "serve", "--port", "0", *map(str, arguments)]
    with subprocess.Popen(command_line, stderr=subprocess.PIPE, text=True, env=env) as process:
        try:
            log = ""
            while not (url := re.search(r"http://\S+/v1", log)):
                log += (line := process.stderr.readline())
                assert line, log
            yield process, url[0]
        finally:
            process.kill()


def wait_until(condition, timeout_seconds=20):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
