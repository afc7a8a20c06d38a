"""Tokenloom: a fast, programmable, deterministic LLM server. Only the names in `__all__` are public."""

from tokenloom.decoding.processors import ProcessorContext

__all__ = ["ProcessorContext"]
