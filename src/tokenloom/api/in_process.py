"""The server's routes with no socket, for the commands that load a model themselves."""

import asyncio
from collections.abc import AsyncIterator

import httpx2
from starlette.types import ASGIApp, Message

from tokenloom.api.app import create_app
from tokenloom.api.keys import Keys
from tokenloom.api.settings import ServerSettings
from tokenloom.serving.registry import ModelRegistry


def local_client(registry: ModelRegistry, settings: ServerSettings) -> httpx2.AsyncClient:
    """Use it on one event loop, which becomes the registry's."""
    transport = _StreamingTransport(create_app(registry, settings, Keys()))
    return httpx2.AsyncClient(transport=transport, base_url="http://localhost", trust_env=False)


class _StreamingTransport(httpx2.AsyncBaseTransport):
    """httpx2's own transport for ASGI gives nothing until the answer is whole, and cannot hang up."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        scope = {
            "type": "http",
            "method": request.method,
            "path": request.url.path,
            "query_string": request.url.query,
            "headers": [(name.lower(), value) for name, value in request.headers.raw],
        }
        body = _Body(self._app, scope, await request.aread())
        try:
            head = await body.next_message()
        except BaseException:
            await body.aclose()
            raise
        return httpx2.Response(head["status"], headers=head["headers"], stream=body)


class _Body(httpx2.AsyncByteStream):
    def __init__(self, app: ASGIApp, scope: Message, data: bytes) -> None:
        self._inbox: asyncio.Queue[Message] = asyncio.Queue()
        self._outbox: asyncio.Queue[Message] = asyncio.Queue()
        self._inbox.put_nowait({"type": "http.request", "body": data})
        self._task = asyncio.ensure_future(app(scope, self._inbox.get, self._outbox.put))
        self._task.add_done_callback(lambda task: self._outbox.put_nowait({}))

    async def next_message(self) -> Message:
        """Empty after the last. It raises what the application has raised."""
        if not (message := await self._outbox.get()):
            self._task.result()
        return message

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while message := await self.next_message():
            yield message.get("body", b"")

    async def aclose(self) -> None:
        self._inbox.put_nowait({"type": "http.disconnect"})
        await asyncio.wait([self._task])
