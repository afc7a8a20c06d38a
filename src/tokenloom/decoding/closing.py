"""For `close_json`: always knows a way to finish the answer within the tokens that are left.

A grammar can only be asked whether some bytes may come next, so the way is found by trying likely ones.
"""

import re
import string
from bisect import bisect_left
from collections import Counter
from functools import cache
from itertools import islice

from tokenloom import cancellation
from tokenloom.decoding.closing_hints import Hints
from tokenloom.decoding.grammar import Grammar
from tokenloom.text.tokenizer import Tokenizer

# Bytes that get a value over with soonest come first; those that open something come last.
_LIKED = ("@:." + string.digits + "TZ" + string.ascii_letters + "-").encode()
_USUAL = [*_LIKED, *(byte for byte in range(0x20, 0x7F) if byte not in b"[{\\"), *b"[{\\"]
_SINGLE_BYTES = [bytes([byte]) for byte in dict.fromkeys([*_USUAL, *range(0x80, 0x100), *range(0x20)])]
_LONGEST_FILLING = 512
_COST_OF_NESTING = 100
_MARKS = (b"}", b"]", b'"', b"'", b",")
_LONGEST_BEGUN = 256
_ENDINGS_TRIED = 3
_ONLY_IN_FREE_TEXT = b"\x01\x01"  # quotes hold no raw control characters
_ONLY_IN_A_STRING = b"~{~]~"
_MOST_HINTS = 32
_HINTS_HEAD_START = 4
# Counts of questions to the grammar, each of a few microseconds. Not seconds, or load would change an answer.
_WORK_FOR_A_TOKEN = 40_000
_WORK_AT_THE_START = 400_000
_WORK_OF_A_STEP = 30


class Closer:
    """It belongs to one request."""

    def __init__(self, tokenizer: Tokenizer, hints: Hints) -> None:
        self._tokenizer = tokenizer
        self._spell = tokenizer.vocabulary.spell
        self._replies = hints.replies
        self._exits = [marker.encode() for marker in hints.exits]
        self._closings = [text.encode() for text in hints.closings if text]
        self._values = sorted({text.encode() for text in hints.values if text})
        literals = ["]", ")", *hints.literals]  # the brackets get out of a string whose format is `regex`
        self._hints = [hint.encode() for hint in dict.fromkeys(literals)][:_MOST_HINTS]
        pieces = dict.fromkeys([*self._hints, *_SINGLE_BYTES])
        self._pieces = [piece for piece in pieces if len(self._spell(piece)) == len(piece)]
        self._end = tokenizer.end_tokens[0]
        self._work_left = 0

    def after(self, grammar: Grammar, token: int, plan: list[int], remaining_tokens: int) -> list[int] | None:
        """A way to finish after this token, within `remaining_tokens`. `plan` is the way that held before it."""
        kept = plan[1:] if plan[:1] == [token] else plan
        if len(kept) <= remaining_tokens and grammar.count_valid([token, *kept, self._end]) == len(kept) + 2:
            return kept
        ahead = grammar.copy()
        ahead.advance([token])
        self._work_left = _WORK_FOR_A_TOKEN
        vocabulary = self._tokenizer.vocabulary
        found = self._plan(ahead, b"", vocabulary.data[token], earlier=vocabulary.join(plan))
        return found if found is not None and len(found) <= remaining_tokens else None

    def first(self, grammar: Grammar, remaining_tokens: int) -> list[int] | None:
        """A way to write the whole answer: the first found that fits, or else the shortest found."""
        self._work_left = _WORK_AT_THE_START
        known = [self._tokenizer.encode_bytes(reply.encode()) for reply in self._replies]
        valid = [tokens for tokens in known if grammar.count_valid([*tokens, self._end]) > len(tokens)]
        best = [] if grammar.may_end else min(valid, key=len, default=None) or self._plan(grammar.copy(), b"")
        walker = grammar.copy()
        written = b""
        # Walk along the best answer so far, and at each choice see whether another byte leads to a shorter one.
        while best is not None and len(best) > remaining_tokens and self._work_left > 0 and not walker.may_end:
            options = [] if walker.forced_bytes() else [piece for piece in self._pieces if self._accepts(walker, piece)]
            for piece in options if len(options) < 64 else ():  # more than that is the inside of a string
                branch = walker.copy()
                branch.advance(self._spell(piece))
                found = self._plan(branch, written + piece)
                best = found if found is not None and len(found) < len(best) else best
            step = self._tokenizer.vocabulary.join(best)[len(written) :][:1]
            walker.advance(self._spell(step))
            written += step
        return best

    def _plan(self, grammar: Grammar, written: bytes, begun: bytes = b"", earlier: bytes = b"") -> list[int] | None:
        """`begun` is the latest text, in which a value that is still open may have started.

        `earlier` is the way that held a token ago. Once the present value is over, its end is likely to fit again.
        """
        used: Counter[bytes] = Counter()
        choice = step = b""
        places = islice(re.finditer(rb"[,}\]]", earlier), _ENDINGS_TRIED)
        endings = [earlier[place.start() :] for place in places]
        while not grammar.may_end:
            cancellation.check()
            for ending in endings:
                if self._accepts(grammar, ending[:2]) and self._finishes(grammar, ending):
                    return self._tokenizer.encode_bytes(written + ending)
            forced = grammar.forced_bytes()
            rest = b"" if forced else self._rest_of_a_value(grammar, begun[-_LONGEST_BEGUN:])
            if forced:
                step = forced
                begun += step
            elif rest and rest != step:  # a 0 after a 0 gets nowhere
                step = rest
                choice = begun = b""
            else:
                step = choice = begun = self._choose(grammar, used)
                used[choice] += 1
            self._work_left -= _WORK_OF_A_STEP + len(step) // 8
            if not step or self._work_left < 0:
                return None
            grammar.advance(self._spell(step))
            written += step
            # A choice that leads into an object or a list may lead into itself, so it counts as much used.
            used[choice] += _COST_OF_NESTING * (step.count(b"{") + step.count(b"["))
        return self._tokenizer.encode_bytes(written)

    def _rest_of_a_value(self, grammar: Grammar, begun: bytes) -> bytes:
        """Finishes a call or the smallest value that fits here. That is what gets a recursive schema to an end."""
        if any(self._accepts(grammar, data) for data in (_ONLY_IN_A_STRING, b"}", b"]", b",")):
            return b""
        starts = [begun[place:] for place in range(len(begun) + 1)]
        rests = [text[len(start) :] for start in starts for text in self._closings if text.startswith(start)]
        for start in starts:
            first = bisect_left(self._values, start)
            found = self._values[first : bisect_left(self._values, start + b"\xff", first)]
            self._work_left -= len(found) // 16
            rests += sorted((text[len(start) :] for text in found), key=len)
        may_begin = cache(lambda data: self._accepts(grammar, data))  # most are ruled out by their first bytes
        return next((rest for rest in rests if rest and may_begin(rest[:3]) and self._accepts(grammar, rest)), b"")

    def _choose(self, grammar: Grammar, used: Counter[bytes]) -> bytes:
        if self._accepts(grammar, _ONLY_IN_FREE_TEXT):
            for marker in self._exits:
                if self._accepts(grammar, marker) and not self._accepts(grammar, marker + _ONLY_IN_FREE_TEXT):
                    return marker
            if self._exits and not used[self._exits[0]] and self._accepts(grammar, self._exits[0]):
                return self._exits[0]
        if last := next((piece for piece in self._hints if self._finishes(grammar, piece)), None):
            return last
        if mark := next((mark for mark in _MARKS if self._closes(grammar, b"", mark)), None):
            return mark
        # The least used goes first, so that a loop in a pattern or a schema is left sooner or later.
        allowed = [piece for piece in self._pieces if piece[0] < 0x80 and self._accepts(grammar, piece)]
        allowed.sort(key=lambda piece: used[piece] - (_HINTS_HEAD_START if piece in self._hints else 0))
        ending = next(
            (piece for piece in allowed if piece != b"\\" and self._ends(grammar, piece)), None
        ) or self._filling(grammar)
        return ending or next((piece for piece in allowed or self._pieces if self._accepts(grammar, piece)), b"")

    def _filling(self, grammar: Grammar) -> bytes:
        """The shortest run of one character that lets a string end."""
        for filler in (b" ", b"a", b"0"):
            most = grammar.count_valid(self._spell(filler * _LONGEST_FILLING))
            self._work_left -= most
            if most > 1 and self._ends(grammar, filler * most):
                return filler * bisect_left(range(most), True, 1, key=lambda count: self._ends(grammar, filler * count))
        return b""

    def _ends(self, grammar: Grammar, data: bytes) -> bool:
        """Whether a string, a number or the whole answer could end after these bytes."""
        marks = _MARKS if data.isdigit() else (b'"',)
        return self._finishes(grammar, data) or any(self._closes(grammar, data, mark) for mark in marks)

    def _closes(self, grammar: Grammar, data: bytes, mark: bytes) -> bool:
        """Where a mark is mere text and closes nothing, almost anything may follow it."""
        sequel = mark * 2 if mark in b"\"'" else b"~"
        return self._accepts(grammar, data + mark) and not self._accepts(grammar, data + mark + sequel)

    def _finishes(self, grammar: Grammar, data: bytes) -> bool:
        self._work_left -= 1
        return grammar.count_valid([*self._spell(data), self._end]) > len(data)

    def _accepts(self, grammar: Grammar, data: bytes) -> bool:
        self._work_left -= 1
        return grammar.count_valid(self._spell(data)) == len(data)
