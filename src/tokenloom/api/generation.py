"""Serves any generating route: one path from body to events, streamed or not."""

import asyncio
import itertools
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple, TypeVar

from starlette.types import Send

from tokenloom.api.bodies import Json, dump, send_bytes, send_json, send_stream_head
from tokenloom.api.coalescing import Coalescer
from tokenloom.api.errors import classify
from tokenloom.api.service import Call
from tokenloom.api.timings import LiveReports, Timings, prompt_progress, read_live_reports
from tokenloom.api.wire import AdapterFactory, Endpoint, ProtocolAdapter, WireProtocol
from tokenloom.engine.stream import EventStream, weight
from tokenloom.events import Finish, Progress, Report, Usage
from tokenloom.options import Body
from tokenloom.serving.input_processor import Prepared
from tokenloom.serving.model import Model
from tokenloom.serving.validation import check_list_lengths

T = TypeVar("T")

KEEP_ALIVE_SECONDS = 10.0
_HEAVY = 4096  # the `weight` of events that take some milliseconds to write, which is too long for the event loop


class _Submitted(NamedTuple):
    adapter: ProtocolAdapter
    reports: LiveReports
    stream: EventStream


async def generate(call: Call, protocol: WireProtocol, endpoint: Endpoint, send: Send) -> None:
    """An error that comes before the headers is raised. Cancelling it cancels the engine's work."""
    submitted = await _submit(call, endpoint)
    if not isinstance(submitted, _Submitted):
        call.metrics.status = 200
        await send_json(send, dump(submitted), call.headers)
        return
    adapter, reports, stream = submitted
    try:
        writer = _AnswerWriter(call, protocol, adapter, reports, send)
        if adapter.streams:
            await writer.send_stream(stream)
        else:
            await writer.send_whole(stream)
    finally:
        stream.close()


async def _submit(call: Call, endpoint: Endpoint) -> _Submitted | Json:
    """Once it returns, the body and the hold on the model are let go, however slowly the client then reads."""
    assert endpoint.adapter is not None, "only such an endpoint generates"
    body = await call.read_body()
    if endpoint.shortcut is not None and (answer := await endpoint.shortcut(call, body)) is not None:
        return answer
    async with call.model(body) as model:
        model.engine.check_capacity(1)
        adapter, reports, prepared = await call.in_thread(_prepare, call, endpoint.adapter, body, model)
        call.headers["X-System-Fingerprint"] = model.fingerprint
        call.metrics.choices_per_prompt = adapter.options.n
        prepared.request.reports_prompts = True  # for the log, if not for the client
        prepared.request.reports_every_step = reports.timings_per_token
        return _Submitted(adapter, reports, model.engine.submit(prepared.request))


def _prepare(
    call: Call, make_adapter: AdapterFactory, body: Body, model: Model
) -> tuple[ProtocolAdapter, LiveReports, Prepared]:
    check_list_lengths(body, model.settings)
    adapter = make_adapter(body, model, call)
    reports = read_live_reports(body, adapter.streams)
    unread = call.check_unread(body)
    prepared = model.prepare(adapter.inputs, adapter.options, call.owner)
    adapter.prompt_tokens = prepared.prompt_tokens
    call.report_ignored([*unread, *prepared.ignored])
    return adapter, reports, prepared


class _AnswerWriter:
    """Passes a request's events through its adapter to the client. Large ones are worked on in a thread."""

    def __init__(
        self, call: Call, protocol: WireProtocol, adapter: ProtocolAdapter, reports: LiveReports, send: Send
    ) -> None:
        self._call = call
        self._protocol = protocol
        self._adapter = adapter
        self._reports = reports
        self._send = send
        self._metrics = call.metrics
        self._coalescer = Coalescer()
        self._total_weight = 0
        self._num_unfinished = len(adapter.inputs) * adapter.options.n
        self._usage_so_far: dict[int, Usage] = {}  # by choice
        self._last_chunks: list[Json] = []  # held back, since one of them may be the very last
        self._chunk_numbers = itertools.count()
        self._writing = asyncio.Lock()  # from numbering a chunk to sending the last piece of it
        self._is_silent = True  # since the last keep-alive was due

    async def send_whole(self, stream: EventStream) -> None:
        async for events in stream:
            await self._take(events)
        data = await self._do(self._total_weight, self._whole)
        self._metrics.status = 200
        await send_json(self._send, data, self._call.headers)

    async def send_stream(self, stream: EventStream) -> None:
        framing = self._protocol.framing
        await send_stream_head(self._send, self._call.headers, framing.content_type)
        await self._write(self._frame(self._adapter.opening()))
        pinger = asyncio.create_task(self._keep_alive())
        try:
            async for events in stream:
                async with self._writing:
                    await self._write(await self._take(events))
            async with self._writing:
                pinger.cancel()
            last = await self._do(self._total_weight, self._closing)
            self._metrics.status = 200
        except Exception as error:
            failure = classify(error)
            last = self._frame([self._adapter.failure(failure) or self._protocol.error_chunk(failure)])
            self._metrics.fail(failure)
        finally:
            pinger.cancel()
        await send_bytes(self._send, last + framing.end, last=True)

    def _whole(self) -> bytes:
        whole = self._adapter.whole()
        return dump(self._with_timings(whole) if isinstance(whole, dict) else whole)

    def _closing(self) -> bytes:
        *chunks, last = [*self._last_chunks, *self._adapter.closing()]
        return self._frame([*chunks, self._with_timings(last)])

    def _with_timings(self, last: Json) -> Json:
        return last if self._adapter.has_own_timings else last | {"timings": self._metrics.timings.as_json()}

    async def _take(self, events: list[Report]) -> bytes:
        """Gives the events to the adapter. Returns their chunks, if the answer is streamed."""
        self._metrics.see(events)
        size = sum(map(weight, events))
        self._total_weight += size
        if any(isinstance(event, Finish) for event in events):  # some protocols repeat the whole answer at its end
            size = self._total_weight
        return await self._do(size, partial(self._chunks_for, events))

    def _chunks_for(self, events: list[Report]) -> bytes:
        if self._adapter.streams:
            return self._frame(chunk for event in events for chunk in self._streamed(event))
        for event in events:
            if not isinstance(event, Progress):
                for joined in self._coalescer.push(event):
                    self._adapter.take(joined)
        return b""

    def _streamed(self, event: Report) -> Iterable[Json]:
        if isinstance(event, Progress):
            self._usage_so_far[event.choice] = event.usage
            if event.prompt_tokens_done is None or not self._reports.prompt_progress:
                return ()
            return [self._adapter.empty_chunk(event.choice) | {"prompt_progress": prompt_progress(event)}]
        chunks = self._adapter.take(event)
        if self._reports.timings_per_token and event.choice in self._usage_so_far:
            timings = Timings.of({0: self._usage_so_far[event.choice]}).as_json()
            chunks = [{"timings": timings} | chunk for chunk in chunks]
        if isinstance(event, Finish):
            self._num_unfinished -= 1
            if not self._num_unfinished:
                self._last_chunks = list(chunks)
                return ()
        return chunks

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
                if self._is_silent and self._num_unfinished:
                    chunk = self._adapter.keep_alive()
                    await self._write(self._frame([chunk]) if chunk else self._protocol.framing.keep_alive)
