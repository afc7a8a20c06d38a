"""Turns the tokens of one answer into events."""

from collections.abc import Callable

from tokenloom.chat.parser import ReplyParser, ReplyPreamble
from tokenloom.engine.params import GenerationParams
from tokenloom.events import Event, Finish, FinishReason, Token, Usage
from tokenloom.text.bans import BanGate
from tokenloom.text.detokenizer import Detokenizer


class OutputProcessor:
    """A token passes the banned strings, becomes text up to any stop string, and is parsed into `events`.

    Each stage may hold some back. A token's logprobs ride on the first event that comes once its text is released.
    """

    def __init__(self, choice: int, params: GenerationParams) -> None:
        self.events: list[Event] = []  # its owner takes them away
        self.num_pushed = 0
        self.num_tokens = 0  # those that count as the answer's
        self.num_forced = 0
        self.finish_reason: FinishReason | None = None  # once this is set, only `finish` is left to call
        self.can_rewind = bool(params.options.banned_strings or params.layout.banned)
        self._stop: str | int | None = None
        self._choice = choice
        self._options = params.options
        self._rules = params.rules
        self._gate = BanGate(params.rules.banned_strings)
        preamble = ReplyPreamble(params.layout.start)
        self._detokenizer = Detokenizer(params.rules.stop_strings, params.options.include_stop_str_in_output, preamble)
        self._parser = ReplyParser(choice, params.layout)
        self._unsent_logprobs: list[Token] = []

    @property
    def num_released(self) -> int:
        """The tokens that can no longer be taken back."""
        return self._gate.num_released

    def push(self, token: Token, can_retract: Callable[[int, Token], bool]) -> int | None:
        """Takes the next token. If that completes a banned string, it returns the index to go back to."""
        released = self._gate.push(token, can_retract)
        if isinstance(released, int):
            self.num_pushed = released
            return released
        self.num_pushed += 1
        self._release(released)
        if token.id in self._rules.ends:
            self.end("stop")
        elif token.id in self._rules.stops:
            self.end("stop", token.id)
        return None

    def end(self, reason: FinishReason, stop_token: int | None = None) -> None:
        """No more tokens come. A stop string in those that were held back still has the last word."""
        self._release(self._gate.flush())
        if self.finish_reason is None:
            self.finish_reason = reason
            self._stop = stop_token

    def finish(self, usage: Usage) -> None:
        """Adds the last events."""
        assert self.finish_reason is not None, "the answer has ended"
        if self._detokenizer.stop is None:
            self._parse(*self._detokenizer.flush(), last=True)
        else:
            self._parse("", [], last=True)
        reason = self.finish_reason
        if reason == "stop" and self._stop is None and self._parser.calls:
            reason = "tool_calls"
        self.events.append(Finish(self._choice, reason, usage, self._stop, tuple(self._unsent_logprobs)))

    def _release(self, tokens: list[Token]) -> None:
        for token in tokens:
            if self.finish_reason is not None:
                return
            may_stop = self.num_tokens >= self._options.min_tokens
            self.num_tokens += 1
            if token.forced:
                self.num_forced += 1
            self._parse(*self._detokenizer.push(token, may_stop), last=False)
            if self._detokenizer.stop is not None:
                self.finish_reason = "stop"
                self._stop = self._detokenizer.stop

    def _parse(self, text: str, tokens: list[Token], last: bool) -> None:
        if self._options.logprobs is not None:
            self._unsent_logprobs += tokens
        if (text or last) and (pieces := self._parser.push(text, last)):
            pieces[0].tokens = tuple(self._unsent_logprobs)
            self._unsent_logprobs = []
            self.events += pieces
