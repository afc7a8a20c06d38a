"""The parts of `tokenloom chat`."""
