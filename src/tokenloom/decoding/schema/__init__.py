"""Turns a JSON Schema into one that llguidance compiles, and that allows only what the original allows."""

from tokenloom.decoding.schema.rewrite import Rewritten, rewrite

__all__ = ["Rewritten", "rewrite"]
