"""The native backend's last product, which runs only as logits or tokens are asked for."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokenloom import _kernels
from tokenloom.backends.protocol import LOGIT_ROWS_AT_ONCE, DeviceSampling, StepOutput
from tokenloom.backends.runtime import Cores


class LMHead:
    """Its results are padded to whole panels, and last until the next `apply`."""

    def __init__(self, cpu: _kernels.Cpu, cores: Cores, matrix: _kernels.Matrix, logit_cap: float) -> None:
        self.vocab_size = matrix.outputs
        self._logit_cap = logit_cap
        self._cpu = cpu
        self._cores = cores
        self._matrix = matrix
        padded = -(-matrix.outputs // _kernels.PANEL) * _kernels.PANEL
        self._buffer = np.zeros((0, padded), np.float32)

    def apply(self, hidden: NDArray[np.float32], allowed: NDArray[np.uint32] | None) -> NDArray[np.float32]:
        if len(hidden) > len(self._buffer):
            self._buffer = np.zeros((len(hidden), self._buffer.shape[1]), np.float32)
        out = self._buffer[: len(hidden)]
        # The head's input has a few very large values, so 8 bits here would cost as much accuracy as in all
        # the layers together.
        with self._cores.turn():
            self._cpu.multiply(
                self._matrix, hidden, out, high_precision=True, allowed=allowed, soft_cap=self._logit_cap
            )
        return out

    def sample(self, rows: NDArray[np.float32], settings: Sequence[DeviceSampling]) -> list[int]:
        with self._cores.turn():
            return [token for token, _ in self._cpu.sample(rows, self.vocab_size, settings)]


class HiddenStates(StepOutput):
    """The head skips the tokens that are not allowed. Without a mask it also computes the rows that come next, so that
    a step whose rows are partly read and partly sampled reads the head's weights once.
    """

    def __init__(self, hidden: NDArray[np.float32], head: LMHead, wanted: list[int] | None = None) -> None:
        """Without `wanted`, all rows are."""
        self._all = hidden
        self._hidden = hidden if wanted is None else hidden[wanted]
        self._head = head
        self._ahead = hidden[:0]  # logits that have yet to be asked for
        self._ahead_from = 0

    def logits(self, start: int, stop: int, allowed: NDArray[np.uint32] | None = None) -> NDArray[np.float32]:
        end = stop if allowed is not None else max(stop, start + LOGIT_ROWS_AT_ONCE)
        rows = self._head.apply(self._hidden[start:end], allowed)
        self._ahead = rows[stop - start :]
        self._ahead_from = stop
        return rows[: stop - start, : self._head.vocab_size]

    def sample(self, start: int, settings: Sequence[DeviceSampling]) -> list[int]:
        rows = self._ahead[: len(settings) if start == self._ahead_from else 0]
        self._ahead = self._ahead[:0]
        tokens = self._head.sample(rows, settings[: len(rows)]) if len(rows) else []
        while group := settings[len(tokens) : len(tokens) + LOGIT_ROWS_AT_ONCE]:
            first = start + len(tokens)
            tokens += self._head.sample(self._head.apply(self._hidden[first : first + len(group)], None), group)
        return tokens

    def hidden_states(self) -> NDArray[np.float32]:
        return self._all
