"""The operator's own logits processors: loading them, checking them and calling them."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import PydanticUserError, TypeAdapter, ValidationError

from tokenloom.decoding.logits import Ids, Logits
from tokenloom.errors import EngineError, RequestError, SetupError
from tokenloom.options import ProcessorCall

ENTRY_POINT_GROUP = "tokenloom.logits_processors"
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
        self._is_class = inspect.isclass(target)
        call = target.__call__ if self._is_class else target
        try:
            if inspect.iscoroutinefunction(call) or (
                self._is_class and not any("__call__" in vars(c) for c in target.__mro__)
            ):
                raise TypeError("it is async, or has no __call__")
            signature = inspect.signature(target)
            if self._is_class:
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

    def make(self, args: Mapping[str, Any], context: ProcessorContext) -> Callable[[Ids, Logits], Any]:
        args = {key: self._checked(key, value) for key, value in args.items()}
        if "context" in self._signature.parameters:
            args["context"] = context
        try:
            self._signature.bind(**args)
            return self._target(**args) if self._is_class else partial(self._target, **args)
        except Exception as error:
            raise RequestError(f"logits processor {self.name} refuses its args: {error}", "logits_processors") from None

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


def load_processors(specs: Iterable[str]) -> dict[str, ProcessorKind]:
    """Those that installed packages declare, and those given as NAME=module:attribute or NAME=file.py:attribute."""
    loaders: dict[str, Callable[[], Any]] = {point.name: point.load for point in entry_points(group=ENTRY_POINT_GROUP)}
    for spec in specs:
        name, _, location = spec.partition("=")
        module, _, attribute = location.rpartition(":")
        if not (name and module and attribute):
            raise SetupError(f"--logits-processor {spec}: expected NAME=module:attribute or NAME=file.py:attribute")
        loaders[name] = partial(_import, module, attribute)
    kinds = {}
    for name, load in loaders.items():
        try:
            target = load()
        except Exception as error:
            raise SetupError(f"logits processor {name} cannot be loaded: {type(error).__name__}: {error}") from None
        kinds[name] = ProcessorKind(name, target)
    return kinds


def _import(location: str, attribute: str) -> Any:
    path = Path(location).expanduser()
    if path.suffix != ".py":
        if "" not in sys.path:
            sys.path.append("")  # a console script does not look in the current folder
        return getattr(importlib.import_module(location), attribute)
    spec = importlib.util.spec_from_file_location(f"tokenloom_processor_{path.stem}", path)
    assert spec is not None and spec.loader is not None, "any path that ends in .py has a loader"
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, attribute)


class Processors:
    """One choice's own instances."""

    def __init__(
        self, calls: Sequence[ProcessorCall], kinds: Mapping[str, ProcessorKind], context: ProcessorContext
    ) -> None:
        self._steps = []
        for call in calls:
            if not isinstance(call.processor, str):
                kind = ProcessorKind(getattr(call.processor, "__name__", type(call.processor).__name__), call.processor)
            elif call.processor in kinds:
                kind = kinds[call.processor]
            else:
                message = f"no logits processor is named {call.processor[:80]!r}; loaded: {', '.join(kinds) or 'none'}"
                raise RequestError(message, "logits_processors")
            self._steps.append((kind.name, kind.make(call.args, context)))

    def __bool__(self) -> bool:
        return bool(self._steps)

    def apply(self, tokens: Ids, logits: Logits) -> Logits:
        """Processors get copies, so that nothing they keep or change can reach another request."""
        for name, step in self._steps:
            row = logits.copy()
            try:
                result = step(tokens.copy(), row)
                with np.errstate(over="ignore"):
                    row = np.array(row if result is None else result, np.float32)
            except (Exception, SystemExit) as error:
                raise EngineError(f"logits processor {name} raised {type(error).__name__}: {error}") from error
            if row.shape != logits.shape:
                raise EngineError(f"logits processor {name} returned shape {row.shape}, not {logits.shape}")
            if np.isnan(highest := row.max()) or highest == -np.inf:
                raise EngineError(f"logits processor {name} returned {'NaN' if np.isnan(highest) else 'only -inf'}")
            row[row < -_LARGEST] = -np.inf if highest >= -_LARGEST else -_LARGEST
            logits = np.minimum(row, np.float32(_LARGEST), out=row)
        return logits
