"""A result's line. Nothing in it depends on the clock, on chance or on other lines, so every run writes the same."""

import hashlib
import itertools
import re
from collections.abc import Iterator
from typing import Any

from tokenloom.api.bodies import Json
from tokenloom.batch.requests import ID_PREFIX, Line

_RANDOM_ID = re.compile(r"([a-z]+[_-])[0-9a-f]{24,}")
_ZEROED = ("created", "created_at", "cached_tokens", "accepted_prediction_tokens", "rejected_prediction_tokens")
_WALKED = ("choices", "message", "tool_calls", "output", "usage")  # and not into what a request has had echoed


def seed_for(line: Line, base: object) -> int:
    """For a request that has none. Equal prompts under different ids still get different samples."""
    return int.from_bytes(hashlib.sha256(repr((base, line.custom_id)).encode()).digest()[:6], "big")


def unreadable(line: Line) -> Json:
    return _result(line, None, {"code": "invalid_line", "message": line.problem})


def answered(line: Line, status: int, body: Any, ignored: list[str]) -> Json:
    """`error` is set for any status but 200, so that one field tells whether a line has worked."""
    stem = line.id.removeprefix(ID_PREFIX)
    if isinstance(body, dict):
        body.pop("timings", None)
    _make_repeatable(body, (hashlib.sha256(f"{stem}{n}".encode()).hexdigest()[:24] for n in itertools.count()))
    response = {"status_code": status, "request_id": f"req_{stem}", "body": body}
    if ignored:
        response["ignored_fields"] = ignored
    if status == 200:
        return _result(line, response, None)
    cause = body["error"]
    return _result(line, response, {"code": cause["code"] or cause["type"], "message": cause["message"]})


def _result(line: Line, response: Json | None, error: Json | None) -> Json:
    return {"id": line.id, "custom_id": line.custom_id, "response": response, "error": error}


def _make_repeatable(value: Any, ids: Iterator[str]) -> None:
    for item in value if isinstance(value, list) else ():
        _make_repeatable(item, ids)
    for key, inner in value.items() if isinstance(value, dict) else ():
        if key in _ZEROED:
            value[key] = 0
        elif key in ("id", "call_id") and (found := _RANDOM_ID.match(str(inner))):
            value[key] = found[1] + next(ids)
        elif key in _WALKED or key.endswith("_tokens_details"):
            _make_repeatable(inner, ids)
