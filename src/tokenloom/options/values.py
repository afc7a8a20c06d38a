"""The loose shapes in which clients send an option's value."""

import contextlib
import re
from typing import Any

from pydantic import BeforeValidator

from tokenloom.options.json_text import parse_json

LONGEST_STRING = 4096  # characters in a stop, a banned string or a biased text
_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,18}")
_LARGEST_BIAS = 1e6  # certain enough, and far from overflow


def _strings(value: Any) -> Any:
    if isinstance(value, str):
        value = [value]
    return [item for item in value if item != ""] if isinstance(value, list | tuple) else value


def _token_ids(value: Any) -> Any:
    return [part for part in value.split(",") if part.strip()] if isinstance(value, str) else value


def _json_text(value: Any) -> Any:
    if isinstance(value, str) and value.startswith("["):
        with contextlib.suppress(ValueError):
            return parse_json(value.encode())
    return value


def _biases(value: Any) -> Any:
    if isinstance(value, dict):
        value = [(int(key) if _WHOLE_NUMBER.fullmatch(str(key)) else key, bias) for key, bias in value.items()]
    if not isinstance(value, list | tuple) or not all(isinstance(p, list | tuple) and len(p) == 2 for p in value):
        raise ValueError("should be an object or a list of [token, bias] pairs")
    if any(isinstance(token, str) and len(token) > LONGEST_STRING for token, _ in value):
        raise ValueError(f"a text should have at most {LONGEST_STRING} characters")
    return [(token, _bias(bias)) for token, bias in value]


def _bias(value: Any) -> float | None:
    if value is False or value == float("-inf"):
        return None
    if isinstance(value, bool) or not isinstance(value, int | float) or value != value:
        raise ValueError("a bias should be a number or false")
    return max(-_LARGEST_BIAS, min(value, _LARGEST_BIAS))


def _prediction(value: Any) -> Any:
    content = value.get("content") if isinstance(value, dict) else value
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        return "".join(part["text"] for part in content)
    return content


STRINGS = BeforeValidator(_strings)
TOKEN_IDS = BeforeValidator(_token_ids)
JSON_TEXT = BeforeValidator(_json_text)
BIASES = BeforeValidator(_biases)
PREDICTION = BeforeValidator(_prediction)
NONE_FOR_MINUS_ONE = BeforeValidator(lambda value: 0 if value == -1 else value)
LOGPROBS_MODE = BeforeValidator(lambda value: value.removesuffix("_logprobs") if isinstance(value, str) else value)
