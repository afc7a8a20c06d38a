"""Parsing the JSON that a client sends: a body, or a document inside one of its strings."""

import json
import math
import re
from typing import Any, NoReturn

import msgspec

from tokenloom import cancellation

_SURROGATE = re.compile("[\ud800-\udfff]")


def parse_json(data: bytes, max_depth: int = 256, max_values: int = 2_000_000) -> Any:
    """Any Unicode encoding that JSON allows, with or without a byte-order mark.

    The result has only finite numbers and valid text, and is shallow enough to walk by recursion. Otherwise it raises
    a ValueError, whose message goes on from the name of what was parsed.
    """
    # The parser holds the GIL throughout, and makes an object of each value, so they are counted first. Each one
    # follows one of these marks. Those inside strings count too, but no text with millions of them fits a context.
    if data.count(b",") + data.count(b"[") + data.count(b"{") > max_values:
        raise ValueError(f"has more than {max_values} values (counted as commas and opening brackets)")
    try:
        value = json.loads(data, parse_constant=_refuse_constant, parse_float=_finite)
    except RecursionError:
        raise ValueError(f"is nested more than {max_depth} deep") from None
    except ValueError as error:
        raise ValueError(f"is not valid JSON: {error}") from None
    if _is_deeper(value, max_depth):
        raise ValueError(f"is nested more than {max_depth} deep")
    try:
        msgspec.json.encode(value)
    except UnicodeEncodeError:  # JavaScript writes half a surrogate pair when it cuts a string inside an emoji
        return json.loads(_SURROGATE.sub("\ufffd", json.dumps(value, ensure_ascii=False)))
    return value


def _is_deeper(value: Any, depth: int) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(depth):
        if not level:
            break
        cancellation.check()
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        level = [child for child in children if type(child) in (dict, list)]
    return bool(level)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def _finite(text: str) -> float:
    value = float(text)
    if math.isinf(value):
        raise ValueError(f"{text[:40]} is too large")
    return value
