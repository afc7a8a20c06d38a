"""Races OpenAI-compatible servers through the same requests."""
