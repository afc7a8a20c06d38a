"""An answer on the terminal. Only its text goes to stdout, so that a pipe gets nothing else."""

import os
import sys

from tokenloom.api.bodies import Json
from tokenloom.cli.tables import harmless

_DIM, _PLAIN, _CLEAR_LINE = "\x1b[2m", "\x1b[0m", "\r\x1b[K"


def _has_styles() -> bool:
    return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


def aside(text: str, end: str = "\n") -> None:
    """Whatever is not the answer."""
    text = harmless(text)
    is_dim = _has_styles() and not os.environ.get("NO_COLOR")
    print(f"{_DIM}{text}{_PLAIN}" if is_dim else text, end=end, file=sys.stderr, flush=True)


class AnswerDisplay:
    """Shows a chat completion's chunks, and gathers them."""

    def __init__(self) -> None:
        self.text = ""
        self.thinking = ""
        self._finish_reason: str | None = None
        self._timings: Json = {}
        self._has_status = False

    def status(self, text: str) -> None:
        """A line that the next output replaces."""
        if _has_styles():
            self._clear_status()
            aside(text, end="")
            self._has_status = True

    def take(self, chunk: Json) -> None:
        self._timings = chunk.get("timings") or self._timings
        if (progress := chunk.get("prompt_progress")) and progress["processed"] < progress["total"]:
            self.status(f"Reading the prompt: {progress['processed']} of {progress['total']} tokens")
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or {}
            self._finish_reason = choice.get("finish_reason") or self._finish_reason
            if thought := delta.get("reasoning_content") or delta.get("reasoning"):
                self._clear_status()
                aside(thought if self.thinking else f"Thinking: {thought}", end="")
                self.thinking += thought
            if piece := delta.get("content"):
                self._clear_status()
                if self.thinking and not self.text:
                    aside("\n")
                self.text += piece
                print(harmless(piece), end="", flush=True)

    def close(self) -> None:
        """However the answer has ended."""
        self._clear_status()
        if self.text:
            print(flush=True)
        elif self.thinking:
            aside("")
        if self._finish_reason == "length":
            when = " while it was still thinking; /think off skips that" if self.thinking and not self.text else ""
            aside(f"[The answer was cut by max_tokens or by the end of the context{when}.]")
        if timings := self._timings:
            prompt = (
                f"{timings['prompt_n']} at {timings['prompt_per_second']:.0f}/s, {timings.get('cache_n', 0)} cached"
            )
            rate = f", {timings['predicted_per_second']:.1f} tokens/s" if timings["predicted_per_second"] else ""
            aside(f"[{timings['predicted_n']} tokens{rate}; prompt: {prompt}]")
        if self.text or self.thinking:
            print(flush=True)

    def _clear_status(self) -> None:
        if self._has_status:
            print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)
            self._has_status = False
