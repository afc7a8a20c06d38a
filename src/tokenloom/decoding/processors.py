"""The operator's own logits processors: checking them and calling them."""

import copy
import inspect
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from pydantic import PydanticUserError, TypeAdapter, ValidationError

from tokenloom.decoding.logits import Ids, Logits
from tokenloom.decoding.snapshots import copy_of
from tokenloom.errors import EngineError, RequestError, SetupError
from tokenloom.options import ProcessorCall

_FORMS = "a function (tokens, logits, **args), or a class whose __call__ takes (tokens, logits)"
_LARGEST = 1e30  # leaves room for the sampler's arithmetic in float32


@dataclass(frozen=True)
class ProcessorContext:
    """Given to a processor that has a parameter named `context`."""

    prompt_length: int
    vocab_size: int
    end_tokens: tuple[int, ...]
    encode: Callable[[str], list[int]]
    decode: Callable[[Sequence[int]], str]


class ProcessorKind:
    """A function or class whose signature has been checked."""

    def __init__(self, name: str, target: Any) -> None:
        self.name = name
        self._target = target
        self.is_class = inspect.isclass(target)
        call = target.__call__ if self.is_class else target
        try:
            if inspect.iscoroutinefunction(call) or (
                self.is_class and not any("__call__" in vars(c) for c in target.__mro__)
            ):
                raise TypeError("it is async, or has no __call__")
            signature = inspect.signature(target)
            if self.is_class:
                inspect.signature(call).bind(None, None, None)
            else:
                signature.bind_partial(None, None)
                rest = list(signature.parameters.values())
                signature = signature.replace(
                    parameters=[p for i, p in enumerate(rest) if i > 1 or p.kind == p.VAR_KEYWORD]
                )
        except (TypeError, ValueError) as error:
            raise SetupError(f"logits processor {name} must be {_FORMS}: {error}") from None
        self._signature = signature

    def identity(self) -> tuple[str, str]:
        """Its own name in the module that defines it, and that module's source. Either is empty if it cannot be had."""
        name = getattr(self._target, "__qualname__", "")
        try:
            return name, inspect.getsource(sys.modules[self._target.__module__])
        except (AttributeError, KeyError, OSError, TypeError):
            return name, ""

    def make(self, args: Mapping[str, Any], context: ProcessorContext) -> Callable[[Ids, Logits], Any]:
        """A new instance of the class, or the function with its arguments bound."""
        args = {key: self._checked(key, value) for key, value in args.items()}
        if "context" in self._signature.parameters:
            args["context"] = context
        try:
            self._signature.bind(**args)
            return self._target(**args) if self.is_class else partial(self._target, **args)
        except Exception as error:
            raise RequestError(f"logits processor {self.name} refuses its args: {error}", "logits_processors") from None
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
                raise  # a real Ctrl-C, in a program that uses LLM
            raise EngineError(f"logits processor {self.name} raised {type(error).__name__}: {error}") from error

    def _checked(self, key: str, value: Any) -> Any:
        """Holds an argument to its annotation, if it has one that pydantic understands."""
        parameter = self._signature.parameters.get(key)
        if parameter is None or parameter.annotation is parameter.empty:
            return value
        try:
            return TypeAdapter(parameter.annotation).validate_python(value)
        except ValidationError as error:
            message = f"logits processor {self.name}: {key}: {error.errors()[0]['msg']}"
            raise RequestError(message, "logits_processors") from None
        except (PydanticUserError, NameError):
            return value


class Processors:
    """One choice's own processors. Whatever they raise, `SystemExit` included, becomes that request's error."""

    def __init__(
        self, calls: Sequence[ProcessorCall], kinds: Mapping[str, ProcessorKind], context: ProcessorContext
    ) -> None:
        self._context = context
        self._kinds = [_kind_of(call, kinds) for call in calls]
        self._instances = [kind.make(call.args, context) for kind, call in zip(self._kinds, calls, strict=True)]

    def __bool__(self) -> bool:
        return bool(self._kinds)

    @property
    def have_state(self) -> bool:
        """Whether any is an instance of a class. A function is taken to depend on its arguments alone."""
        return any(kind.is_class for kind in self._kinds)

    def snapshot(self) -> "Processors | None":
        """A copy that goes on apart from this one, or None if an instance cannot be copied."""
        context = self._context
        shared = (context, context.encode, context.decode)  # they lead to the tokenizer
        twin = copy.copy(self)
        try:
            twin._instances = [
                copy_of(instance, shared) if kind.is_class else instance
                for kind, instance in zip(self._kinds, self._instances, strict=True)
            ]
        except BaseException:  # it holds a lock or a closure, say; copying runs its code, which may raise anything
            return None
        return twin

    def apply(self, tokens: Ids, logits: Logits) -> Logits:
        """A new row. Processors get copies, so that nothing they keep or change can reach another request."""
        for kind, instance in zip(self._kinds, self._instances, strict=True):
            row = logits.copy()
            try:
                result = instance(tokens.copy(), row)
                with np.errstate(over="ignore"):
                    row = np.array(row if result is None else result, np.float32)
            except BaseException as error:  # this is the engine's thread, where no real KeyboardInterrupt comes
                raise EngineError(f"logits processor {kind.name} raised {type(error).__name__}: {error}") from error
            logits = _checked_row(kind.name, row, logits.shape)
        return logits


def _kind_of(call: ProcessorCall, kinds: Mapping[str, ProcessorKind]) -> ProcessorKind:
    if not isinstance(call.processor, str):
        return ProcessorKind(getattr(call.processor, "__name__", type(call.processor).__name__), call.processor)
    if call.processor not in kinds:
        message = f"no logits processor is named {call.processor[:80]!r}; loaded: {', '.join(kinds) or 'none'}"
        raise RequestError(message, "logits_processors")
    return kinds[call.processor]


def _checked_row(name: str, row: Logits, shape: tuple[int, ...]) -> Logits:
    """A processor's result, brought into the range that the sampler can work in."""
    if row.shape != shape:
        raise EngineError(f"logits processor {name} returned shape {row.shape}, not {shape}")
    highest = row.max()
    if np.isnan(highest):
        raise EngineError(f"logits processor {name} returned NaN")
    if highest == -np.inf:
        raise EngineError(f"logits processor {name} returned only -inf")
    row[row < -_LARGEST] = -np.inf if highest >= -_LARGEST else -_LARGEST
    return np.minimum(row, np.float32(_LARGEST), out=row)
