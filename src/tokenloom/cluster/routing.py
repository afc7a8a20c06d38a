"""Which replica gets a request."""

import hashlib
import itertools
import json
import re
from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Any

_REMEMBERED = 200_000
_PIECE = 256  # characters of a raw prompt in each hash
_MOST_PIECES = 512
_STORED_ID = re.compile(r"[a-z]+_r(\d{1,6})x")


def id_tag(replica: int) -> str:
    """A response's id says which replica wrote it, and so has its conversation in the prefix cache."""
    return f"r{replica}x"


def author_of(body: Mapping[str, Any]) -> int | None:
    """The replica that wrote the response which a request goes on from."""
    found = _STORED_ID.match(str(body.get("previous_response_id")))
    return int(found[1]) if found else None


def prefix_hashes(owner: str, body: Mapping[str, Any]) -> list[bytes]:
    """One for each longer prefix of the request's prompt."""
    content = body.get("messages") or body.get("input") or body.get("prompt") or []
    if isinstance(content, str) or (isinstance(content, list) and content and isinstance(content[0], int)):
        content = [content[start : start + _PIECE] for start in range(0, len(content), _PIECE)]
    head = [owner, *(body.get(name) for name in ("model", "cache_salt", "tools", "instructions"))]
    system = body.get("system")
    head += system[-1:] if isinstance(system, list) else [system]  # an earlier block may change with every request
    digest = hashlib.blake2b(json.dumps(head).encode(), digest_size=12)
    hashes = []
    for piece in content if isinstance(content, list) else ():
        digest.update(json.dumps(piece).encode())
        hashes.append(digest.digest())
    return hashes[:1] + hashes[1:][-_MOST_PIECES:]


class ReplicaRouter:
    """A conversation returns to its replica unless that has `slack` more open requests than the least busy."""

    def __init__(self, replicas: int, slack: int, by_prefix: bool) -> None:
        self.load = [0] * replicas
        self._slack = slack
        self._by_prefix = by_prefix
        self._turns = itertools.count()
        self._seen: OrderedDict[bytes, int] = OrderedDict()

    def pick(self, hashes: list[bytes], healthy: Collection[int]) -> int:
        turn = next(self._turns)
        order = sorted(healthy)
        order = order[turn % len(order) :] + order[: turn % len(order)]
        if not self._by_prefix:
            return order[0]
        chosen = min(order, key=self.load.__getitem__)
        known = [(depth, self._seen[mark]) for depth, mark in enumerate(hashes) if self._seen.get(mark) in healthy]
        if known:
            # A shared system message alone is soon cached everywhere, so it only breaks ties.
            depth, home = known[-1]
            slack = self._slack if depth > 0 or len(hashes) != 2 else 0
            chosen = home if self.load[home] <= self.load[chosen] + slack else chosen
        for mark in hashes:
            self._seen[mark] = chosen
            self._seen.move_to_end(mark)
        while len(self._seen) > _REMEMBERED:
            self._seen.popitem(last=False)
        return chosen
