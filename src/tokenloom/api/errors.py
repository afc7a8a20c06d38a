"""From an exception to a status and OpenAI's error object."""

import logging
from dataclasses import dataclass, field
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from tokenloom.errors import OverloadedError, RequestError, TokenloomError, forget_frames

log = logging.getLogger(__name__)

_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}


@dataclass
class HttpError(TokenloomError):
    """An error with its status. Each wire protocol writes it in a shape of its own."""

    status: int
    message: str
    param: str | None = None
    code: str | None = None
    headers: dict[str, str] = field(default_factory=dict)

    @property
    def type(self) -> str:
        return _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")


def classify(error: Exception) -> HttpError:
    """What to tell the client. The error gives up its traceback, which holds the request's memory."""
    failure = _as_http_error(error)
    forget_frames(error)
    failure.message = failure.message.encode(errors="replace").decode()  # it may quote a file's name, in any bytes
    return failure


def _as_http_error(error: Exception) -> HttpError:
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
    if isinstance(error, RecursionError):
        return HttpError(400, "the request is nested too deeply")
    if isinstance(error, TokenloomError):
        return HttpError(500, str(error))
    log.error("A request has failed", exc_info=error)
    return HttpError(500, f"internal error: {type(error).__name__}")


def openai_error(error: HttpError) -> dict[str, Any]:
    return {"error": {"message": error.message, "type": error.type, "param": error.param, "code": error.code}}
