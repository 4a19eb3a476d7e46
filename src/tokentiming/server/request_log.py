"""Logs one line per request, with no client-supplied text, not even the raw path."""

import logging
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokentiming.server.jobs import Job

logger = logging.getLogger(__name__)

_POLLED_ROUTES = ("/health", "/metrics")


def log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)


class RequestLog:
    """ASGI middleware. A route handler stores its `Job` in the request's state."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time, status = time.perf_counter(), 500

        async def send_and_record_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, send_and_record_status)
        finally:
            route = getattr(scope.get("route"), "path", "(no route)")
            if scope["type"] == "http" and not (route in _POLLED_ROUTES and status == 200):
                logger.info(
                    "%s %s %d in %.2f s%s",
                    scope["method"],
                    route,
                    status,
                    time.perf_counter() - start_time,
                    _format_job_summary(scope.get("state", {}).get("job")),
                )


def _format_job_summary(job: Job | None) -> str:
    if not (job and job.requests):
        return ""
    stats = [request.context.stats for request in job.requests]
    prompt_tokens, cached_tokens, completion_tokens, target_passes = (
        sum(getattr(request_stats, name) for request_stats in stats)
        for name in ("prompt_tokens", "cached_tokens", "completion_tokens", "target_passes")
    )
    finish_reasons = ",".join(sorted({request.finish_reason for request in job.requests}))
    return (
        f" | prompt {prompt_tokens} tokens, {cached_tokens} cached, in {stats[0].ttft_s:.2f} s"
        f" | wrote {completion_tokens} in {target_passes + len(stats)} passes | {finish_reasons}"
    )
