"""Who may use the server."""

import hashlib
import hmac
import ipaddress
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenloom.api.errors import HttpError
from tokenloom.api.protocols import PUBLIC_PATHS, protocol_for
from tokenloom.api.settings import ServerSettings
from tokenloom.errors import SetupError
from tokenloom.files import read_text


def _is_playground(path: str) -> bool:
    """Its files hold no data, so they need no key; the page asks for the key itself."""
    return path == "/" or path.startswith("/playground/")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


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

    def __init__(self, app: ASGIApp, keys: Sequence[str], settings: ServerSettings) -> None:
        self._settings = settings
        self._app = app
        self._digests = [_digest(key) for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        path = scope["path"]
        owner = self._owner(headers)
        if path in PUBLIC_PATHS or (owner is None and _is_playground(path)):
            error = None
        elif owner is None:
            message = "a valid API key is required, as `Authorization: Bearer KEY` or `x-api-key`"
            error = HttpError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
        else:
            error = None if self._digests else self._foreign_page(headers)
        if error is not None:
            return await protocol_for(path).error_response(error)(scope, receive, send)
        return await self._app({**scope, "owner": owner}, receive, send)

    def _foreign_page(self, headers: Headers) -> HttpError | None:
        """With no key, any web page could otherwise use the server: directly, or by DNS rebinding."""
        settings = self._settings
        host = headers.get("host", "")
        origin = headers.get("origin")
        if origin is not None and origin.partition("://")[2] != host and not {origin, "*"} & set(settings.cors_origins):
            return HttpError(
                403, "pages from other origins need --cors-origins, or an API key", code="origin_not_allowed"
            )
        try:
            name = urlsplit(f"//{host}").hostname or "localhost"
        except ValueError:
            name = host
        if is_loopback(settings.host) and not is_loopback(name) and name not in ("0.0.0.0", *settings.allowed_hosts):
            return HttpError(403, "this host name needs --allowed-hosts, or an API key", code="host_not_allowed")
        return None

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
