"""Reading and writing JSON bodies."""

import asyncio
import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn
from urllib.parse import quote

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from tokenloom.api.errors import HttpError
from tokenloom.errors import RequestError

_SURROGATE = re.compile("[\ud800-\udfff]")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_ITEMS_AT_ONCE = 64
_LONGEST_HEADER = 2000


def dump(value: Any) -> bytes:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), allow_nan=False)
    # Some clients split a stream at any character that Python's splitlines does.
    for character in "\x85\u2028\u2029":
        text = text.replace(character, f"\\u{ord(character):04x}")
    return text.encode(errors="replace")


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(dump(value), status, headers, "application/json")


async def large_json_response(make: Callable[[], Any], headers: Mapping[str, str]) -> Response:
    """Made on a thread and written in pieces, since one call to the encoder holds the GIL throughout."""
    return Response(await asyncio.to_thread(lambda: _dump_in_pieces(make())), 200, headers, "application/json")


def _dump_in_pieces(value: Any, depth: int = 6) -> bytes:
    if isinstance(value, list) and len(value) > _ITEMS_AT_ONCE:
        pieces = (dump(value[start : start + _ITEMS_AT_ONCE])[1:-1] for start in range(0, len(value), _ITEMS_AT_ONCE))
        return b"[" + b",".join(pieces) + b"]"
    if isinstance(value, list) and depth:
        return b"[" + b",".join(_dump_in_pieces(item, depth - 1) for item in value) + b"]"
    if isinstance(value, dict) and depth > 1:
        return (
            b"{" + b",".join(dump(key) + b":" + _dump_in_pieces(item, depth - 1) for key, item in value.items()) + b"}"
        )
    return dump(value)


async def receive_body(request: HttpRequest, most_bytes: int) -> bytes:
    too_large = HttpError(413, f"the body is larger than the limit of {most_bytes} bytes", code="body_too_large")
    stated = request.headers.get("content-length", "")
    if stated.isdecimal() and int(stated) > most_bytes:
        raise too_large
    if (encoding := request.headers.get("content-encoding", "identity")) != "identity":
        raise HttpError(415, f"the content encoding {encoding[:40]!r} is not supported; send plain JSON")
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > most_bytes:
            raise too_large
    return bytes(data)


def parse_body(data: bytes, deepest: int) -> dict[str, Any]:
    """Any content type, and any Unicode encoding that JSON allows, with or without a byte-order mark."""
    too_deep = RequestError(f"the body is nested more than {deepest} deep")
    try:
        text = data.decode(json.detect_encoding(data))
        value = json.loads(text, parse_constant=_refuse_constant, parse_float=_finite)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise RequestError("the body must be a JSON object")
    level: list[Any] = [value]
    for _ in range(deepest):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            break
    else:
        raise too_deep
    if _ESCAPED_SURROGATE.search(text):  # JavaScript writes half a pair when it cuts a string inside an emoji
        value = json.loads(_SURROGATE.sub("\ufffd", json.dumps(value, ensure_ascii=False)))
    return dict(value)


def ignored_header(names: Iterable[str]) -> dict[str, str]:
    listed = ",".join(quote(name[:200], safe="[]#/$~") for name in names)
    if len(listed) > _LONGEST_HEADER:
        listed = listed[:_LONGEST_HEADER].rpartition(",")[0] + ",..."
    return {"X-Ignored-Fields": listed} if listed else {}


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def _finite(text: str) -> float:
    if abs(value := float(text)) == float("inf"):
        raise ValueError(f"{text[:40]} is too large")
    return value
