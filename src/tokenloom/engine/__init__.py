"""Runs the requests of one model: schedules steps, owns the KV cache's pages, and turns logits into events."""
