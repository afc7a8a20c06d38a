"""Talking to a server that is already running."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import httpx2
from pydantic import Field

from tokenloom.errors import RequestError, SetupError
from tokenloom.serving.settings import Secret, Settings

_CONNECT_SECONDS = 5.0


class RemoteSettings(Settings):
    """They have the server's own names, so its config file and its environment do for a client too."""

    url: str | None = None
    """The address of a running server. Default: this machine, at --port."""
    port: int = Field(default=8000, ge=0, le=65535)
    """Its port, if there is no --url."""
    api_key: Annotated[list[str], Secret()] = Field(default_factory=list)
    """Its key, if it wants one."""
    admin_key: Annotated[list[str], Secret()] = Field(default_factory=list)
    """An admin's key, which is sent in the place of that."""

    @property
    def address(self) -> str:
        url = self.url or f"127.0.0.1:{self.port}"
        return (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")

    def client(self) -> httpx2.AsyncClient:
        """It waits for as long as an answer takes. A proxy from the environment is not for this machine."""
        key = next(iter(self.admin_key + self.api_key), "").strip()
        if not (key.isascii() and key.isprintable()):
            raise SetupError("an API key is printable ASCII")
        with reaching(self.address):
            if not 0 <= (httpx2.URL(self.address).port or 0) <= 65535:
                raise httpx2.InvalidURL("there is no such port")
            return httpx2.AsyncClient(
                base_url=self.address,
                headers={"Authorization": f"Bearer {key}"} if key else {},
                timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS),
                trust_env=httpx2.URL(self.address).host not in ("127.0.0.1", "localhost", "::1"),
            )


class UnreachableError(SetupError):
    """No server answers at an address."""


@contextmanager
def reaching(address: object) -> Iterator[None]:
    try:
        yield
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise UnreachableError(f"cannot reach a server at {address}: {error or type(error).__name__}") from None


async def check_status(response: httpx2.Response) -> None:
    """Raises the server's own message, in OpenAI's shape or Ollama's."""
    if response.is_success:
        return
    await response.aread()
    try:
        error = response.json()["error"]
        message = error if isinstance(error, str) else error["message"]
    except (ValueError, LookupError, TypeError):  # as from a proxy
        message = f"the server answered {response.status_code} {response.reason_phrase}"
    raise RequestError(f"{message}{'; give it with --api-key' if response.status_code == 401 else ''}")
