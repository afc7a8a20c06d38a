"""A program that tries compiling a large grammar, so that the work can be killed. `isolation.py` runs it.

Its arguments are the stack's size in bytes, and the seconds after which it ends by itself. It reads the grammar from
its input, after a line that has a sketch of the vocabulary and llguidance's limits.
To start quickly, it imports nothing of ours.
"""

import json
import os
import sys
import threading
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper


class _SketchedTokens:
    """A vocabulary of the real size in which most tokens are empty, as llguidance takes one."""

    def __init__(self, sketch: dict[str, Any]) -> None:
        self.eos_token_id = sketch["end"]
        self.bos_token_id = None
        self.special_token_ids = sketch["special"]
        self.tokens = [bytes.fromhex(sketch["tokens"].get(str(token), "")) for token in range(sketch["size"])]
        self._byte_tokens = {data[0]: token for token, data in enumerate(self.tokens) if len(data) == 1}

    def __call__(self, text: bytes) -> list[int]:
        return [self._byte_tokens[byte] for byte in text if byte in self._byte_tokens]


def _work() -> None:
    settings, _, grammar = sys.stdin.buffer.read().decode().partition("\n")
    sketch, limits = json.loads(settings)
    vocabulary = LLTokenizer(TokenizerWrapper(_SketchedTokens(sketch)))
    LLMatcher(vocabulary, grammar, log_level=0, limits=LLParserLimits(**limits)).compute_bitmask()
    os._exit(0)


if __name__ == "__main__":
    threading.stack_size(int(sys.argv[1]))
    worker = threading.Thread(target=_work)
    worker.start()
    worker.join(float(sys.argv[2]))  # in case the server has been killed
    os._exit(2)
