"""A custom tool's input, taken out of the JSON in which the model writes it."""

import json
import re

from tokenloom.chat.reader import Sink

_OPENING = '{"input": "'
# Whole characters only: an escape may arrive in pieces, and a surrogate is nothing without the next.
_DECODABLE = re.compile(r'(?:[^"\\]|\\[^u]|\\u[dD][89abAB]..\\u....|\\u(?![dD][89abAB])....)*+')


class InputUnwrapper:
    """A sink for the pieces of `{"input": "..."}`, which passes on the decoded string as it arrives."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._num_to_skip = len(_OPENING)
        self._held = ""

    def __call__(self, text: str) -> None:
        self._held += text[self._num_to_skip :]
        self._num_to_skip = max(self._num_to_skip - len(text), 0)
        found = _DECODABLE.match(self._held)
        assert found is not None, "it matches the empty text"
        self._held = self._held[found.end() :]
        self._sink(json.loads(f'"{found[0]}"'))
