"""The route handlers."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic import BaseModel
from starlette.types import Receive, Scope, Send

from tokentiming.chat.formats import Json
from tokentiming.server.bodies import Body
from tokentiming.server.errors import ApiError
from tokentiming.server.jobs import Job
from tokentiming.server.planning import RequestPlanner
from tokentiming.server.replies import HasRequest, Reply
from tokentiming.server.request_body import BodyReader
from tokentiming.server.worker import Worker


class Service:
    def __init__(
        self, worker: Worker, model_name: str, planner: RequestPlanner, max_queue: int
    ) -> None:
        self._worker, self._model_name = worker, model_name
        self._planner, self._body_reader = planner, BodyReader(max_queue)
        self._model_card = _build_model_card(model_name, worker.engine.max_context)
        self._disconnect_watchers: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def lifespan(self, _app: FastAPI) -> AsyncIterator[None]:
        yield
        await asyncio.to_thread(self._worker.stop_thread)

    async def handle_generation[BodyType: Body, Choice: HasRequest](
        self,
        body_type: type[BodyType],
        prepare_choices: Callable[[RequestPlanner, BodyType], Iterable[Choice]],
        create_reply: Callable[[BodyType, str, Sequence[Choice]], Reply[Choice]],
        request: Request,
    ) -> Response:
        body, job, choices = await self._prepare_job(request, body_type, prepare_choices)
        self._worker.start_job(job, [choice.request for choice in choices])
        reply = create_reply(body, self._model_name, choices)
        if body.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(reply.stream_events(job), 200, headers, "text/event-stream")
        return _create_json_response(await reply.collect_response(job))

    async def handle_tokenization[BodyType: BaseModel](
        self,
        body_type: type[BodyType],
        compute_result: Callable[[RequestPlanner, BodyType], Json],
        request: Request,
    ) -> Response:
        """Handle a request that needs no forward pass. The same limits apply as for generation."""

        def prepare_responses(planner: RequestPlanner, body: BodyType) -> list[Response]:
            return [_create_json_response(compute_result(planner, body))]

        _, job, (response,) = await self._prepare_job(request, body_type, prepare_responses)
        job.is_finished = True
        return response

    async def models(self) -> Response:
        return _create_json_response(
            {
                "object": "list",
                "data": [self._model_card],
                "has_more": False,
                "first_id": self._model_name,
                "last_id": self._model_name,
            }
        )

    async def model(self, name: str) -> Response:
        """One model is served, under any name."""
        return _create_json_response(self._model_card)

    async def tokenizer_info(self) -> Response:
        tokenizer = self._worker.engine.target.tokenizer
        return _create_json_response(
            tokenizer.special_tokens_map | {"chat_template": tokenizer.chat_template}
        )

    async def metrics(self) -> Response:
        return Response(
            generate_latest(self._worker.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4
        )

    async def health(self) -> Response:
        is_alive = self._worker.is_alive
        return _create_json_response(
            {"status": "ok" if is_alive else "stopped"}, status_code=200 if is_alive else 503
        )

    async def handle_error(self, request: Request, cause: Exception) -> Response:
        error = ApiError.from_exception(cause)
        self._worker.metrics.record_error(error.status)
        is_anthropic_route = "/v1/messages" in request.scope["path"]
        body = error.anthropic_body if is_anthropic_route else error.body
        return _create_json_response(body, status_code=error.status, headers=error.headers)

    async def _prepare_job[BodyType: BaseModel, Item](
        self,
        request: Request,
        body_type: type[BodyType],
        prepare_items: Callable[[RequestPlanner, BodyType], Iterable[Item]],
    ) -> tuple[BodyType, Job, list[Item]]:
        async with self._body_reader.receive_body(request) as raw_body:
            body = body_type.model_validate_json(raw_body)
            job = self._worker.admit_job(body.choice_count if isinstance(body, Body) else 1)
            request.state.job = job
            try:
                await self._watch_disconnect(request, job)
                task = partial(prepare_items, self._planner, body)
                return body, job, await self._body_reader.prepare_choices(job, task, len(raw_body))
            except BaseException:
                job.is_finished = True
                raise

    async def _watch_disconnect(self, request: Request, job: Job) -> None:
        watcher = asyncio.create_task(_cancel_on_disconnect(request, job))
        self._disconnect_watchers.add(watcher)
        watcher.add_done_callback(self._disconnect_watchers.discard)
        # Let the watcher run, to detect an earlier disconnect immediately.
        await asyncio.sleep(0)


def _build_model_card(name: str, max_context: int) -> Json:
    """Return the model's description with the fields of OpenAI, vLLM and Anthropic."""
    now = datetime.now(UTC).replace(microsecond=0)
    return {
        "id": name,
        "object": "model",
        "created": int(now.timestamp()),
        "owned_by": "tokentiming",
        "max_model_len": max_context,
        "max_input_tokens": max_context,
        "type": "model",
        "display_name": name,
        "created_at": now.isoformat(),
        "lifecycle": "active",
    }


async def track_response(request: Request) -> AsyncIterator[None]:
    """A FastAPI dependency. It resumes after the response has been sent or has failed."""
    try:
        yield
    finally:
        if job := getattr(request.state, "job", None):
            job.is_response_closed = True


async def _cancel_on_disconnect(request: Request, job: Job) -> None:
    """ASGI also reports a disconnect after a complete response, so this always terminates."""
    try:
        while (await request.receive())["type"] != "http.disconnect":
            pass
    finally:
        job.cancel_requests()


class _DrainedResponse(Response):
    """Returns only after the transport has sent the body: each `send` awaits the previous one."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send(
            {"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers}
        )
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        await send({"type": "http.response.body", "body": b""})


def _create_json_response(content: Json, **response_options: Any) -> Response:
    """Escape to ASCII, because a model's tool call may contain an unpaired surrogate."""
    return _DrainedResponse(json.dumps(content), media_type="application/json", **response_options)
