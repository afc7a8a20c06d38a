"""Two logits processors. Serve with `--logits-processor no_repeat=examples/processors.py:no_repeat`."""

import numpy as np
from numpy.typing import NDArray

from tokenloom import ProcessorContext


def no_repeat(tokens: NDArray[np.int64], logits: NDArray[np.float32], window: int = 1) -> NDArray[np.float32]:
    """Forbids the last `window` tokens."""
    logits[tokens[-window:]] = -np.inf
    return logits


class WindDown:
    """Makes the end of the answer likelier with each token past the first `after`."""

    def __init__(self, context: ProcessorContext, after: int = 50, slope: float = 0.5) -> None:
        self.start, self.slope, self.ends = context.prompt_length + after, slope, list(context.end_tokens)

    def __call__(self, tokens: NDArray[np.int64], logits: NDArray[np.float32]) -> None:
        logits[self.ends] += self.slope * max(len(tokens) - self.start, 0)
