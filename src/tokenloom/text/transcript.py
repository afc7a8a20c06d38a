"""One choice's tokens, turned into events."""

from tokenloom.events import Event, Finish, FinishReason, Token, Usage
from tokenloom.text.parser import ReplyParser
from tokenloom.text.stops import Detokenizer


class Transcript:
    """Each scored token rides on the first event that comes once its text is released."""

    def __init__(self, choice: int, detokenizer: Detokenizer, parser: ReplyParser, scored: bool) -> None:
        self.events: list[Event] = []
        self.count = 0
        self._choice = choice
        self._detokenizer = detokenizer
        self._parser = parser
        self._scored = scored
        self._waiting: list[Token] = []

    @property
    def stop(self) -> str | None:
        """The stop string that has ended the answer."""
        return self._detokenizer.stop

    def push(self, token: Token, may_stop: bool) -> None:
        self.count += 1
        self._emit(*self._detokenizer.push(token, may_stop), last=False)

    def finish(self, reason: FinishReason, usage: Usage, stop: str | int | None) -> None:
        self._emit(*(("", []) if self.stop else self._detokenizer.flush()), last=True)
        if reason == "stop" and stop is None and self._parser.calls:
            reason = "tool_calls"
        self.events.append(Finish(self._choice, reason, usage, stop, tuple(self._waiting)))

    def _emit(self, text: str, tokens: list[Token], last: bool) -> None:
        if self._scored:
            self._waiting += tokens
        if (text or last) and (pieces := self._parser.push(text, last)):
            pieces[0].tokens, self._waiting = tuple(self._waiting), []
            self.events += pieces
