"""Stored responses: in memory, bounded in bytes and age, and visible to their own key only."""

import json
import secrets
import threading
import time
from collections import Counter, OrderedDict
from dataclasses import dataclass
from typing import Protocol

from tokenloom.api.bodies import Json, dump
from tokenloom.api.errors import HttpError
from tokenloom.chat.messages import Message


@dataclass(eq=False, slots=True)
class Turn:
    """What one response adds to its conversation. A chain of responses shares its earlier turns, and pays once."""

    previous: "Turn | None"
    num_kept: int  # of the earlier messages; the last may have been added to, and is then among this turn's own
    messages: bytes  # as JSON
    holders: int = 0  # stored responses and later turns; it counts against the limit while it has any

    def conversation(self) -> list[Message]:
        """All the messages up to this turn's end, without the instructions."""
        chain = []
        turn: Turn | None = self
        while turn is not None:
            chain.append(turn)
            turn = turn.previous
        messages: list[Message] = []
        for each in reversed(chain):
            messages[each.num_kept :] = json.loads(each.messages)
        return messages


@dataclass(frozen=True, slots=True)
class Stored:
    """A response, as JSON, and the conversation that led to it."""

    response: bytes
    turn: Turn
    num_inputs: int  # of the conversation's messages; the rest are its output
    expires: float


def item_id(prefix: str, response_id: str, place: int | str) -> str:
    """It holds its response's id, so a reference to it needs no index."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{place}"


def response_of(item: str) -> str:
    return "resp_" + item.partition("_")[2].partition("_")[0]


def unknown_response(name: str, param: str | None) -> HttpError:
    message = f"the response {name[:80]!r} is unknown, has expired, or was not stored"
    return HttpError(404, message, param, "previous_response_not_found" if param else "not_found")


class Responses(Protocol):
    """What a request needs of a store. Any thread may use it."""

    def new_id(self) -> str: ...

    def put(self, owner: str, response: Json, turn: Turn, num_inputs: int = 0) -> None: ...

    def get(self, owner: str, name: str, param: str | None = None, delete: bool = False) -> Stored:
        """Raises a 404, about the field `param`, unless this owner has such a response."""


class ResponseStore:
    """Any thread may use it. When it is full, the key that holds the most loses its oldest response."""

    def __init__(self, max_bytes: int, max_seconds: float) -> None:
        self._max_bytes = max_bytes
        self._max_seconds = max_seconds
        self._entries: dict[str, OrderedDict[str, Stored]] = {}  # for each owner, by id, the oldest first
        self._bytes: Counter[str] = Counter()  # for each owner
        self._lock = threading.Lock()

    def new_id(self) -> str:
        return f"resp_{secrets.token_hex(16)}"

    def put(self, owner: str, response: Json, turn: Turn, num_inputs: int = 0) -> None:
        self.put_json(owner, response["id"], dump(response), turn, num_inputs)

    def put_json(self, owner: str, name: str, response: bytes, turn: Turn, num_inputs: int) -> None:
        stored = Stored(response, turn, num_inputs, time.monotonic() + self._max_seconds)
        if len(stored.response) + len(turn.messages) > self._max_bytes:
            return
        with self._lock:
            self._entries.setdefault(owner, OrderedDict())[name] = stored
            self._bytes[owner] += len(stored.response) + _hold(turn)
            self._prune()

    def get(self, owner: str, name: str, param: str | None = None, delete: bool = False) -> Stored:
        with self._lock:
            self._prune()
            stored = self._entries.get(owner, OrderedDict()).get(name)
            if stored is None:
                raise unknown_response(name, param)
            if delete:
                self._remove(owner, name)
            return stored

    def _prune(self) -> None:
        now = time.monotonic()
        for owner, entries in self._entries.items():
            while entries and next(iter(entries.values())).expires < now:
                self._remove(owner, next(iter(entries)))
        while self._bytes.total() > self._max_bytes:
            ((owner, _),) = self._bytes.most_common(1)
            self._remove(owner, next(iter(self._entries[owner])))

    def _remove(self, owner: str, name: str) -> None:
        stored = self._entries[owner].pop(name)
        self._bytes[owner] -= len(stored.response) + _let_go(stored.turn)


def _hold(turn: Turn | None) -> int:
    """Returns the bytes of the turns that nobody held before."""
    size = 0
    while turn is not None:
        turn.holders += 1
        if turn.holders > 1:
            break
        size += len(turn.messages)
        turn = turn.previous
    return size


def _let_go(turn: Turn | None) -> int:
    """Returns the bytes of the turns that nobody holds any more."""
    size = 0
    while turn is not None:
        turn.holders -= 1
        if turn.holders > 0:
            break
        size += len(turn.messages)
        turn = turn.previous
    return size
