"""The prompts of one call, on their way through the engine."""

import inspect
import traceback
import warnings
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

from tokenloom.engine.stream import EventStream
from tokenloom.errors import RequestError, TokenloomError, forget_frames
from tokenloom.events import Finish, Progress
from tokenloom.llm.answer import Answer, Schema, fold
from tokenloom.options import Options
from tokenloom.serving.inputs import Conversation, RawPrompt
from tokenloom.serving.model import Model

Input = Conversation | RawPrompt


class Run:
    """Prompts go as one request, which shares a grammar. A request that fails is halved, to find the cause."""

    def __init__(
        self,
        model: Model,
        options: Options,
        schema: Schema | None,
        count: int,
        returns_errors: bool,
        progress: Callable[[float], None],
    ) -> None:
        self.answers = [Answer() for _ in range(count)]
        self._model = model
        self._options = options
        self._schema = schema
        self._returns_errors = returns_errors
        self._progress = progress
        self._num_done = 0

    def read(self, index: int, item: Any, read: Callable[[Any], Input]) -> Input | None:
        try:
            return read(item)
        except TokenloomError as error:
            self._fail(index, error)
            return None

    def answer(self, inputs: dict[int, Input]) -> None:
        try:
            self._generate(inputs)
        except TokenloomError as error:
            if not self._returns_errors:
                raise self._with_culprit(inputs, error) from None
            left = [index for index in inputs if not self.answers[index].finish_reason]
            if len(inputs) == 1 and left:
                self._fail(left[0], error)
                return
            for half in filter(None, (left[: len(left) // 2], left[len(left) // 2 :])):
                self.answer({index: inputs[index] for index in half})

    def _generate(self, inputs: dict[int, Input]) -> None:
        indices = list(inputs)
        for index in indices:
            self.answers[index] = Answer()
        with closing(submit(self._model, self._options, list(inputs.values()))) as stream:
            for event in (event for batch in stream for event in batch if not isinstance(event, Progress)):
                fold(self.answers[indices[event.choice]], event, self._schema)
                if isinstance(event, Finish):
                    self._count_one()

    def _with_culprit(self, inputs: dict[int, Input], error: TokenloomError) -> TokenloomError:
        """If the error is that of one prompt, it says which."""
        for index, item in inputs.items() if isinstance(error, RequestError) and len(self.answers) > 1 else ():
            try:
                self._model.prompts.build(item, self._options)
            except RequestError as own:
                return self._named(index, own)
        return error

    def _fail(self, index: int, error: TokenloomError) -> None:
        if not self._returns_errors:
            raise self._named(index, error) from None
        forget_frames(error)
        self.answers[index] = Answer(finish_reason="error", error=error)
        self._count_one()

    def _named(self, index: int, error: TokenloomError) -> TokenloomError:
        if len(self.answers) == 1 or not isinstance(error, RequestError):
            return error
        message = f"prompt {index} (counting from 0): {error}; return_errors=True lets the others go on"
        return RequestError(message, error.param, error.code)

    def _count_one(self) -> None:
        self._num_done += 1
        if len(self.answers) > 1:
            self._progress(self._num_done / len(self.answers))


def submit(model: Model, options: Options, inputs: Sequence[Input]) -> EventStream:
    prepared = model.prepare(inputs, options)
    if prepared.ignored:
        message = f"these have no effect here: {', '.join(prepared.ignored)}"
        warnings.warn(message, stacklevel=_frames_to_the_caller())
    return model.engine.submit(prepared.request)


def _frames_to_the_caller() -> int:
    """So that a warning names the program's own line."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next(depth for depth, frame in enumerate(frames) if frame.f_globals.get("__package__") != __package__)
