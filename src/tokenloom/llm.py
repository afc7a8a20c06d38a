"""Tokenloom inside a Python program."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any, NamedTuple, Self, overload

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from tokenloom.engine.stream import EventStream
from tokenloom.errors import RequestError, SetupError
from tokenloom.events import CallPiece, Event, Finish, Prompt, Reasoning, Token, Usage
from tokenloom.options import Body, read_options
from tokenloom.options.body import expect
from tokenloom.progress import progress_bar
from tokenloom.serving.inputs import Conversation, RawPrompt
from tokenloom.serving.loading import open_loader
from tokenloom.serving.model import Model
from tokenloom.serving.program_input import Messages, Pictures, read_conversation
from tokenloom.serving.retrieval import Retriever
from tokenloom.serving.settings import EngineSettings

Schema = type[BaseModel] | Mapping[str, Any]


class ToolCall(NamedTuple):
    """A call of a tool. `arguments` is JSON text."""

    name: str
    arguments: str


@dataclass
class Answer:
    """All that the model gave for one prompt."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)  # if logprobs were asked for
    prompt_tokens: list[Token] = field(default_factory=list)  # if prompt_logprobs were
    finish_reason: str = ""
    usage: Usage | None = None
    parsed: Any = None  # an instance of the pydantic class, if the answer is a whole one


class LLM:
    """A loaded model. `settings` are the flags of `tokenloom serve`; a method's `options` are a request's fields.

    A list of prompts runs as one batch and gives a list of answers. Any thread may call it.
    """

    def __init__(self, model: str, **settings: Any) -> None:
        try:
            checked = EngineSettings.model_validate({"model": str(model), **settings})
        except ValidationError as error:
            raise SetupError(f"{error.errors()[0]['loc'][0]}: {error.errors()[0]['msg']}") from None
        with progress_bar(f"Loading {model}") as progress:
            self._loaded = open_loader(checked).load(progress)

    @property
    def _model(self) -> Model:
        if isinstance(self._loaded, Retriever):
            raise RequestError(f"{self._loaded.name} does not generate; call {self._loaded.task}", "model")
        return self._loaded

    @overload
    def chat(
        self, messages: str | Messages, schema: Schema | None = None, *, images: Pictures = None, **options: Any
    ) -> Answer: ...
    @overload
    def chat(
        self,
        messages: Sequence[str | Messages],
        schema: Schema | None = None,
        *,
        images: Pictures = None,
        **options: Any,
    ) -> list[Answer]: ...
    def chat(
        self, messages: Any, schema: Schema | None = None, *, images: Pictures = None, **options: Any
    ) -> Answer | list[Answer]:
        """A conversation is a list of messages, or just the user's text. `images` go before the user's last text.

        A message may have `images` too, or have them among the parts of its content.
        """
        is_one = isinstance(messages, str) or (bool(messages) and isinstance(messages[0], Mapping))
        detail = options.pop("detail", None)
        conversations = [read_conversation(item, images, detail) for item in ([messages] if is_one else messages)]
        answers = self._run(conversations, schema, options)
        return answers[0] if is_one else answers

    @overload
    def complete(self, prompt: str, schema: Schema | None = None, **options: Any) -> Answer: ...
    @overload
    def complete(self, prompt: list[str], schema: Schema | None = None, **options: Any) -> list[Answer]: ...
    def complete(self, prompt: str | list[str], schema: Schema | None = None, **options: Any) -> Answer | list[Answer]:
        answers = self._run(
            [RawPrompt(item) for item in ([prompt] if isinstance(prompt, str) else prompt)], schema, options
        )
        return answers[0] if isinstance(prompt, str) else answers

    @overload
    def score(self, text: str) -> list[Token]: ...
    @overload
    def score(self, text: list[str]) -> list[list[Token]]: ...
    def score(self, text: str | list[str]) -> list[Token] | list[list[Token]]:
        """Each token of a text with its logprob, which is None for the first."""
        answers = self.complete([text] if isinstance(text, str) else text, max_tokens=0, prompt_logprobs=0)
        return answers[0].prompt_tokens if isinstance(text, str) else [answer.prompt_tokens for answer in answers]

    def stream(
        self, messages: str | Messages, schema: Schema | None = None, *, images: Pictures = None, **options: Any
    ) -> Iterator[str]:
        """The text of a chat answer, as it comes. Leaving the loop cancels the rest."""
        conversation = read_conversation(messages, images, options.pop("detail", None))
        with closing(self._submit([conversation], schema, options)) as stream:
            for batch in stream:
                yield from (e.text for e in batch if not isinstance(e, Reasoning | CallPiece | Finish | Prompt))

    def embed(self, text: str | Sequence[str], **options: Any) -> NDArray[np.float32]:
        """An embedding model's vector for a text, or a row for each of several."""
        vectors = self._retrieve([text] if isinstance(text, str) else list(text), None, "text", options)
        return vectors[0] if isinstance(text, str) else vectors

    def rerank(self, query: str, documents: Sequence[str], **options: Any) -> NDArray[np.float32]:
        """A cross-encoder's score for each document, in their order. The higher, the more relevant."""
        listed = [documents] if isinstance(documents, str) else list(documents)
        return self._retrieve(listed, expect(query, str, "query"), "documents", options)[:, 0]

    def close(self) -> None:
        """Frees the model's memory. Calls that are still open, on other threads, get an error."""
        self._loaded.close()

    def __del__(self) -> None:
        if hasattr(self, "_loaded"):
            self._loaded.close(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    def _retrieve(
        self, texts: list[str], query: str | None, param: str, fields: Mapping[str, Any]
    ) -> NDArray[np.float32]:
        model = self._loaded
        task = "embed" if query is None else "rerank"
        if isinstance(model, Model) or model.task != task:
            raise RequestError(f"{model.name} was not loaded to {task}; if it can, pass task={task!r} to LLM", "model")
        body = Body(fields)
        options = model.read_options(body)
        ignored = body.ignored()
        if unknown := [name for name in ignored if name != "input_type"]:
            raise RequestError(f"{unknown[0]} is not an option of this model", unknown[0])
        if ignored:
            warnings.warn("input_type has no effect here: the model has no such prompt", stacklevel=3)
        checked = [expect(text, str, f"{param}[{index}]") for index, text in enumerate(texts)]
        if not checked:
            return np.zeros((0, options.dimensions or model.dimensions), np.float32)
        result = model.engine.submit(model.prepare(checked, query, options, param))
        try:
            return options.shortened(result.result())
        finally:
            result.cancel()  # after Ctrl-C

    def _submit(
        self, inputs: Sequence[Conversation | RawPrompt], schema: Schema | None, fields: Mapping[str, Any]
    ) -> EventStream:
        shape = (
            {}
            if schema is None
            else {"guided_json": dict(schema) if isinstance(schema, Mapping) else schema.model_json_schema()}
        )
        body = Body({**fields, **shape})
        name = body.optional("model", str) or self._model.name
        if name not in (self._model.name, *self._model.settings.loras):
            raise RequestError(f"no adapter is named {name!r}", "model")
        model = self._model.variant(name)
        options = read_options(body, model.defaults)
        if unknown := body.ignored():
            raise RequestError(f"{unknown[0]} is not an option", unknown[0])
        if options.n != 1:
            raise RequestError("for several answers, pass the prompt several times", "n")
        prepared = model.prepare(inputs, options)
        if prepared.ignored:
            warnings.warn(f"these have no effect here: {', '.join(prepared.ignored)}", stacklevel=4)
        return model.engine.submit(prepared.request)

    def _run(
        self, inputs: Sequence[Conversation | RawPrompt], schema: Schema | None, fields: Mapping[str, Any]
    ) -> list[Answer]:
        answers = [Answer() for _ in inputs]
        done = 0
        at_once = min(self._model.settings.max_choices, self._model.engine.max_choices)
        with progress_bar("Generating") as progress:
            for first in range(0, len(inputs), at_once):
                with closing(self._submit(inputs[first : first + at_once], schema, fields)) as stream:
                    for event in (event for batch in stream for event in batch):
                        _fold(answers[first + event.choice], event, schema)
                        if isinstance(event, Finish):
                            done += 1
                        if len(inputs) > 1:
                            progress(done / len(inputs))
        return answers


def _fold(answer: Answer, event: Event, schema: Schema | None) -> None:
    (answer.prompt_tokens if isinstance(event, Prompt) else answer.tokens).extend(event.tokens)
    if isinstance(event, Reasoning):
        answer.reasoning += event.text
    elif isinstance(event, CallPiece):
        name, arguments = ToolCall(event.name, "") if event.name else answer.tool_calls.pop()
        answer.tool_calls.append(ToolCall(name, arguments + event.arguments))
    elif not isinstance(event, Finish):
        answer.text += event.text
    else:
        answer.finish_reason = event.reason
        answer.usage = event.usage
        if isinstance(schema, type) and not answer.tool_calls:
            with suppress(ValidationError):  # cut short, or refused by a validator that no schema can express
                answer.parsed = schema.model_validate_json(answer.text)
