"""Finding a model, reading its files, and describing its architecture."""
