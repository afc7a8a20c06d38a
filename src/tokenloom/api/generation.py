"""Serves any generating route: one path from body to events, streamed or not."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from tokenloom.api.bodies import ignored_header, json_response, parse_body, receive_body
from tokenloom.api.errors import HttpError, classify, openai_error
from tokenloom.api.metrics import Metrics, Timing
from tokenloom.api.settings import ServerSettings
from tokenloom.api.wire import Exchange, Json
from tokenloom.engine.intake import Prepared
from tokenloom.engine.model import Model
from tokenloom.engine.stream import Stream
from tokenloom.events import RequestError
from tokenloom.options import Body

log = logging.getLogger(__name__)

_KEEP_ALIVE_SECONDS = 10.0
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


@dataclass(frozen=True)
class Service:
    settings: ServerSettings
    model: Model
    metrics: Metrics

    def model_for(self, name: Any) -> Model:
        if self.settings.strict and name not in (None, "", self.model.name):
            message = f"the model {str(name)[:200]!r} is not served here; {self.model.name!r} is"
            raise HttpError(404, message, "model", "model_not_found")
        return self.model

    def ignored_headers(self, body: Body, others: Iterable[str] = ()) -> dict[str, str]:
        unknown = body.ignored()
        if unknown and self.settings.strict:
            raise RequestError(f"unknown fields: {', '.join(unknown)[:500]}", unknown[0][:200], "unknown_parameter")
        return ignored_header([*unknown, *others])


class GenerationRoute:
    """A plain ASGI application, so that it sees a hang-up while it waits."""

    def __init__(
        self,
        service: Service,
        read: Callable[[Body, Model], Exchange],
        error: Callable[[HttpError], Json] = openai_error,
    ) -> None:
        self._service = service
        self._read = read
        self._error = error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        timing = Timing(self._service.metrics, f"req_{secrets.token_hex(8)}", scope["path"])
        try:
            data = await receive_body(Request(scope, receive), self._service.settings.max_body_size)
            await _until_hang_up(receive, self._answer(data, scope, receive, send, timing))
        except ClientDisconnect:
            pass
        except Exception as error:
            failure = classify(error)
            timing.status = failure.status
            headers = {**failure.headers, "X-Request-Id": timing.request_id}
            await json_response(self._error(failure), failure.status, headers)(scope, receive, send)
        finally:
            timing.end()

    def _prepare(self, data: bytes, owner: str) -> tuple[Model, Exchange, Prepared, dict[str, str]]:
        body = Body(parse_body(data, self._service.settings.max_json_depth))
        model = self._service.model_for(body.take("model"))
        exchange = self._read(body, model)
        prepared = model.intake.prepare(exchange.inputs, exchange.options, owner)
        return model, exchange, prepared, self._service.ignored_headers(body, prepared.ignored)

    async def _answer(self, data: bytes, scope: Scope, receive: Receive, send: Send, timing: Timing) -> None:
        model, exchange, prepared, headers = await asyncio.to_thread(self._prepare, data, scope["owner"])
        headers["X-Request-Id"] = timing.request_id
        timing.model = model.name
        stream = model.engine.submit(prepared.choices)
        del prepared  # a choice's memory goes when it finishes
        try:
            if exchange.streams:
                await _send_stream(stream, exchange, headers, send, timing)
                return
            async for events in stream:
                timing.see(events)
                for event in events:
                    exchange.take(event)
            response = json_response(exchange.whole(), 200, headers)
            timing.status = 200
            await response(scope, receive, send)
        finally:
            stream.close()


async def _send_stream(stream: Stream, exchange: Exchange, headers: dict[str, str], send: Send, timing: Timing) -> None:
    written = False

    async def write(chunks: Iterable[Json], ending: bytes | None = None) -> None:
        nonlocal written
        data = b"".join(map(exchange.frame, chunks)) + (ending or b"")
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
    await write(exchange.opening())
    pinger = asyncio.create_task(keep_alive())
    try:
        async for events in stream:
            timing.see(events)
            await write([chunk for event in events for chunk in exchange.take(event)])
        last, timing.status = list(exchange.closing()), 200
    except Exception as error:
        failure = classify(error)
        last, timing.status = list(exchange.failure(failure)), failure.status
    finally:
        pinger.cancel()
    await write(last, exchange.end_of_stream)


async def _until_hang_up(receive: Receive, work: Awaitable[None]) -> None:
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
