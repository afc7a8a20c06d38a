"""The names of the prefix cache's files. Each is a hash of all that decides what the file holds."""

import hashlib
from array import array
from collections.abc import Hashable

from tokenloom.engine.token_list import TokenList


class PageNames:
    """For one sequence. A page's hash is that of the page before it and its own tokens, so it covers the whole prefix.

    The chain starts from the model's identity and the sequence's scope. Ask only about tokens that are going to stay.
    """

    def __init__(self, identity: str, scope: Hashable, tokens: TokenList, page_tokens: int) -> None:
        self._tokens = tokens
        self._page_tokens = page_tokens
        self._chain = [hashlib.sha256(ascii((identity, scope)).encode()).digest()]

    def page(self, index: int) -> str:
        """Of a full page that is filled."""
        return f"{self._before(index + 1).hex()}.page"

    def checkpoints(self, index: int) -> str:
        """The subfolder for the checkpoints whose position falls in this page."""
        return self._before(index).hex()

    def checkpoint(self, position: int) -> str:
        """One listing of its subfolder shows whether any of a page's positions has one."""
        index, extra = divmod(position, self._page_tokens)
        digest = self._extended(self._before(index), position - extra, position)
        return f"{self.checkpoints(index)}/{digest.hex()}.checkpoint"

    def _before(self, index: int) -> bytes:
        size = self._page_tokens
        for last in range(len(self._chain) - 1, index):
            self._chain.append(self._extended(self._chain[last], last * size, (last + 1) * size))
        return self._chain[index]

    def _extended(self, digest: bytes, start: int, stop: int) -> bytes:
        return hashlib.sha256(digest + array("q", self._tokens.slice(start, stop)).tobytes()).digest()
