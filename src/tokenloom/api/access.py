"""Who may use the server."""

import hashlib
import hmac
from collections.abc import Sequence
from pathlib import Path

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenloom.api.bodies import json_response
from tokenloom.api.errors import HttpError, openai_error
from tokenloom.api.settings import ServerSettings
from tokenloom.events import SetupError
from tokenloom.models.folder import read_text

PUBLIC_PATHS = frozenset(["/health"])  # every other path needs a key


def read_keys(settings: ServerSettings) -> list[str]:
    keys = [key.strip() for key in settings.api_key]
    if settings.api_key_file is not None:
        lines = [line.strip() for line in read_text(Path(settings.api_key_file).expanduser()).split("\n")]
        found = [line for line in lines if line and not line.startswith("#")]
        if not found:
            raise SetupError(f"{settings.api_key_file} holds no key")
        keys += found
    if not all(key and key.isascii() and key.isprintable() and " " not in key for key in keys):
        raise SetupError("an API key must be printable ASCII with no spaces, and cannot be empty")
    return keys


class Access:
    """Puts the caller's identity in `scope["owner"]`: a digest of the key, so the key itself goes no further."""

    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        self._digests = [_digest(key) for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        owner = self._owner(Headers(scope=scope))
        if owner is None and scope["path"] not in PUBLIC_PATHS:
            error = HttpError(
                401, "a valid API key is required, as `Authorization: Bearer KEY`", code="invalid_api_key"
            )
            return await json_response(openai_error(error), 401, {"WWW-Authenticate": "Bearer"})(scope, receive, send)
        return await self._app({**scope, "owner": owner}, receive, send)

    def _owner(self, headers: Headers) -> str | None:
        if not self._digests:
            return ""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = [
            _digest(key) for key in (bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        ]
        matches = [known for digest in offered for known in self._digests if hmac.compare_digest(digest, known)]
        return matches[0] if matches else None


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()
