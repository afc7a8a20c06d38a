"""From settings to a loaded model, and from a caller's input to a request for its engine."""
