"""Serves any generating route: one path from body to events, streamed or not."""

import asyncio
import itertools
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

from starlette.types import Send

from tokenloom.api.bodies import Json, dump, send_bytes, send_head, send_json
from tokenloom.api.coalescing import Coalescer
from tokenloom.api.errors import classify
from tokenloom.api.metrics import RequestMetrics
from tokenloom.api.service import Call
from tokenloom.api.wire import AdapterFactory, ProtocolAdapter, WireProtocol
from tokenloom.engine.stream import EventStream, weight
from tokenloom.events import Event, Finish
from tokenloom.options import Body
from tokenloom.serving.input_processor import Prepared
from tokenloom.serving.model import Model
from tokenloom.serving.validation import check_list_lengths

T = TypeVar("T")

KEEP_ALIVE_SECONDS = 10.0
_HEAVY = 4096  # the `weight` of events that take some milliseconds to write, which is too long for the event loop
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


async def generate(
    call: Call, protocol: WireProtocol, make_adapter: AdapterFactory, send: Send, metrics: RequestMetrics
) -> None:
    """An error that comes before the headers is raised. Cancelling it cancels the engine's work."""
    adapter, stream = await _submit(call, make_adapter, metrics)
    try:
        writer = _AnswerWriter(call, protocol, adapter, send, metrics)
        if adapter.streams:
            await writer.send_stream(stream)
        else:
            await writer.send_whole(stream)
    finally:
        stream.close()


async def _submit(
    call: Call, make_adapter: AdapterFactory, metrics: RequestMetrics
) -> tuple[ProtocolAdapter, EventStream]:
    """Once it returns, the body and the hold on the model are let go, however slowly the client then reads."""
    body = await call.read_body()
    async with call.model(body) as model:
        metrics.model = model.name
        model.engine.check_capacity(1)
        adapter, prepared = await call.in_thread(_prepare, call, make_adapter, body, model)
        call.headers |= {"X-Request-Id": metrics.request_id, "X-System-Fingerprint": model.fingerprint}
        return adapter, model.engine.submit(prepared.request)


def _prepare(call: Call, make_adapter: AdapterFactory, body: Body, model: Model) -> tuple[ProtocolAdapter, Prepared]:
    check_list_lengths(body, model.settings)
    adapter = make_adapter(body, model, call)
    unread = call.check_unread(body)
    prepared = model.prepare(adapter.inputs, adapter.options, call.owner)
    adapter.prompt_tokens = prepared.prompt_tokens
    call.report_ignored([*unread, *prepared.ignored])
    return adapter, prepared


class _AnswerWriter:
    """Passes a request's events through its adapter to the client. Large ones are worked on in a thread."""

    def __init__(
        self, call: Call, protocol: WireProtocol, adapter: ProtocolAdapter, send: Send, metrics: RequestMetrics
    ) -> None:
        self._call = call
        self._protocol = protocol
        self._adapter = adapter
        self._send = send
        self._metrics = metrics
        self._coalescer = Coalescer()
        self._total_weight = 0
        self._chunk_numbers = itertools.count()
        self._writing = asyncio.Lock()  # from numbering a chunk to sending the last piece of it
        self._is_silent = True  # since the last keep-alive was due

    async def send_whole(self, stream: EventStream) -> None:
        async for events in stream:
            await self._take(events)
        data = await self._do(self._total_weight, lambda: dump(self._adapter.whole()))
        self._metrics.status = 200
        await send_json(self._send, data, self._call.headers)

    async def send_stream(self, stream: EventStream) -> None:
        framing = self._protocol.framing
        await send_head(self._send, self._call.headers | _STREAM_HEADERS | {"Content-Type": framing.content_type})
        await self._write(self._frame(self._adapter.opening()))
        pinger = asyncio.create_task(self._keep_alive())
        try:
            async for events in stream:
                async with self._writing:
                    await self._write(await self._take(events))
            async with self._writing:
                pinger.cancel()
            last = await self._do(self._total_weight, lambda: self._frame(self._adapter.closing()))
            self._metrics.status = 200
        except Exception as error:
            failure = classify(error)
            last = self._frame([self._adapter.failure(failure) or self._protocol.error_chunk(failure)])
            self._metrics.status = failure.status
        finally:
            pinger.cancel()
        await send_bytes(self._send, last + framing.end, last=True)

    async def _take(self, events: list[Event]) -> bytes:
        """Gives the events to the adapter. Returns their chunks, if the answer is streamed."""
        self._metrics.see(events)
        size = sum(map(weight, events))
        self._total_weight += size
        if any(isinstance(event, Finish) for event in events):  # some protocols repeat the whole answer at its end
            size = self._total_weight
        return await self._do(size, partial(self._chunks_for, events))

    def _chunks_for(self, events: list[Event]) -> bytes:
        if self._adapter.streams:
            return self._frame(chunk for event in events for chunk in self._adapter.take(event))
        for event in events:
            for joined in self._coalescer.push(event):
                self._adapter.take(joined)
        return b""

    def _frame(self, chunks: Iterable[Json]) -> bytes:
        return b"".join(self._protocol.framing.frame(chunk, next(self._chunk_numbers)) for chunk in chunks)

    async def _do(self, size: int, work: Callable[[], T]) -> T:
        return await self._call.in_writer_thread(work) if size > _HEAVY else work()

    async def _write(self, data: bytes) -> None:
        if data:
            self._is_silent = False
            await send_bytes(self._send, data, last=False)

    async def _keep_alive(self) -> None:
        while True:
            self._is_silent = True
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            async with self._writing:
                if self._is_silent:
                    chunk = self._adapter.keep_alive()
                    await self._write(self._frame([chunk]) if chunk else self._protocol.framing.keep_alive)
