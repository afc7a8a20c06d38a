"""The step loop, and everything that decides what a step computes."""
