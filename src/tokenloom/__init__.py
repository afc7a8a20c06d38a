"""Tokenloom: a fast, programmable, deterministic LLM server. Only the names in `__all__` are public."""

from tokenloom.decoding.processors import ProcessorContext
from tokenloom.errors import TokenloomError
from tokenloom.events import Token
from tokenloom.llm import LLM, Answer

__all__ = ["LLM", "Answer", "ProcessorContext", "Token", "TokenloomError"]
