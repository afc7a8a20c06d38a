import asyncio
import os
import sys
import time

import numpy as np

RAISED = {
    "raise": ZeroDivisionError,
    "exit": SystemExit,
    "cancel": asyncio.CancelledError,
    "interrupt": KeyboardInterrupt,
}


def misbehave(tokens, logits, how):
    if how in RAISED:
        raise RAISED[how]("on purpose")
    return {"nan": np.full_like(logits, np.nan), "short": logits[:5], "nothing": np.full_like(logits, -np.inf)}[how]


class Counter:
    """Writes the given tokens in turn, by counting its own calls; so any extra or missing call shows."""

    def __init__(self, cycle: list[int], runner_up: int = 0):
        self.cycle, self.runner_up, self.calls = cycle, runner_up, 0

    def __call__(self, tokens, logits):
        logits[self.runner_up] = 500
        logits[self.cycle[self.calls % len(self.cycle)]] = 1000
        self.calls += 1


def even(tokens, logits):
    """A cat, just ahead of a dog."""
    logits[[2644, 2767]] = [101, 100]


class ExitsWhenMade:
    def __init__(self):
        sys.exit(3)

    def __call__(self, tokens, logits):
        pass


def hangs(tokens, logits, until: str):
    """Until a file of this name exists."""
    while not os.path.exists(until):
        time.sleep(0.01)


class HangsWhenMade:
    def __init__(self, until: str):
        hangs(None, None, until)

    def __call__(self, tokens, logits):
        pass
