"""Translates JSON Schema, patterns and GBNF into the Lark that llguidance compiles. It knows nothing of a model."""
