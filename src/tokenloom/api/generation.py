"""Serves any generating route: one path from body to events, streamed or not."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable, Iterable

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.types import Receive, Scope, Send

from tokenloom.api.bodies import json_response, large_json_response
from tokenloom.api.errors import classify, error_body
from tokenloom.api.metrics import RequestMetrics
from tokenloom.api.service import Service
from tokenloom.api.wire import Json, ProtocolAdapter
from tokenloom.engine.input_processor import Prepared
from tokenloom.engine.model import Model
from tokenloom.engine.stream import EventStream
from tokenloom.options import Body

log = logging.getLogger(__name__)

AdapterFactory = Callable[[Body, Model, str], ProtocolAdapter]  # from a body, a model and the caller's identity

_KEEP_ALIVE_SECONDS = 10.0
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


class GenerationRoute:
    """A plain ASGI application, so that it sees a hang-up while it waits."""

    def __init__(self, service: Service, read: AdapterFactory) -> None:
        self._service = service
        self._read = read

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        timing = RequestMetrics(self._service.metrics, f"req_{secrets.token_hex(8)}", scope["path"])
        try:
            body = await self._service.read_body(HttpRequest(scope, receive))
            await until_hang_up(receive, self._answer(body, scope, receive, send, timing))
        except ClientDisconnect:
            pass
        except Exception as error:
            failure = classify(error)
            timing.status = failure.status
            headers = {**failure.headers, "X-Request-Id": timing.request_id}
            await json_response(error_body(failure, scope["path"]), failure.status, headers)(scope, receive, send)
        finally:
            timing.end()

    def _prepare(self, body: Body, model: Model, owner: str) -> tuple[ProtocolAdapter, Prepared, dict[str, str]]:
        adapter = self._read(body, model, owner)
        prepared = model.input_processor.prepare(adapter.inputs, adapter.options, owner, model.lora_id)
        adapter.prompt_tokens = prepared.prompt_tokens
        return adapter, prepared, self._service.ignored_headers(body, prepared.ignored)

    async def _answer(self, body: Body, scope: Scope, receive: Receive, send: Send, timing: RequestMetrics) -> None:
        async with self._service.model(body.take("model")) as model:
            await self._generate(body, model, scope, receive, send, timing)

    async def _generate(
        self, body: Body, model: Model, scope: Scope, receive: Receive, send: Send, timing: RequestMetrics
    ) -> None:
        adapter, prepared, headers = await asyncio.to_thread(self._prepare, body, model, scope["owner"])
        headers["X-Request-Id"] = timing.request_id
        timing.model = model.name
        stream = model.engine.submit(prepared.choices)
        del prepared  # a choice's memory goes when it finishes
        try:
            if adapter.streams:
                await _send_stream(stream, adapter, headers, send, timing)
                return
            async for events in stream:
                timing.see(events)
                for event in events:
                    adapter.take(event)
            response = await large_json_response(adapter.whole, headers)
            timing.status = 200
            await response(scope, receive, send)
        finally:
            stream.close()


async def _send_stream(
    stream: EventStream, adapter: ProtocolAdapter, headers: dict[str, str], send: Send, timing: RequestMetrics
) -> None:
    written = False

    async def write(chunks: Iterable[Json], ending: bytes | None = None) -> None:
        nonlocal written
        data = b"".join(map(adapter.frame, chunks)) + (ending or b"")
        if data or ending is not None:
            written = True
            await send({"type": "http.response.body", "body": data, "more_body": ending is None})

    async def keep_alive() -> None:
        nonlocal written
        while True:
            written = False
            await asyncio.sleep(_KEEP_ALIVE_SECONDS)
            if not written:
                await send({"type": "http.response.body", "body": b": keep-alive\n\n", "more_body": True})

    raw_headers = [(name.lower().encode(), value.encode()) for name, value in (headers | _STREAM_HEADERS).items()]
    await send({"type": "http.response.start", "status": 200, "headers": raw_headers})
    await write(adapter.opening())
    pinger = asyncio.create_task(keep_alive())
    try:
        async for events in stream:
            timing.see(events)
            await write([chunk for event in events for chunk in adapter.take(event)])
        last, timing.status = list(adapter.closing()), 200
    except Exception as error:
        failure = classify(error)
        last, timing.status = list(adapter.failure(failure)), failure.status
    finally:
        pinger.cancel()
    await write(last, adapter.end_of_stream)


async def until_hang_up(receive: Receive, work: Awaitable[None]) -> None:
    async def hang_up() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.ensure_future(work), asyncio.create_task(hang_up())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
    finally:
        watching.cancel()
        working.cancel()
    if working.done() and not working.cancelled():
        working.result()
