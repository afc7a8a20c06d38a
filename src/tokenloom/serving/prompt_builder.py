"""From a caller's input to the tokens of a prompt."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field

from tokenloom.chat.layout import ReplyStart
from tokenloom.chat.renderer import Chat, Rendered
from tokenloom.decoding.rules import check_tokens
from tokenloom.engine.prompt_images import PromptImages
from tokenloom.errors import RequestError
from tokenloom.options import Options
from tokenloom.serving.images import ImageProcessor, Shown, TooManyImageTokens
from tokenloom.serving.inputs import Conversation, RawPrompt
from tokenloom.text.tokenizer import Tokenizer

_SHORT_TEXT = 1 << 16  # characters that can be tokenized whole, in a few megabytes, just to be counted


@dataclass(frozen=True)
class BuiltPrompt:
    """A prompt that fits the context, and the state in which it leaves the answer."""

    tokens: list[int]
    start: ReplyStart = field(default_factory=ReplyStart)
    begun: str = ""  # the message that the answer continues
    shown: Shown | None = None  # the conversation, if it is one
    images: PromptImages | None = None


class PromptBuilder:
    """Any thread may use it. It raises a RequestError for an input that gives no usable prompt."""

    def __init__(
        self, tokenizer: Tokenizer, chat: Chat | None, images: ImageProcessor, context: int, max_messages: int
    ) -> None:
        self.images = images
        self._tokenizer = tokenizer
        self._chat = chat
        self._context = context
        self._max_messages = max_messages

    def build(self, item: Conversation | RawPrompt, options: Options, owner: Hashable = None) -> BuiltPrompt:
        if isinstance(item, Conversation):
            try:
                rendered, shown = self.render(item, options, owner, self._context)
            except TooManyImageTokens as error:
                raise self._too_long(f"at least {error}", item.param) from None
            self.check_might_fit(self._tokenizer.shield.remove(rendered.text), item.param)
            begun = item.messages[-1]["content"] if options.continue_final_message else ""
            tokens, images = self.images.encode(rendered.text, shown)
            prompt = BuiltPrompt(tokens, rendered.start, begun, shown, images)
        elif isinstance(item.content, str):
            self.check_might_fit(item.content, item.param)
            prompt = BuiltPrompt(self._tokenizer.encode(item.content, item.add_special_tokens))
        else:
            prompt = BuiltPrompt(item.content)
        check_tokens(prompt.tokens, self._tokenizer.vocabulary.size, item.param)
        if not prompt.tokens:
            raise RequestError(f"{item.param} is empty, and this model has no token to start from", item.param)
        least_answer = 0 if options.max_tokens == 0 else 1
        if len(prompt.tokens) + least_answer > self._context:
            raise self._too_long(str(len(prompt.tokens)), item.param)
        return prompt

    def render(
        self, conversation: Conversation, options: Options, owner: Hashable, max_image_tokens: float = math.inf
    ) -> tuple[Rendered, Shown]:
        """`images.encode` makes tokens of the two."""
        if self._chat is None:
            message = "this model has no chat template: use /v1/completions, or start the server with --chat-template"
            raise RequestError(message, conversation.param)
        if len(conversation.messages) > self._max_messages:
            raise RequestError(f"there are more than {self._max_messages} messages", conversation.param)
        shown = self.images.show(conversation, owner, max_image_tokens)
        return self._chat.render(shown.messages, options, shown.marks), shown

    def check_might_fit(self, text: str, param: str) -> None:
        """Spares the tokenizer a long text that cannot fit. Call it before tokenizing a text of unknown size."""
        if len(text) > _SHORT_TEXT and (count := self._tokenizer.count_at_least(text, self._context)) > self._context:
            raise self._too_long(f"at least {count}", param)

    def text_of(self, item: Conversation | RawPrompt, tokens: list[int]) -> str:
        if isinstance(item, RawPrompt) and isinstance(item.content, str):
            return item.content
        return self._tokenizer.decode(tokens)

    def offsets_of(self, item: Conversation | RawPrompt, tokens: list[int]) -> list[int]:
        """Where each token begins in `text_of`."""
        if isinstance(item, RawPrompt) and isinstance(item.content, str):
            return self._tokenizer.offsets(item.content, item.add_special_tokens)
        return self._tokenizer.vocabulary.decoded_offsets(tokens)

    def _too_long(self, length: str, param: str) -> RequestError:
        message = (
            f"prompt is too long: it has {length} tokens, and this model's maximum context length is "
            f"{self._context} tokens, answer included"
        )
        return RequestError(message, param, "context_length_exceeded")
