"""Reading a batch's lines."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tokenloom.api.bodies import Json
from tokenloom.options.json_text import parse_json
from tokenloom.suggestions import did_you_mean

ID_PREFIX = "batch_req_v1_"  # a file is resumed by its ids, so another way of making them needs another version
GENERATING = ("/v1/chat/completions", "/v1/completions", "/v1/responses")
_FIELDS = ("custom_id", "method", "url", "body")
_URLS = (*GENERATING, "/v1/embeddings", "/v1/rerank")


@dataclass(frozen=True)
class Line:
    """One request, or what is wrong with a line that should have been one."""

    number: int  # in the file, from 1
    id: str  # of its result: a hash of the job, of its place among the lines that are not blank, and of its contents
    custom_id: object = None
    url: str = ""
    body: Json | None = None
    problem: str = ""
    ignored: tuple[str, ...] = ()  # its fields beside the body that mean nothing


def filled_lines(texts: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Those that are not blank, each with its number in the file."""
    for number, text in enumerate(texts, 1):
        if text := text.strip().lstrip("\ufeff").strip():  # files that were joined keep each one's byte-order mark
            yield number, text


def read_lines(texts: Iterable[str], job: str) -> Iterator[Line]:
    """`job` is whatever else decides the answers. Blank lines are passed over, and the rest never raise."""
    seen: set[str] = set()
    for place, (number, text) in enumerate(filled_lines(texts), 1):
        try:
            request, problem = parse_json(text.encode(errors="surrogateescape")), ""
        except ValueError as error:
            advice = "; each request has to be on one line, with no list around them" if text in "[{" else ""
            request, problem = None, f"the line {error}{advice}"
        digest = hashlib.sha256(json.dumps([job, place, text if problem else request]).encode()).hexdigest()
        fields = request if isinstance(request, dict) else {}
        problem = problem or _problem(request, seen)
        url, body = ("", None) if problem else (_url(fields), fields["body"])
        ignored = tuple(name for name in fields if name not in _FIELDS)
        yield Line(number, ID_PREFIX + digest[:24], fields.get("custom_id"), url, body, problem, ignored)


def _url(request: Json) -> str:
    url = re.sub(r"^https?://[^/]*", "", str(request.get("url") or ""))
    return url if url.startswith("/v1/") else f"/v1/{url.removeprefix('v1/').removeprefix('/')}"


def _problem(request: object, seen: set[str]) -> str:
    if not isinstance(request, dict):
        return "the line must be a JSON object, with custom_id, method, url and body"
    custom_id = request.get("custom_id")
    if type(custom_id) not in (str, int) or custom_id == "":
        return "custom_id is required, and must be a string"
    if str(custom_id) in seen:
        return "an earlier line has the same custom_id"
    seen.add(str(custom_id))
    if str(request.get("method") or "POST").upper() != "POST":
        return "method must be POST"
    if _url(request) not in _URLS:
        return f"url must be one of {', '.join(_URLS)}{did_you_mean(_url(request), _URLS)}"
    if not isinstance(request.get("body"), dict):
        return "body is required, and must be an object"
    return "body.stream: a batch cannot stream" if request["body"].get("stream") else ""
