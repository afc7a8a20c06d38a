"""Tokenloom: a fast, programmable, deterministic LLM server. Only the names in `__all__` are public."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokenloom.decoding.processors import ProcessorContext
    from tokenloom.errors import TokenloomError
    from tokenloom.events import Token
    from tokenloom.llm import LLM, Answer

__all__ = ["LLM", "Answer", "ProcessorContext", "Token", "TokenloomError"]

# Importing them takes a second, in which the command could not yet answer Ctrl-C. So each waits until it is used.
_MODULES = {
    "LLM": "llm",
    "Answer": "llm",
    "ProcessorContext": "decoding.processors",
    "Token": "events",
    "TokenloomError": "errors",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'tokenloom' has no attribute {name!r}")
    return getattr(importlib.import_module(f"tokenloom.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
