"""Conversations: how a model is given one, and how it writes its thinking, its answer and its tool calls."""
