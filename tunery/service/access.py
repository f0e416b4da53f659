"""Who may call, and how much they may send."""

import ipaddress
import secrets
from collections.abc import Mapping
from enum import StrEnum
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tunery.core.errors import brief
from tunery.core.problems import Problem
from tunery.job_request import MAX_REQUEST_BYTES
from tunery.service.errors import error_response

OPEN_PATHS = ("/", "/healthz", "/docs", "/openapi.json", "/dashboard/access")
OPEN_FOLDER = "/dashboard/static/"


class Rights(StrEnum):
    NONE = "none"
    READ = "read"
    WRITE = "write"


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _is_local_url(url: str) -> bool:
    try:
        return is_loopback(urlsplit(url).hostname)
    except ValueError:
        return False


def _matches(given: str, token: str | None) -> bool:
    return token is not None and secrets.compare_digest(given.strip().encode(), token.encode())


def _too_large(limit: int) -> str:
    return f"the body is larger than the limit of {limit >> 20:,} MiB"


class Gate:
    """Asks for the token if there is one. Otherwise it keeps web pages from using a browser on
    this machine to reach the service, directly or by rebinding their name to loopback."""

    def __init__(
        self,
        app: ASGIApp,
        token: str | None,
        read_token: str | None,
        body_limits: Mapping[str, int],
    ) -> None:
        """`body_limits` holds the paths that take more than the usual, as do those below them."""
        self._body_limits = body_limits
        self._app = app
        self._token = token
        self._read_token = read_token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        root = "/".join(scope.get("path", "").split("/")[:3])
        received, limit = 0, self._body_limits.get(root, MAX_REQUEST_BYTES)

        async def counting() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > limit:
                raise HTTPException(413, _too_large(limit))
            return message

        refusal = self._refusal(scope, limit) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, counting, send)

    def _rights(self, authorization: str) -> Rights:
        if self._token is None:
            return Rights.WRITE
        scheme, _, token = authorization.partition(" ")
        writes, reads = (_matches(token, each) for each in (self._token, self._read_token))
        if scheme.lower() != "bearer" or not (writes or reads):
            return Rights.NONE
        return Rights.WRITE if writes else Rights.READ

    def _refusal(self, scope: Scope, limit: int) -> Response | None:
        headers = Headers(scope=scope)
        rights = self._rights(headers.get("Authorization", ""))
        scope.setdefault("state", {}).update(rights=rights, has_token=self._token is not None)
        if self._token is None:
            for name, prefix in (("Host", "//"), ("Origin", "")):
                if name in headers and not _is_local_url(prefix + headers[name]):
                    cause = (
                        f"{brief(headers[name])} is not this machine; set TUNERY_TOKEN to allow it"
                    )
                    return error_response(403, [Problem(field=name, cause=cause)])
        elif scope["path"] not in OPEN_PATHS and not scope["path"].startswith(OPEN_FOLDER):
            if rights == Rights.NONE:
                problem = Problem(
                    field="Authorization", cause="send 'Bearer' and the server's token"
                )
                return error_response(401, [problem], {"WWW-Authenticate": "Bearer"})
            if rights == Rights.READ and scope["method"] not in ("GET", "HEAD"):
                return error_response(
                    403, [Problem(field="Authorization", cause="this token may only read")]
                )
        if int(headers.get("Content-Length", 0)) > limit:
            return error_response(413, [Problem(field="body", cause=_too_large(limit))])
        return None
