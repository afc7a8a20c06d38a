"""Learns what a row costs on this machine, and from that how large a step may be and when a draft pays."""

_STEP_SECONDS = 0.25  # the longest that a stream or a cancellation should wait for a step
_MOST_ROWS = 2048
_FULL_STEP = 16  # from this many rows on, a step is bound by arithmetic rather than by reading the weights
_HEAD_SURCHARGE = 1.3  # a draft needs its logits, which a prompt's row does not
_SMOOTHING = 0.3


class StepCostModel:
    def __init__(self, fewest_rows: int = 16) -> None:
        self._fewest_rows = fewest_rows
        self._row_seconds = _STEP_SECONDS / 32
        self._measured = False
        self._least_seconds: float | None = None  # a step with a single row

    @property
    def budget(self) -> int:
        return max(self._fewest_rows, min(int(_STEP_SECONDS / self._row_seconds), _MOST_ROWS))

    def min_accept_prob(self, rows: int) -> float:
        """The chance of success above which a draft saves more time than it costs, beside so many certain rows."""
        if self._least_seconds is None:
            return 0.5
        busy = rows * self._row_seconds * _HEAD_SURCHARGE
        return busy / max(self._least_seconds + busy / 2, busy)

    def record(self, rows: int, seconds: float) -> None:
        each = max(seconds, 1e-9) / rows
        if rows >= _FULL_STEP and self._measured:
            # Quick to slow down: a row costs more the deeper it is in a long prompt.
            self._row_seconds += (each - self._row_seconds) * (0.7 if each > self._row_seconds else _SMOOTHING)
        elif rows >= _FULL_STEP or each < self._row_seconds or not self._measured:
            self._row_seconds, self._measured = each, True
        if rows < _FULL_STEP:
            least = max(seconds - (rows - 1) * self._row_seconds / 2, self._row_seconds)
            before = self._least_seconds or least
            self._least_seconds = before + (least - before) * _SMOOTHING
