"""The FastAPI application and its routing tables."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from tokentiming.engine.engine import Engine
from tokentiming.errors import InputError
from tokentiming.server import limits
from tokentiming.server.apis import completions, tokens
from tokentiming.server.apis.chat_completions import ChatCompletionBody, ChatCompletionReply
from tokentiming.server.apis.messages_body import MessagesBody
from tokentiming.server.apis.messages_reply import MessagesReply
from tokentiming.server.apis.responses_body import ResponsesBody
from tokentiming.server.apis.responses_reply import ResponsesReply
from tokentiming.server.errors import ApiError
from tokentiming.server.guards import AccessGuard
from tokentiming.server.planning import RequestPlanner
from tokentiming.server.request_log import RequestLog
from tokentiming.server.service import Service, track_response
from tokentiming.server.worker import Worker

# path: (body type, function that prepares the choices, reply type)
_GENERATION_ROUTES: dict[str, tuple[Any, Any, Any]] = {
    "/v1/completions": (
        completions.CompletionBody,
        completions.prepare_completion_choices,
        completions.CompletionReply,
    ),
    "/v1/chat/completions": (ChatCompletionBody, RequestPlanner.prepare_turns, ChatCompletionReply),
    "/v1/responses": (ResponsesBody, RequestPlanner.prepare_turns, ResponsesReply),
    "/v1/messages": (MessagesBody, RequestPlanner.prepare_turns, MessagesReply),
}
# path: (body type, function that computes the result)
_TOKENIZATION_ROUTES: dict[str, tuple[Any, Any]] = {
    "/tokenize": (tokens.TokenizeBody, tokens.tokenize_body),
    "/detokenize": (tokens.DetokenizeBody, tokens.detokenize_body),
    "/v1/responses/input_tokens": (ResponsesBody, tokens.count_input_tokens),
    "/v1/messages/count_tokens": (MessagesBody, tokens.count_input_tokens),
}


def create_app(
    engine: Engine,
    name: str,
    *,
    api_key: str | None = None,
    method: str = "tree",
    max_queue: int = limits.DEFAULT_MAX_QUEUE,
    single_owner: bool = False,
    allow_no_key: bool = False,
    allow_origins: Sequence[str] = (),
) -> FastAPI:
    """Create an ASGI app that serves `engine` as model `name`. Other parameters match `serve`."""
    guard = AccessGuard(api_key, allow_no_key, allow_origins)
    # Warm up, so that an invalid configuration fails at start-up and no client waits for kernel
    # compilation.
    engine.generate([0], max_tokens=4, method=method, cache_sharing="none")
    planner, worker = RequestPlanner(engine, method, single_owner), Worker(engine, name, max_queue)
    service = Service(worker, name, planner, max_queue)

    routes = APIRouter(dependencies=[Depends(guard.check_access), Depends(track_response)])
    for table, handler in (
        (_GENERATION_ROUTES, service.handle_generation),
        (_TOKENIZATION_ROUTES, service.handle_tokenization),
    ):
        for path, handler_arguments in table.items():
            routes.post(path)(_create_endpoint(partial(handler, *handler_arguments)))
    routes.get("/v1/models")(service.models)
    routes.get("/v1/models/{name:path}")(service.model)
    routes.get("/tokenizer_info")(service.tokenizer_info)
    routes.get("/metrics")(service.metrics)
    app = FastAPI(openapi_url=None, lifespan=service.lifespan)
    app.state.worker = worker
    app.include_router(routes)
    app.get("/health")(service.health)
    for exception_type in (ApiError, InputError, ValidationError, HTTPException, Exception):
        app.add_exception_handler(exception_type, service.handle_error)
    if guard.origins:
        app.add_middleware(CORSMiddleware, guard.origins, ["GET", "POST"], allow_headers=["*"])
    app.add_middleware(RequestLog)
    return app


def _create_endpoint(handler: Callable[[Request], Awaitable[Response]]) -> Any:
    """Wrap `handler`, because FastAPI would treat a partial's parameters as query parameters."""

    async def endpoint(request: Request) -> Response:
        return await handler(request)

    return endpoint
