"""Finding the logits processors that the operator has named or installed."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterable
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from tokenloom.decoding.processors import ProcessorKind
from tokenloom.errors import SetupError

ENTRY_POINT_GROUP = "tokenloom.logits_processors"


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
        except (Exception, SystemExit) as error:
            raise SetupError(f"logits processor {name} cannot be loaded: {type(error).__name__}: {error}") from None
        kinds[name] = ProcessorKind(name, target)
    return kinds


def _import(location: str, attribute: str) -> Any:
    path = Path(location).expanduser()
    if path.suffix != ".py":
        return getattr(_import_module(location), attribute)
    spec = importlib.util.spec_from_file_location(f"tokenloom_processor_{path.stem}", path)
    assert spec is not None and spec.loader is not None, "any path that ends in .py has a loader"
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, attribute)


def _import_module(name: str) -> Any:
    """It looks in the current folder too, which only `python -m` and the `tokenloom` command do by themselves."""
    if "" in sys.path:
        return importlib.import_module(name)
    sys.path.append("")
    try:
        return importlib.import_module(name)
    finally:
        sys.path.remove("")
