"""llguidance's work on large grammars, done where a timeout or a hang-up can stop it: in a process of its own.

Its own limits do not bound its time. Converting GBNF is quadratic in the rules, and an object with 10,000 optional
properties takes half a minute to compile.
"""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from llguidance import grammar_from

from tokenloom import cancellation
from tokenloom.decoding.stack import stack_bytes_for
from tokenloom.text.tokenizer import Tokenizer

# Up to these sizes, in characters, the work takes a fraction of a second: about what starting a process would.
_SMALL_TO_CONVERT = 8_000
_SMALL_TO_COMPILE = 32_000
_POLL_SECONDS = 0.02


def convert_grammar(text: str, seconds: float) -> str:
    """GBNF or Lark, as llguidance takes it. Raises ValueError or RecursionError if it cannot be read."""
    if len(text) <= _SMALL_TO_CONVERT:
        return grammar_from("grammar", text)
    status, output = _run("convert", text, seconds)
    if status != 0:
        raise ValueError(output or "the converter has failed on it")
    return output


def survives_compiling(source: str, tokenizer: Tokenizer, seconds: float) -> bool:
    """Tries a large grammar out. Once this has returned True, compiling it here is known to end, and in time."""
    if len(source) <= _SMALL_TO_COMPILE or not tokenizer.end_tokens:  # without one it is refused anyway
        return True
    # A grammar may name tokens, so the trial has all the special ones. Of the others it needs only the single bytes.
    vocabulary = tokenizer.vocabulary
    special = sorted({*vocabulary.control, *tokenizer.end_tokens})
    tokens = {token: vocabulary.data[token].hex() for token in (*special, *vocabulary.single_bytes.values())}
    sketch = {"size": vocabulary.size, "tokens": tokens, "special": special, "end": tokenizer.end_tokens[0]}
    status, _ = _run("compile", f"{json.dumps(sketch)}\n{source}", seconds)
    return status == 0


def _run(job: str, text: str, seconds: float) -> tuple[int, str]:
    program = Path(__file__).with_name("compile_worker.py")
    command = [sys.executable, "-P", str(program), job, str(stack_bytes_for(len(text))), str(seconds + 1)]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    with process, ThreadPoolExecutor(1) as pool:
        output = pool.submit(process.communicate, text.encode())
        try:
            while not wait([output], _POLL_SECONDS).done:
                cancellation.check()
        finally:
            process.kill()
    return process.returncode, output.result()[0].decode()
