"""Tokenloom: a fast, programmable, deterministic LLM server. Only the names in `__all__` are public."""

from tokenloom.decoding.processors import ProcessorContext
from tokenloom.events import Token, TokenloomError
from tokenloom.llm import LLM, Answer

__all__ = ["LLM", "Answer", "ProcessorContext", "Token", "TokenloomError"]
