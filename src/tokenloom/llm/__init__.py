"""Tokenloom inside a Python program."""

import numbers
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from types import TracebackType
from typing import Any, Self, overload

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from tokenloom.errors import RequestError, SetupError
from tokenloom.events import Text, Token
from tokenloom.llm.answer import Answer, Schema
from tokenloom.llm.run import Input, Run, submit
from tokenloom.options import Body, Options, read_options
from tokenloom.options.body import expect
from tokenloom.progress import progress_bar
from tokenloom.serving.inputs import RawPrompt
from tokenloom.serving.loading import open_loader
from tokenloom.serving.model import Model
from tokenloom.serving.program_input import Messages, Pictures, read_conversation, whole_characters
from tokenloom.serving.retrieval import Retriever
from tokenloom.serving.settings import EngineSettings

__all__ = ["LLM", "Answer"]


class LLM:
    """A loaded model. `settings` are the flags of `tokenloom serve`; a method's `options` are a request's fields.

    A list of prompts runs as one batch and gives a list of answers. If one prompt fails, the call raises an error that
    names it. With `return_errors=True` that prompt's answer has the `error` instead, and the others go on.
    Any thread may call it.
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
        messages = _text_or_list(messages, "messages")
        is_one = isinstance(messages, str) or (bool(messages) and isinstance(messages[0], Mapping))
        detail = options.pop("detail", None)
        read = partial(read_conversation, images=images, detail=detail)
        answers = self._run([messages] if is_one else messages, read, schema, options)
        return answers[0] if is_one else answers

    @overload
    def complete(self, prompt: str, schema: Schema | None = None, **options: Any) -> Answer: ...
    @overload
    def complete(self, prompt: list[str], schema: Schema | None = None, **options: Any) -> list[Answer]: ...
    def complete(self, prompt: str | list[str], schema: Schema | None = None, **options: Any) -> Answer | list[Answer]:
        answers = self._run(
            [prompt] if isinstance(prompt, str) else _text_or_list(prompt, "prompt"), _raw_prompt, schema, options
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
        with closing(submit(*self._read_options(schema, options), [conversation])) as stream:
            for batch in stream:
                yield from (e.text for e in batch if isinstance(e, Text))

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

    def _read_options(self, schema: Schema | None, fields: Mapping[str, Any]) -> tuple[Model, Options]:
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
        return model, options

    def _run(
        self, items: Sequence[Any], read: Callable[[Any], Input], schema: Schema | None, fields: dict[str, Any]
    ) -> list[Answer]:
        returns_errors = bool(fields.pop("return_errors", False))
        model, options = self._read_options(schema, fields)
        at_once = min(model.settings.max_choices, model.engine.max_choices)
        with progress_bar("Generating") as progress:
            run = Run(model, options, schema, len(items), returns_errors, progress)
            inputs = {index: found for index, item in enumerate(items) if (found := run.read(index, item, read))}
            indices = list(inputs)
            for first in range(0, len(indices), at_once):
                run.answer({index: inputs[index] for index in indices[first : first + at_once]})
        return run.answers


def _text_or_list(given: Any, param: str) -> str | list[Any]:
    if isinstance(given, Mapping | bytes) or not isinstance(given, Iterable):
        raise RequestError(f"{param} must be a text or a list, not {type(given).__name__}", param)
    return given if isinstance(given, str) else list(given)


def _raw_prompt(prompt: Any) -> RawPrompt:
    is_tokens = isinstance(prompt, list | tuple) and all(isinstance(token, numbers.Integral) for token in prompt)
    if not (isinstance(prompt, str) or is_tokens):
        raise RequestError("a prompt is a text, or a list of token ids inside the list of prompts", "prompt")
    return RawPrompt(whole_characters(prompt, "prompt") if isinstance(prompt, str) else prompt)
