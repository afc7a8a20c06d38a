"""Drafts from a model: a smaller one, or the MTP head of the one that is served."""
