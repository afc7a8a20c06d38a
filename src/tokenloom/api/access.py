"""Who may use the server."""

import ipaddress
import re
from dataclasses import replace
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenloom.api.errors import HttpError
from tokenloom.api.keys import Caller, Keys
from tokenloom.api.protocols import PUBLIC_PATHS, protocol_for
from tokenloom.api.request_metrics import log_refusal
from tokenloom.api.settings import ServerSettings

_EXPOSED_HEADERS = ["X-Ignored-Fields", "X-Request-Id", "X-System-Fingerprint", "Retry-After"]
# Ollama lets in pages that this machine serves, and desktop applications. Its clients count on that.
_OLLAMA_ORIGINS = r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?|(app|tauri|vscode-webview|vscode-file)://.*"
_DOCKER_HOST = "host.docker.internal"


def _is_playground(path: str) -> bool:
    """Its files hold no data, so they need no key; the page asks for the key itself."""
    return path == "/" or path.startswith("/playground/")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


class Access:
    """An application behind the checks of keys and origins. It gets a `Caller` in `scope["caller"]`.

    Any thread may replace `keys`, and the next request is checked against the new ones.
    """

    def __init__(self, app: ASGIApp, keys: Keys, settings: ServerSettings) -> None:
        self.keys = keys
        self._settings = settings
        self._app = app
        self._entrance: ASGIApp = self._check
        if settings.cors_origins or settings.ollama:
            self._entrance = CORSMiddleware(
                self._check,
                settings.cors_origins,
                allow_methods=["*"],
                allow_headers=["*"],
                allow_origin_regex=_OLLAMA_ORIGINS if settings.ollama else None,
                expose_headers=_EXPOSED_HEADERS,
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._entrance if scope["type"] == "http" else self._app)(scope, receive, send)

    async def _check(self, scope: Scope, receive: Receive, send: Send) -> None:
        keys = self.keys
        headers = Headers(scope=scope)
        path = scope["path"]
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        caller = keys.caller_for([bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")])
        if caller is not None or path in PUBLIC_PATHS or (keys.is_required and _is_playground(path)):
            error = None
        elif not keys.is_required:
            error = self._foreign_origin(headers) or self._foreign_host(headers)
        else:
            message = "a valid API key is required, as `Authorization: Bearer KEY` or `x-api-key`"
            error = HttpError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
            if scope["method"] == "OPTIONS":  # a browser's preflight never has the key, so that is not what is wrong
                error = self._foreign_origin(headers) or error
        if error is not None:
            log_refusal(path, error)
            return await protocol_for(path).error_response(error)(scope, receive, send)
        caller = replace(caller or Caller(), is_admin=self._settings.allow_admin or bool(caller and caller.is_admin))
        return await self._app({**scope, "caller": caller, "needs_key": keys.is_required}, receive, send)

    def _foreign_origin(self, headers: Headers) -> HttpError | None:
        """With no key, any web page could otherwise use the server."""
        origin = headers.get("origin")
        if origin is None or origin.partition("://")[2] == headers.get("host"):
            return None
        if {origin, "*"} & set(self._settings.cors_origins):
            return None
        if self._settings.ollama and re.fullmatch(_OLLAMA_ORIGINS, origin):
            return None
        return HttpError(403, f"a page from {origin[:100]} needs --cors-origins", code="origin_not_allowed")

    def _foreign_host(self, headers: Headers) -> HttpError | None:
        """The same, for a page that has had its own name lead here: DNS rebinding."""
        settings = self._settings
        host = headers.get("host", "")
        try:
            name = urlsplit(f"//{host}").hostname or "localhost"
        except ValueError:
            name = host
        allowed = ["0.0.0.0", *settings.allowed_hosts, *([_DOCKER_HOST] if settings.ollama else [])]
        if is_loopback(settings.host) and not is_loopback(name) and name not in allowed:
            return HttpError(403, "this host name needs --allowed-hosts, or an API key", code="host_not_allowed")
        return None
