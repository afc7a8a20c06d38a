"""A program that does one of llguidance's long jobs, so that the job can be killed. `isolation.py` runs it.

Its arguments are the job, the stack's size in bytes, and the seconds after which it ends by itself. It reads the
grammar from its input. To start quickly, it imports nothing of ours.
"""

import os
import sys
import threading

from llguidance import LLMatcher, LLTokenizer, grammar_from


def _work(job: str) -> None:
    text = sys.stdin.buffer.read().decode()
    try:
        if job == "convert":
            sys.stdout.buffer.write(grammar_from("grammar", text).encode())
        else:
            LLMatcher(LLTokenizer("byte"), text, log_level=0).compute_bitmask()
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
