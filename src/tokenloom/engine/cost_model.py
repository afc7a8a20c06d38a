"""Learns what a row costs on this machine, and from that how large a step may be and when a draft pays."""

_STEP_SECONDS = 0.25  # the longest that a stream or a cancellation should wait for a step
_MOST_ROWS = 2048
_FULL_STEP = 16  # from this many rows on, a step is bound by arithmetic rather than by reading the weights
_HEAD_SURCHARGE = 1.3  # a draft needs its logits, which a prompt's row does not
_SMOOTHING = 0.3
_SMOOTHING_UPWARDS = 0.7  # quick to slow down, since a row costs more the deeper it is in a long prompt


class StepCostModel:
    """A step takes the time to read the weights, or the time of its rows' arithmetic, whichever is longer.

    While the weights set the pace, about half of the arithmetic is hidden behind reading them.
    """

    def __init__(self, min_rows: int = 16) -> None:
        self._min_rows = min_rows
        self._row_seconds = _STEP_SECONDS / 32
        self._is_measured = False
        self._least_seconds: float | None = None  # a step with a single row

    @property
    def token_budget(self) -> int:
        return max(self._min_rows, min(int(_STEP_SECONDS / self._row_seconds), _MOST_ROWS))

    def min_accept_prob(self, rows: int) -> float:
        """The chance of success above which a draft saves more time than it costs, beside so many certain rows.

        A draft costs one row. If it is accepted it saves one token's share of a step, which is the step's time over
        `rows`. So it pays when its chance is above the time of `rows` rows over the time of the step.
        """
        if self._least_seconds is None:
            return 0.5
        arithmetic_seconds = rows * self._row_seconds * _HEAD_SURCHARGE
        step_seconds = max(self._least_seconds + arithmetic_seconds / 2, arithmetic_seconds)
        return arithmetic_seconds / step_seconds

    def record(self, rows: int, seconds: float) -> None:
        """Takes the backend's time for a step."""
        each = max(seconds, 1e-9) / rows
        if rows >= _FULL_STEP and self._is_measured:
            rate = _SMOOTHING_UPWARDS if each > self._row_seconds else _SMOOTHING
            self._row_seconds += (each - self._row_seconds) * rate
        elif each < self._row_seconds or not self._is_measured:  # a small step gives only an upper bound
            self._row_seconds = each
            self._is_measured = True
        if rows < _FULL_STEP:
            least = max(seconds - (rows - 1) * self._row_seconds / 2, self._row_seconds)
            before = self._least_seconds or least
            self._least_seconds = before + (least - before) * _SMOOTHING
