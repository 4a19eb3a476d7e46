"""The uvicorn server, extended with header and write timeouts and a connection limit."""

import asyncio
import sys
import time
from functools import partial
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from tokentiming.server import limits


def configure_server(app: ASGIApp) -> uvicorn.Config:
    """Return uvicorn's settings, and raise the process's limit on open files to fit them."""
    # Half of the descriptors remain for grammar processes, files and bursts of new connections.
    max_connections = _raise_descriptor_limit(2 * limits.MAX_CONNECTIONS) // 2
    return uvicorn.Config(
        app,
        http=cast(Any, partial(_BoundedProtocol, max_connections)),
        # asyncio accepts `backlog` connections per iteration, and eviction lags by 3 iterations.
        backlog=max_connections // 4,
        ws="none",
        log_level="warning",
        h11_max_incomplete_event_size=limits.MAX_HEADER_BYTES,
        timeout_graceful_shutdown=limits.SHUTDOWN_TIMEOUT_SECONDS,
    )


def _raise_descriptor_limit(descriptor_count: int) -> int:
    """Return how many of `descriptor_count` open files the process may have."""
    if sys.platform != "win32":
        import resource

        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        descriptor_count = min(descriptor_count, hard_limit)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, descriptor_count), hard_limit))
    return descriptor_count


class _BoundedProtocol(H11Protocol):
    """One connection. It extends the h11 protocol, which limits the size of headers."""

    _header_timer: asyncio.TimerHandle
    _write_timer: asyncio.TimerHandle | None = None
    _idle_since: float

    def __init__(self, max_connections: int, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._max_connections = max_connections

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # Any unsent byte then starts the write timer. `close()` waits for the last of them.
        transport.set_write_buffer_limits(high=0)
        self._start_header_timer()
        if len(self.connections) > self._max_connections:
            self._evict_idle_connection()

    def connection_lost(self, exc: Exception | None) -> None:
        self._header_timer.cancel()
        self._cancel_write_timer()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self._header_timer.cancel()
        self._start_header_timer()
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._start_write_timer()

    def resume_writing(self) -> None:
        self._cancel_write_timer()
        super().resume_writing()

    @property
    def _has_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    @property
    def _is_evictable(self) -> bool:
        """Whether the connection is open and is waiting for a request's headers or body."""
        return not self.transport.is_closing() and (not self._has_request or self.cycle.more_body)

    def _evict_idle_connection(self) -> None:
        """Abort the connection that has been idle longest, or this one if all others are busy."""
        connections = cast(set[_BoundedProtocol], self.connections)
        evictable = (connection for connection in connections if connection._is_evictable)
        longest_idle = min(evictable, key=lambda connection: connection._idle_since, default=self)
        longest_idle.transport.abort()

    def _start_header_timer(self) -> None:
        def close_if_idle() -> None:
            if not self._has_request:
                self.transport.close()

        self._idle_since = time.perf_counter()
        self._header_timer = self.loop.call_later(limits.HEADER_TIMEOUT_SECONDS, close_if_idle)

    def _start_write_timer(self) -> None:
        unsent_bytes = self.transport.get_write_buffer_size()

        def abort_if_stalled() -> None:
            if self.transport.get_write_buffer_size() < unsent_bytes:
                self._start_write_timer()
            else:
                self.transport.abort()

        self._write_timer = self.loop.call_later(limits.WRITE_TIMEOUT_SECONDS, abort_if_stalled)

    def _cancel_write_timer(self) -> None:
        if self._write_timer:
            self._write_timer.cancel()
