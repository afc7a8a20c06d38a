"""A program that does one of llguidance's long jobs, so that the job can be killed. `isolation.py` runs it.

Its arguments are the job, the stack's size in bytes, and the seconds after which it ends by itself. It reads the
grammar from its input: for `compile`, after a line that sketches the vocabulary.
To start quickly, it imports nothing of ours.
"""

import json
import os
import sys
import threading
from typing import Any

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper, grammar_from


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


def _work(job: str) -> None:
    text = sys.stdin.buffer.read().decode()
    try:
        if job == "convert":
            sys.stdout.buffer.write(grammar_from("grammar", text).encode())
        else:
            sketch, _, grammar = text.partition("\n")
            vocabulary = LLTokenizer(TokenizerWrapper(_SketchedTokens(json.loads(sketch))))
            LLMatcher(vocabulary, grammar, log_level=0).compute_bitmask()
    except (ValueError, RecursionError) as error:
        sys.stdout.buffer.write(str(error).encode())
        sys.stdout.flush()
        os._exit(1)
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    threading.stack_size(int(sys.argv[2]))
    worker = threading.Thread(target=_work, args=[sys.argv[1]])
    worker.start()
    worker.join(float(sys.argv[3]))  # in case the server has been killed
    os._exit(2)
