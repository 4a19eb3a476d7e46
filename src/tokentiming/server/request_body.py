"""Reads request bodies and prepares their requests, so that a large body blocks no other."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

from fastapi import Request
from starlette.requests import ClientDisconnect

from tokentiming.server import limits
from tokentiming.server.errors import ApiError
from tokentiming.server.jobs import Job


class BodyReader:
    def __init__(self, max_queue: int) -> None:
        # Bodies over `SMALL_BODY_BYTES`, by `id`.
        self._large_bodies: dict[int, bytearray] = {}
        # One thread per queue slot, so a small body never waits for another's grammar compilation.
        self._small_body_executor = ThreadPoolExecutor(max_queue)
        self._large_body_executor = ThreadPoolExecutor(limits.MAX_CONCURRENT_LARGE_BODIES)

    @asynccontextmanager
    async def receive_body(self, request: Request) -> AsyncIterator[bytearray]:
        """Yield the body. A large body counts toward `BYTES_IN_FLIGHT` until the context exits."""
        body = bytearray()
        try:
            await self._read_body(request, body)
            # Strip the UTF-8 BOM that Windows editors add.
            yield body.removeprefix(b"\xef\xbb\xbf")
        finally:
            self._large_bodies.pop(id(body), None)

    async def prepare_choices[Choice](
        self, job: Job, create_choices: Callable[[], Iterable[Choice]], body_bytes: int
    ) -> list[Choice]:
        """Run `create_choices` in a thread, and abort if `job` is cancelled."""

        def collect_choices() -> list[Choice]:
            choices = []
            job.raise_if_cancelled()
            for choice in create_choices():
                choices.append(choice)
                job.raise_if_cancelled()
            return choices

        executor = (
            self._small_body_executor
            if body_bytes <= limits.SMALL_BODY_BYTES
            else self._large_body_executor
        )
        choices = await asyncio.get_running_loop().run_in_executor(executor, collect_choices)
        job.raise_if_cancelled()
        return choices

    async def _read_body(self, request: Request, body: bytearray) -> None:
        _check_body_size(int(request.headers.get("content-length", 0)))
        try:
            async with asyncio.timeout(limits.BODY_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    _check_body_size(len(body))
                    if len(body) > limits.SMALL_BODY_BYTES:
                        self._track_large_body(body)
        except TimeoutError as error:
            raise ApiError(f"The body took over {limits.BODY_SECONDS} s.", status=408) from error
        except ClientDisconnect as error:
            raise ApiError("The body was broken off.") from error

    def _track_large_body(self, body: bytearray) -> None:
        self._large_bodies[id(body)] = body
        if sum(map(len, self._large_bodies.values())) > limits.BYTES_IN_FLIGHT:
            raise ApiError(
                "Too many large bodies are on their way in; try again shortly.",
                status=429,
                code="rate_limit_exceeded",
            )


def _check_body_size(byte_count: int) -> None:
    if byte_count > limits.MAX_BODY_BYTES:
        raise ApiError(f"The body is over {limits.MAX_BODY_BYTES} bytes; shorten it.", status=413)
