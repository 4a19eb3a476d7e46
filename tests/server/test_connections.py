"""Idle clients, and clients that never read, hold bounded resources for a bounded time."""

import json
import resource
import select
import signal
import socket
import sys
from contextlib import ExitStack, suppress
from unittest.mock import Mock

import httpx
import pytest
from uvicorn.server import ServerState

from tests.support import scripted
from tests.support.serving import get_route_url, run_serve_command, serve_engine, wait_until
from tests.support.tokenizers import train_tokenizer
from tokentiming.server import limits
from tokentiming.server.connections import configure_server

pytestmark = pytest.mark.slow

HEALTH_REQUEST = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
PARTIAL_BODY = (
    b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999999\r\n\r\n{"
)
LARGE_OUTPUT = {"prompt": "A", "max_tokens": 200, "logprobs": 20, "ignore_eos": True}
SMALL_OUTPUT = {"prompt": "A", "max_tokens": 1}


@pytest.fixture
def engine():
    return scripted.create_engine(scripted.create_random_backend(train_tokenizer(257)))


@pytest.fixture
def small_send_buffers(monkeypatch):
    """Accepted sockets inherit the listener's size. The default would absorb megabytes."""
    create_server = socket.create_server

    def create_small_server(address):
        listener = create_server(address)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        return listener

    monkeypatch.setattr(socket, "create_server", create_small_server)


def open_connection(port, data=b""):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(20)
    connection.connect(("127.0.0.1", port))
    connection.sendall(data)
    return connection


def encode_request(body):
    content = json.dumps(body)
    headers = f"Host: localhost\r\nConnection: close\r\nContent-Length: {len(content)}"
    return f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n{content}".encode()


def read_until_closed(connection):
    received = b""
    with suppress(ConnectionResetError):
        while data := connection.recv(4096):
            received += data
    return received


def post_small_request(client):
    return httpx.post(
        get_route_url(client, "completions"), json=SMALL_OUTPUT, timeout=20
    ).status_code


def wait_until_generated(client):
    metrics_url = get_route_url(client, "/metrics")
    wait_until(
        lambda: 'e2e_request_latency_seconds_count{model_name="m"} 1' in httpx.get(metrics_url).text
    )


def create_program(setup_code):
    """Return argv that runs the CLI on asyncio's event loop, as with the `serve` extra."""
    code = (
        "import resource, socket, sys; sys.modules['uvloop'] = None\n"
        "from tokentiming.cli import main, serve; from tokentiming.server import limits\n"
        f"{setup_code}\nmain.main()"
    )
    return sys.executable, "-c", code


@pytest.mark.parametrize("hard_limit", [1024, 4096])
def test_health_responds_with_more_idle_connections_than_the_open_file_limit(
    model_directories, hard_limit
):
    current_limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(current_limits[0], 2048), current_limits[1]))
    program = create_program(
        f"resource.setrlimit(resource.RLIMIT_NOFILE, (1024, {hard_limit}))\n"
        "limits.HEADER_TIMEOUT_SECONDS = 600"
    )
    with (
        run_serve_command("-m", model_directories[0], program=program) as (process, url),
        ExitStack() as stack,
    ):
        port = httpx.URL(url).port
        connections = [stack.enter_context(open_connection(port)) for _ in range(1030)]
        assert httpx.get(f"http://127.0.0.1:{port}/health", timeout=20).status_code == 200
        is_oldest_closed = bool(select.select(connections[:1], [], [], 0)[0])
        assert is_oldest_closed == (hard_limit == 1024)
        process.send_signal(signal.SIGTERM)
        assert process.wait(20) == 0
        assert process.stderr.read() == ""


@pytest.mark.parametrize("data", [b"", PARTIAL_BODY], ids=["no headers", "partial body"])
@pytest.mark.usefixtures("small_send_buffers")
def test_connection_limit_evicts_the_oldest_idle_connection(engine, monkeypatch, data):
    monkeypatch.setattr(limits, "MAX_CONNECTIONS", 3)
    monkeypatch.setattr(limits, "HEADER_TIMEOUT_SECONDS", 600)
    with serve_engine(engine) as client, ExitStack() as stack:
        port = client.base_url.port
        stream = stack.enter_context(
            open_connection(port, encode_request(LARGE_OUTPUT | {"stream": True}))
        )
        stream.recv(1)
        oldest, newer = (stack.enter_context(open_connection(port, data)) for _ in range(2))
        assert httpx.get(get_route_url(client, "/health")).status_code == 200
        assert read_until_closed(oldest) == b""
        assert not select.select([newer], [], [], 0)[0]
        assert b"[DONE]" in read_until_closed(stream)


@pytest.mark.parametrize(
    "data",
    [b"GET /", HEALTH_REQUEST + b"GET /", PARTIAL_BODY.replace(b"/v1", b"/missing")],
    ids=["first request", "second request", "body of a refused request"],
)
def test_header_timeout_closes_a_connection_that_sends_single_bytes(engine, monkeypatch, data):
    monkeypatch.setattr(limits, "HEADER_TIMEOUT_SECONDS", 0.2)
    with (
        serve_engine(engine) as client,
        open_connection(client.base_url.port, data) as connection,
        pytest.raises(ConnectionError),
    ):
        wait_until(lambda: connection.sendall(b"a"), timeout_seconds=8)


def test_oversized_headers_are_rejected(engine):
    data = b"GET /health HTTP/1.1\r\nName: ".ljust(limits.MAX_HEADER_BYTES + 1, b"a")
    with serve_engine(engine) as client, open_connection(client.base_url.port, data) as connection:
        assert read_until_closed(connection).startswith(b"HTTP/1.1 400")


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.usefixtures("small_send_buffers")
def test_unsent_response_occupies_its_queue_slot(engine, stream):
    request = encode_request(LARGE_OUTPUT | {"stream": stream})
    with serve_engine(engine, max_queue=1) as client:
        with open_connection(client.base_url.port, request) as connection:
            wait_until_generated(client)
            assert post_small_request(client) == 429
            read_until_closed(connection)
        assert post_small_request(client) == 200


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.usefixtures("small_send_buffers")
def test_write_timeout_aborts_the_connection_and_frees_its_queue_slot(engine, monkeypatch, stream):
    monkeypatch.setattr(limits, "WRITE_TIMEOUT_SECONDS", 0.1)
    request = encode_request(LARGE_OUTPUT | {"stream": stream})
    with (
        serve_engine(engine, max_queue=1) as client,
        open_connection(client.base_url.port, request) as connection,
    ):
        assert connection.recv(1)
        wait_until(lambda: post_small_request(client) == 200)
        assert b"speculation" not in read_until_closed(connection)  # the last field


@pytest.fixture
def protocol():
    """A connection on a mock event loop and transport, so that the test fires its timers."""
    config, loop, transport = configure_server(Mock()), Mock(), Mock()
    loop.create_task.side_effect = lambda coroutine: coroutine.close() or Mock()
    transport.get_extra_info.return_value = None
    protocol = config.http(config=config, server_state=ServerState(), app_state={}, _loop=loop)
    protocol.connection_made(transport)
    return protocol


def fire_latest_timer(protocol):
    _delay, callback = protocol.loop.call_later.call_args.args
    callback()


def test_header_timeout_does_not_close_a_running_request(protocol):
    protocol.data_received(HEALTH_REQUEST)
    fire_latest_timer(protocol)
    protocol.transport.close.assert_not_called()


def test_write_timeout_restarts_while_the_client_reads(protocol):
    protocol.transport.get_write_buffer_size.return_value = 1000
    protocol.pause_writing()
    for unsent_bytes, is_aborted in ((900, False), (800, False), (800, True)):
        protocol.transport.get_write_buffer_size.return_value = unsent_bytes
        fire_latest_timer(protocol)
        assert protocol.transport.abort.called == is_aborted


def test_sigterm_finishes_although_a_stream_is_never_read(model_directories):
    program = create_program(
        "limits.WRITE_TIMEOUT_SECONDS = 0.5; bind = serve._bind_socket\n"
        "def bind_with_small_buffer(*address):\n"
        "    (listener := bind(*address)).setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)\n"
        "    return listener\n"
        "serve._bind_socket = bind_with_small_buffer"
    )
    request = encode_request(LARGE_OUTPUT | {"stream": True, "max_tokens": 50})
    with (
        run_serve_command("-m", model_directories[0], program=program) as (process, url),
        open_connection(httpx.URL(url).port, request) as connection,
    ):
        assert connection.recv(1)
        process.send_signal(signal.SIGTERM)
        assert process.wait(20) == 0
        assert "Traceback" not in process.stderr.read()
