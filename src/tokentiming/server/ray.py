"""The server as a Ray Serve application. Ray handles routing, scaling and restarts."""

import os
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel, PositiveInt
from ray import serve

from tokentiming.errors import InputError
from tokentiming.server import limits

API_KEY_VARIABLE = "TOKENTIMING_API_KEY"


class Arguments(BaseModel, extra="forbid"):
    """The `args` of the application in a Ray Serve config."""

    model: str
    draft: str | None = None
    served_model_name: str | None = None
    method: str = "tree"
    max_queue: PositiveInt = limits.DEFAULT_MAX_QUEUE
    allow_no_key: bool = False
    single_owner: bool = False
    allow_origins: list[str] = []
    engine: dict[str, Any] = {}  # additional arguments of `Engine`


class Replica:
    def __init__(self, arguments: Arguments) -> None:
        from tokentiming.engine.engine import Engine
        from tokentiming.server.app import create_app
        from tokentiming.server.request_log import log_to_stderr

        api_key = os.environ.get(API_KEY_VARIABLE, "").strip()
        # A replica cannot determine which address Ray listens on.
        if not api_key and not arguments.allow_no_key:
            raise InputError(f"No API key is set; set {API_KEY_VARIABLE}, or allow_no_key in args.")
        self._app = create_app(
            Engine(arguments.model, arguments.draft, **arguments.engine),
            arguments.served_model_name or arguments.model,
            api_key=api_key,
            method=arguments.method,
            max_queue=arguments.max_queue,
            single_owner=arguments.single_owner,
            allow_no_key=arguments.allow_no_key,
            allow_origins=arguments.allow_origins,
        )
        log_to_stderr()

    def check_health(self) -> None:
        if not self._app.state.worker.is_alive:
            raise RuntimeError("The engine has stopped.")

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app


def build(arguments: Arguments) -> Any:
    """The `import_path` of a Ray Serve config: `tokentiming.server.ray:build`."""
    # Ray's default of 5 concurrent requests would limit a replica's batch size.
    deployment_decorator = serve.deployment(
        name="TokenTiming",
        max_ongoing_requests=arguments.max_queue,
        max_queued_requests=arguments.max_queue,
    )
    return deployment_decorator(serve.ingress()(Replica)).bind(arguments)
