"""Converts exceptions to OpenAI and Anthropic error bodies."""

import logging
from typing import Any

from pydantic import ValidationError
from starlette.exceptions import HTTPException

from tokentiming.errors import (
    InputError,
    PromptTooLongError,
    SchemaViolationError,
    UnsupportedError,
)

logger = logging.getLogger(__name__)

_OPENAI_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "api_error",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    @classmethod
    def from_exception(cls, error: BaseException) -> "ApiError":
        match error:
            case ApiError():
                return error
            case ValidationError():
                return _convert_validation_error(error)
            # LiteLLM and agents detect this error by the text of `prefix`.
            case PromptTooLongError():
                prefix = f"This model's maximum context length is {error.limit} tokens."
                return cls(f"{prefix} {error}", code="context_length_exceeded")
            case UnsupportedError():
                return cls(str(error), error.name, code="unsupported_parameter")
            case SchemaViolationError():
                return cls(str(error), code="schema_violation")
            case InputError():
                return cls(str(error))
            case HTTPException():
                return cls(error.detail, status=error.status_code)
        logger.error("A request failed.", exc_info=error)
        return cls(f"The request failed with {type(error).__name__}; see the log.", status=500)

    @property
    def headers(self) -> dict[str, str]:
        return _HEADERS.get(self.status, {})

    @property
    def body(self) -> dict[str, Any]:
        return {
            "error": {
                "message": str(self),
                "type": _OPENAI_TYPES.get(self.status, "invalid_request_error"),
                "param": self.param,
                "code": self.code,
            }
        }

    @property
    def anthropic_body(self) -> dict[str, Any]:
        error: dict[str, Any] = {
            "type": _ANTHROPIC_TYPES.get(self.status, "invalid_request_error"),
            "message": str(self),
        }
        # On this error code, the SDK's tool runner falls back to sending the full history.
        if self.param == "thread":
            error["details"] = {"error_code": "thread_unsupported_request"}
        return {"type": "error", "error": error}


def _convert_validation_error(error: ValidationError) -> ApiError:
    """Report the first invalid field. In a union, the deepest error is the intended variant's."""
    details = error.errors()
    first_field_details = [
        detail for detail in details if detail["loc"][:1] == details[0]["loc"][:1]
    ]
    detail = max(first_field_details, key=lambda detail: len(detail["loc"]))
    components = [
        str(component)
        for component in detail["loc"]
        if "[" not in str(component) and component != "str"
    ]
    param = ".".join(components)[:200] or None
    return ApiError(f"{param or 'The body'}: {detail['msg']}.", param)
