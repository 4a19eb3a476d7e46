"""Access control: API key, Origin and Host checks."""

import ipaddress
import re
import secrets
from collections.abc import Sequence
from urllib.parse import urlsplit

from fastapi import Request

from tokentiming.errors import InputError
from tokentiming.server.errors import ApiError


def is_loopback(host: str | None) -> bool:
    try:
        is_localhost = (host or "").removesuffix(".").rpartition(".")[2] == "localhost"
        return is_localhost or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


class AccessGuard:
    def __init__(self, api_key: str | None, allow_any_host: bool, origins: Sequence[str]) -> None:
        self._api_key, self._allow_any_host = api_key, allow_any_host
        self.origins = validate_origins(origins, bool(api_key))

    async def check_access(self, request: Request) -> None:
        origin = request.headers.get("origin", "")
        if self._api_key:
            if not _has_valid_key(request, self._api_key):
                raise ApiError(
                    "The API key is wrong or missing; send it as a Bearer token or x-api-key.",
                    status=401,
                    code="invalid_api_key",
                )
        elif request.method == "POST" and origin not in self.origins and _is_remote_origin(origin):
            # Without CORS a page cannot read the response, but it could still start a generation.
            raise ApiError(
                "This web page may not call the server; start it with --allow-origin.", status=403
            )
        elif not self._allow_any_host and _is_dns_rebinding(request):
            raise ApiError(
                "This server has no API key, so it answers only to localhost; call it by that "
                "name, or start it with --api-key or --allow-no-key.",
                status=403,
            )


def validate_origins(origins: Sequence[str], has_key: bool) -> list[str]:
    """Validate `origins`, and normalize them to the form of a browser's Origin header."""
    for origin in origins:
        if origin == "*" and not has_key:
            raise InputError("With the origin *, any web page could use the model; set an API key.")
        if not re.fullmatch(r"\*|[\w+.-]+://[^/*\s]+/?", origin):
            raise InputError(f"{origin!r} is not an origin; write it as https://example.com:8443.")
    return [origin.removesuffix("/").lower() for origin in origins]


def _has_valid_key(request: Request, api_key: str) -> bool:
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    candidates = bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")
    return any(
        secrets.compare_digest(candidate.strip().encode("latin-1"), api_key.encode())
        for candidate in candidates
    )


def _is_dns_rebinding(request: Request) -> bool:
    """Detect DNS rebinding: a page resolves its own host name to 127.0.0.1 to read responses."""
    address, _ = request.scope.get("server") or (None, None)
    try:
        host_name = urlsplit(f"//{request.headers.get('host', 'localhost')}").hostname
    except ValueError:
        host_name = None
    return is_loopback(address) and not is_loopback(host_name)


def _is_remote_origin(origin: str) -> bool:
    try:
        parts = urlsplit(origin)
    except ValueError:
        return True
    return origin == "null" or (parts.scheme.startswith("http") and not is_loopback(parts.hostname))
