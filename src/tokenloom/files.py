"""Reading the text files that people write: settings, keys, templates and a model's configs."""

import io
import json
import sys
from pathlib import Path
from typing import Any, TextIO

from tokenloom.errors import SetupError


def read_text(path: Path) -> str:
    """A text file as editors save it: UTF-8 or, with a byte-order mark, UTF-16; any line ending."""
    try:
        data = path.read_bytes()
        text = data.decode(_encoding(data))
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SetupError(f"{path} is not UTF-8 text") from None
    if "\0" in text:
        raise SetupError(f"{path} is not UTF-8 text")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def open_text(name: str) -> TextIO:
    """The same for a file that is read line by line; - is standard input. A stray byte spoils only its own line."""
    try:
        file = open(sys.stdin.fileno() if name == "-" else name, "rb", closefd=name != "-")  # noqa: SIM115
        encoding = _encoding(file.peek(2))
    except OSError as error:
        raise SetupError(f"cannot read {name}: {error.strerror}") from None
    return io.TextIOWrapper(file, encoding, errors="replace" if encoding == "utf-16" else "surrogateescape")


def _encoding(start: bytes) -> str:
    return "utf-16" if start[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"


def read_json_list(path: Path) -> list[dict[str, Any]]:
    """The JSON objects in a file that has a list of them."""
    value = _parse(path)
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise SetupError(f"{path} must hold a list of JSON objects")
    return value


def read_json(path: Path, required: bool = False) -> dict[str, Any]:
    """The JSON object in a file. A missing file is an empty object, unless it is `required`."""
    if not required and not path.exists():
        return {}
    value = _parse(path)
    if not isinstance(value, dict):
        raise SetupError(f"{path} must hold a JSON object")
    return value


def _parse(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not valid JSON: {error}") from None
