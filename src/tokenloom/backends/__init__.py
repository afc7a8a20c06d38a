"""Backends turn tokens into logits. They neither schedule nor sample."""
