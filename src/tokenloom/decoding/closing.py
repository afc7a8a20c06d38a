"""For `close_json`: always knows a way to finish the answer within the tokens that are left."""

import string
from collections import Counter
from collections.abc import Iterator, Sequence

from tokenloom.decoding.grammar import Grammar
from tokenloom.text.tokenizer import Tokenizer

# Bytes that get a value over with soonest come first; those that open something come last.
_LIKED = (',0"ntf' + string.digits + string.ascii_letters + "@.-:_").encode()
_ORDER = list(dict.fromkeys([*_LIKED, *(b for b in range(0x20, 0x100) if b not in b"[{\\"), *b"[{\\", *range(0x20)]))
_BYTES_PER_TOKEN = 32  # generous; it bounds a search that is going nowhere
_MOST_BYTES = 1 << 15
_MOST_TRIES = 400


class Closer:
    """`exits` are the markers that end a stretch of free text, such as thinking."""

    def __init__(self, tokenizer: Tokenizer, exits: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        self._byte_tokens = tokenizer.vocabulary.single_bytes
        self._exits = [marker.encode() for marker in exits]
        self._end = tokenizer.end_tokens[0]

    def after(self, grammar: Grammar, token: int, plan: list[int], room: int) -> list[int] | None:
        """A way to finish after this token, in at most `room` more. `plan` is the way that held before it."""
        kept = plan[1:] if plan[:1] == [token] else plan
        if len(kept) <= room and grammar.count_valid([token, *kept, self._end]) == len(kept) + 2:
            return kept
        ahead = grammar.copy()
        ahead.advance([token])
        found = self._plan(ahead, b"", room)
        return found if found is not None and len(found) <= room else None

    def first(self, grammar: Grammar, room: int) -> list[int] | None:
        """A way to write the whole answer: the first found that fits, or else the shortest found."""
        best = self._plan(grammar.copy(), b"", _MOST_BYTES)
        walker, written, tries = grammar.copy(), b"", 0
        # Walk along the best answer so far, and at each choice see whether another byte leads to a shorter one.
        while best is not None and len(best) > room and tries < _MOST_TRIES and not walker.may_end:
            options = [] if walker.forced_bytes() or self._in_string(walker) else list(self._allowed(walker, _ORDER))
            for byte in options:
                tries += 1
                branch = walker.copy()
                self._write(branch, bytes([byte]))
                found = self._plan(branch, written + bytes([byte]), len(best))
                best = found if found is not None and len(found) < len(best) else best
            step = b"".join(self._tokenizer.vocabulary.data[token] for token in best)[len(written) :][:1]
            self._write(walker, step)
            written += step
        return best

    def _plan(self, grammar: Grammar, written: bytes, room: int) -> list[int] | None:
        used: Counter[int] = Counter()
        while not grammar.may_end:
            step = grammar.forced_bytes() or self._choose(grammar, used)
            written += step
            if not step or len(written) > min((room + 1) * _BYTES_PER_TOKEN, _MOST_BYTES):
                return None
            self._write(grammar, step)
        return self._tokenizer.encode_bytes(written)

    def _choose(self, grammar: Grammar, used: Counter[int]) -> bytes:
        if self._accepts(grammar, b"\t\t"):  # JSON has no raw tabs, so this is free text
            for marker in self._exits:
                if self._accepts(grammar, marker) and not self._accepts(grammar, marker + b"\t\t"):
                    return marker
            if self._exits and not used[-1] and self._accepts(grammar, self._exits[0]):
                used[-1] += 1
                return self._exits[0]
        byte = next(self._allowed(grammar, b'" ' if self._in_string(grammar) else b"}]"), None)
        if byte is None:
            # The least used byte goes first, so that a loop in a pattern or a schema is left sooner or later.
            byte = next(self._allowed(grammar, sorted(_ORDER, key=lambda other: used[other] // 8)), None)
        if byte is None:
            return b""
        used[byte] += 1
        return bytes([byte])

    def _in_string(self, grammar: Grammar) -> bool:
        return self._accepts(grammar, b"}") and self._accepts(grammar, b"]")

    def _allowed(self, grammar: Grammar, candidates: Sequence[int]) -> Iterator[int]:
        return (b for b in candidates if b in self._byte_tokens and grammar.count_valid([self._byte_tokens[b]]))

    def _accepts(self, grammar: Grammar, data: bytes) -> bool:
        return grammar.count_valid(self._spell(data)) == len(data)

    def _write(self, grammar: Grammar, data: bytes) -> None:
        grammar.advance(self._spell(data))

    def _spell(self, data: bytes) -> list[int]:
        return [self._byte_tokens[byte] for byte in data if byte in self._byte_tokens]
