"""Where later prompts are likely to part from this one, and so where its checkpoints are taken."""

from dataclasses import replace
from itertools import takewhile

from tokenloom.chat.messages import Message
from tokenloom.chat.renderer import Chat
from tokenloom.engine.checkpoints import CheckpointReason
from tokenloom.engine.token_list import common_length
from tokenloom.errors import RequestError
from tokenloom.options import Options
from tokenloom.serving.images import ImageProcessor, Shown
from tokenloom.serving.prompt_builder import BuiltPrompt
from tokenloom.text.tokenizer import Tokenizer

_RAW_ENDING = 6  # tokens at the end of a raw prompt that its client may rewrite, such as an empty thought
_ROLE_HEADER = 6  # tokens, at most, that say whose message begins
# A long message is often a document and then a question, and the next request asks another.
_LEAST_DOCUMENT = 384
_LONGEST_QUESTION = 256
_QUESTION_SHARE = 12  # at most one part in so many of the prompt

_QUESTION: Message = {"role": "user", "content": "\N{SECTION SIGN}"}  # few real messages begin like it
_ANSWER: Message = {"role": "assistant", "content": "Yes."}


class ResumePoints:
    """Any thread may use it. A wrong guess costs time on a later request, and never changes an answer."""

    def __init__(self, tokenizer: Tokenizer, chat: Chat | None, images: ImageProcessor) -> None:
        self._images = images
        self._tokenizer = tokenizer
        self._chat = chat

    def find(self, prompt: BuiltPrompt, options: Options) -> dict[int, CheckpointReason]:
        """Positions inside the prompt. A short one has no room for some of the usual ones."""
        points = self._guesses(prompt.shown, prompt.tokens, options)
        if prompt.images:  # the next request may have another question about them
            points.setdefault(prompt.images.images[-1].end, CheckpointReason.SHARED)
        return {position: reason for position, reason in points.items() if 0 < position <= len(prompt.tokens)}

    def _guesses(self, shown: Shown | None, tokens: list[int], options: Options) -> dict[int, CheckpointReason]:
        points = {}
        if len(tokens) >= _LEAST_DOCUMENT:
            points[len(tokens) - min(len(tokens) // _QUESTION_SHARE, _LONGEST_QUESTION)] = CheckpointReason.STEP
        if shown is None:
            points[len(tokens) - _RAW_ENDING] = CheckpointReason.QUESTION
            points[self._first_turn_length(tokens)] = CheckpointReason.SHARED
            return points
        follows_tool = shown.messages[-1]["role"] == "tool"
        # One more token, since the last row has to be computed again for its logits.
        end = len(tokens) - self._num_rewritten(options) - 1
        points[end] = CheckpointReason.STEP if follows_tool else CheckpointReason.QUESTION
        system = list(takewhile(lambda message: message["role"] == "system", shown.messages))
        # Examples, a reminder or retrieved context: the next prompt often has another message in the last one's place.
        if shown.messages[-1]["role"] == "user" and len(shown.messages) > len(system) + 1:
            start = self._question_start(tokens, replace(shown, messages=shown.messages[:-1]), options)
            points[start - _ROLE_HEADER] = CheckpointReason.QUESTION
        if system or options.tools:
            points[self._question_start(tokens, replace(shown, messages=system), options)] = CheckpointReason.SHARED
        return points

    def _question_start(self, tokens: list[int], before: Shown, options: Options) -> int:
        """Where this prompt parts from one that has its first messages, and then another question."""
        return common_length(tokens, self._encode(replace(before, messages=[*before.messages, _QUESTION]), options))

    def _first_turn_length(self, tokens: list[int]) -> int:
        """A client that renders the template itself has a system prompt too. 0 if there is no end of a turn."""
        ends = self._tokenizer.end_tokens
        return next((position + 1 for position, token in enumerate(tokens) if position and token in ends), 0)

    def _num_rewritten(self, options: Options) -> int:
        """How many tokens at a prompt's end are gone in the next turn's: Qwen 3.5 drops its `<think>`, for example."""
        options = options.model_copy(update={"tools": ()})
        first = self._encode(Shown([_QUESTION]), options)
        second = self._encode(Shown([_QUESTION, _ANSWER, _QUESTION]), options)
        return len(first) - common_length(first, second) if second else 0

    def _encode(self, shown: Shown, options: Options) -> list[int]:
        """No tokens, if the template refuses these messages."""
        assert self._chat is not None, "a conversation has been rendered"
        options = options.model_copy(update={"continue_final_message": False})
        try:
            rendered = self._chat.render(shown.messages, options, shown.marks)
        except RequestError:
            return []
        return self._images.encode(rendered.text, shown)[0]
