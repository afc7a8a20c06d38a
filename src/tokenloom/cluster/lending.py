"""Stored responses live in the gateway, so that they outlast any replica. A request takes along those that it names."""

import secrets
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from tokenloom.api.bodies import Json, dump
from tokenloom.api.errors import HttpError
from tokenloom.api.responses.store import ResponseStore, Stored, Turn, response_of, unknown_response


@dataclass(frozen=True)
class Put:
    """A new response, with what it adds to the conversation of its `previous_response_id`."""

    name: str
    response: bytes
    num_kept: int
    messages: bytes
    num_inputs: int


@dataclass(frozen=True)
class Delete:
    name: str


Change = Put | Delete


class Loan:
    """The gateway's side of one request. Making one may take long, as joining a conversation's turns does."""

    def __init__(self, store: ResponseStore, owner: str, path: str, body: Mapping[str, Any]) -> None:
        self.copies: dict[str, Stored] = {}  # for the replica
        self._store = store
        self._owner = owner
        self._previous: Turn | None = None  # held, since it may expire before the answer ends
        for name in set(_names_in(path, body)):
            with suppress(HttpError):  # the replica says that it is unknown
                stored = store.get(owner, name)
                self.copies[name] = replace(stored, turn=Turn(None, 0, dump(stored.turn.conversation())))
                if name == body.get("previous_response_id"):
                    self._previous = stored.turn

    def apply(self, change: Change) -> None:
        if isinstance(change, Put):
            turn = Turn(self._previous, change.num_kept, change.messages)
            self._store.put_json(self._owner, change.name, change.response, turn, change.num_inputs)
        else:
            with suppress(HttpError):
                self._store.get(self._owner, change.name, delete=True)


class BorrowedResponses:
    """A replica's store for one request. Its `changes` have to reach the gateway before the answer's end does."""

    def __init__(self, copies: Mapping[str, Stored], id_tag: str) -> None:
        self.changes: deque[Change] = deque()
        self._copies = copies
        self._id_tag = id_tag

    def new_id(self) -> str:
        return f"resp_{self._id_tag}{secrets.token_hex(16)}"

    def put(self, owner: str, response: Json, turn: Turn, num_inputs: int = 0) -> None:
        self.changes.append(Put(response["id"], dump(response), turn.num_kept, turn.messages, num_inputs))

    def get(self, owner: str, name: str, param: str | None = None, delete: bool = False) -> Stored:
        if name not in self._copies:
            raise unknown_response(name, param)
        if delete:
            self.changes.append(Delete(name))
        return self._copies[name]


def _names_in(path: str, body: Mapping[str, Any]) -> Iterator[str]:
    yield from path.split("/")[3:4]  # /v1/responses/{id}
    yield str(body.get("previous_response_id"))
    for item in body["input"] if isinstance(body.get("input"), list) else ():
        is_reference = isinstance(item, dict) and item.get("type") in ("item_reference", None)
        if is_reference and isinstance(item.get("id"), str):
            yield response_of(item["id"])
