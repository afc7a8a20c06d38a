"""llguidance's work on large grammars, done where a timeout or a hang-up can stop it: in a process of its own.

Its own limits do not bound its time. A Lark grammar may hold a schema with 10,000 optional properties, and that takes
half a minute to compile.
"""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from tokenloom import cancellation
from tokenloom.decoding.stack import stack_bytes_for
from tokenloom.text.tokenizer import Tokenizer

LIMITS: dict[str, Any] = {
    "initial_lexer_fuel": 50_000_000,
    "step_lexer_fuel": 2_000_000,
    "max_items_in_row": 50_000,
    "step_max_items": 500_000,
    "max_grammar_size": 2_000_000,
    "verbose_errors": False,
}
# Up to this size, in characters, the work takes a fraction of a second: about what starting a process would.
_SMALL_TO_COMPILE = 32_000
_POLL_SECONDS = 0.02


def survives_compiling(source: str, tokenizer: Tokenizer, seconds: float, is_suspect: bool) -> bool:
    """Tries a large or suspect grammar out. Once this has returned True, compiling it here is known to end in time."""
    is_small = len(source) <= _SMALL_TO_COMPILE and not is_suspect
    if is_small or not tokenizer.end_tokens:  # without one it is refused anyway
        return True
    # A grammar may name tokens, so the trial has all the special ones. Of the others it needs only the single bytes.
    vocabulary = tokenizer.vocabulary
    special = sorted({*vocabulary.control, *tokenizer.end_tokens})
    tokens = {token: vocabulary.data[token].hex() for token in (*special, *vocabulary.single_bytes.values())}
    sketch = {"size": vocabulary.size, "tokens": tokens, "special": special, "end": tokenizer.end_tokens[0]}
    return _run(f"{json.dumps([sketch, LIMITS])}\n{source}", seconds) == 0


def _run(text: str, seconds: float) -> int:
    program = Path(__file__).with_name("compile_worker.py")
    command = [sys.executable, "-P", str(program), str(stack_bytes_for(len(text))), str(seconds + 1)]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    with process, ThreadPoolExecutor(1) as pool:
        output = pool.submit(process.communicate, text.encode())
        try:
            while not wait([output], _POLL_SECONDS).done:
                cancellation.check()
        finally:
            process.kill()
    return process.returncode
