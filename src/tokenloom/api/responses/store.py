"""Stored responses: in memory, bounded in bytes and age, and visible to their own key only."""

import secrets
import threading
import time
from collections import OrderedDict
from dataclasses import dataclass

from tokenloom.api.bodies import dump
from tokenloom.api.errors import HttpError
from tokenloom.api.wire import Json
from tokenloom.text.messages import Message


@dataclass(frozen=True)
class Stored:
    response: Json
    messages: list[Message]  # the conversation up to its end, without the instructions
    size: int
    expires: float


class ResponseStore:
    def __init__(self, most_bytes: int, seconds: float, id_tag: str = "") -> None:
        self._id_tag = id_tag
        self._most_bytes, self._seconds = most_bytes, seconds
        self._entries: OrderedDict[tuple[str, str], Stored] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def new_id(self) -> str:
        return f"resp_{self._id_tag}{secrets.token_hex(16)}"

    def put(self, owner: str, response: Json, messages: list[Message]) -> None:
        stored = Stored(response, messages, len(dump([response, messages])), time.monotonic() + self._seconds)
        if stored.size <= self._most_bytes:
            with self._lock:
                self._entries[owner, response["id"]] = stored
                self._bytes += stored.size
                self._prune()

    def get(self, owner: str, name: str, param: str | None = None, delete: bool = False) -> Stored:
        with self._lock:
            self._prune()
            if (owner, name) not in self._entries:
                message = f"the response {name[:80]!r} is unknown, has expired, or was not stored"
                raise HttpError(404, message, param, "previous_response_not_found" if param else "not_found")
            if delete:
                self._bytes -= self._entries[owner, name].size
            return self._entries.pop((owner, name)) if delete else self._entries[owner, name]

    def _prune(self) -> None:
        while self._entries and (
            self._bytes > self._most_bytes or next(iter(self._entries.values())).expires < time.monotonic()
        ):
            self._bytes -= self._entries.popitem(last=False)[1].size
