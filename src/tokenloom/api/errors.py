"""From an exception to a status and OpenAI's error object."""

import logging
from dataclasses import dataclass, field
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from tokenloom.errors import OverloadedError, RequestError, TokenloomError

log = logging.getLogger(__name__)

_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}


@dataclass
class HttpError(TokenloomError):
    status: int
    message: str
    param: str | None = None
    code: str | None = None
    headers: dict[str, str] = field(default_factory=dict)

    @property
    def type(self) -> str:
        return _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")


def classify(error: Exception) -> HttpError:
    if isinstance(error, HttpError):
        return error
    if isinstance(error, RequestError):
        return HttpError(400, str(error), error.param, error.code)
    if isinstance(error, OverloadedError):
        return HttpError(429, str(error), code="queue_full", headers={"Retry-After": "1"})
    if isinstance(error, HTTPException):
        return HttpError(error.status_code, error.detail, headers=dict(error.headers or {}))
    if isinstance(error, ClientDisconnect):
        return HttpError(400, "the body ended early")
    if isinstance(error, TokenloomError):
        return HttpError(500, str(error))
    log.error("A request has failed", exc_info=error)
    return HttpError(500, f"internal error: {type(error).__name__}")


def openai_error(error: HttpError) -> dict[str, Any]:
    return {"error": {"message": error.message, "type": error.type, "param": error.param, "code": error.code}}


def anthropic_error(error: HttpError) -> dict[str, Any]:
    kind = "request_too_large" if error.status == 413 else "api_error" if error.status >= 500 else error.type
    return {"type": "error", "error": {"type": kind, "message": error.message, "param": error.param}}


def error_body(error: HttpError, path: str) -> dict[str, Any]:
    return anthropic_error(error) if path.startswith("/v1/messages") else openai_error(error)
