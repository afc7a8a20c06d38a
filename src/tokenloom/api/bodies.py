"""Reading and writing the bodies of requests and responses."""

import asyncio
import itertools
from collections.abc import Awaitable, Iterable, Mapping
from typing import Any
from urllib.parse import quote, unquote

import msgspec
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Receive, Send

from tokenloom.api.errors import HttpError
from tokenloom.api.settings import ServerSettings
from tokenloom.errors import RequestError
from tokenloom.options.json_text import parse_json

Json = dict[str, Any]

_LONGEST_HEADER = 2000
_BYTES_AT_ONCE = 1 << 16


def dump(value: Any) -> bytes:
    return msgspec.json.encode(value)


def frozen(value: Any) -> msgspec.Raw:
    """A value as its JSON, which `dump` copies as it is. Logprobs take a tenth of the memory that way."""
    return msgspec.Raw(dump(value))


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(dump(value), status, headers, "application/json")


async def send_head(send: Send, headers: Mapping[str, str]) -> None:
    encoded = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": 200, "headers": encoded})


async def send_stream_head(send: Send, headers: Mapping[str, str], content_type: str) -> None:
    """It asks proxies to pass each chunk on at once."""
    await send_head(
        send, {**headers, "Cache-Control": "no-cache", "X-Accel-Buffering": "no", "Content-Type": content_type}
    )


async def send_bytes(send: Send, data: bytes, last: bool) -> None:
    """In pieces, so that the socket's buffer never holds a copy of a large body, and other requests get their turns."""
    start = 0
    while len(data) - start > _BYTES_AT_ONCE:
        await send({"type": "http.response.body", "body": data[start : start + _BYTES_AT_ONCE], "more_body": True})
        await asyncio.sleep(0)
        start += _BYTES_AT_ONCE
    await send({"type": "http.response.body", "body": data[start:], "more_body": not last})


async def send_json(send: Send, data: bytes, headers: Mapping[str, str]) -> None:
    await send_head(send, {**headers, "Content-Type": "application/json", "Content-Length": str(len(data))})
    await send_bytes(send, data, last=True)


async def receive_body(request: HttpRequest, settings: ServerSettings) -> bytes:
    stated = request.headers.get("content-length", "")
    if stated.isdecimal():
        _check_size(int(stated), settings)
    if (encoding := request.headers.get("content-encoding", "identity")) != "identity":
        raise HttpError(415, f"the content encoding {encoding[:40]!r} is not supported; send plain JSON")
    data = bytearray()
    try:
        async with asyncio.timeout(settings.max_stall_seconds) as timeout:
            async for chunk in request.stream():
                timeout.reschedule(asyncio.get_running_loop().time() + settings.max_stall_seconds)
                data += chunk
                _check_size(len(data), settings)
    except TimeoutError:
        message = f"no more of the body came for {settings.max_stall_seconds} seconds"
        raise HttpError(408, message, headers={"Connection": "close"}) from None
    return bytes(data)


def parse_body(data: bytes, settings: ServerSettings) -> Json:
    """The content type is not looked at, since curl's default is a form's."""
    try:
        value = parse_json(data, settings.max_json_depth, settings.max_json_values)
    except ValueError as error:
        raise RequestError(f"the body {error}") from None
    if not isinstance(value, dict):
        raise RequestError("the body must be a JSON object")
    return value


async def until_hang_up(receive: Receive, work: Awaitable[None]) -> None:
    """Runs `work`, and cancels it if the client goes. The request's body has to have been read."""

    async def hang_up() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working = asyncio.ensure_future(work)
    watching = asyncio.create_task(hang_up())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
    finally:
        watching.cancel()
        working.cancel()
    if working.done() and not working.cancelled():
        working.result()


def ignored_header(names: Iterable[str]) -> dict[str, str]:
    most = _LONGEST_HEADER // 2 + 1  # each takes at least a character and a comma
    listed = ",".join(quote(name[:200], safe="[]#/$~") for name in itertools.islice(names, most))
    if len(listed) > _LONGEST_HEADER:
        listed = listed[:_LONGEST_HEADER].rpartition(",")[0] + ",..."
    return {"X-Ignored-Fields": listed} if listed else {}


def ignored_names(headers: Mapping[str, str]) -> list[str]:
    """Reads what `ignored_header` has written."""
    return [unquote(name) for name in headers.get("X-Ignored-Fields", "").split(",") if name]


def _check_size(size: int, settings: ServerSettings) -> None:
    if size > settings.max_body_size:
        message = f"the body is larger than the limit of {settings.max_body_size} bytes"
        raise HttpError(413, message, code="body_too_large")
