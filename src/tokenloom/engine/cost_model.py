"""Learns what a row costs on this machine, and from that how large a step may be and when a draft pays."""

_STEP_SECONDS = 0.25  # the longest that a stream or a cancellation should wait for a step
_PROMPT_STEP_SECONDS = 1.0  # the same, while no answer is under way
_EFFICIENT_ROWS = 128  # with fewer, reading and unpacking the weights is a noticeable part of a prompt's step
_MOST_ROWS = 2048
_FULL_STEP = 16  # from this many rows on, a step is bound by arithmetic rather than by reading the weights
_HEAD_SURCHARGE = 1.3  # a draft needs its logits, which a prompt's row does not
_SMOOTHING = 0.3
_SMOOTHING_UPWARDS = 0.7  # quick to slow down, since a row costs more the deeper it is in a long prompt
_LINE_SMOOTHING = 0.1
_WEIGHT_OF_USUAL_SLOPE = 1.0  # as a variance of the rows


class StepCostModel:
    """A step takes the time to read the weights, or the time of its rows' arithmetic, whichever is longer.

    While the weights set the pace, about half of the arithmetic is hidden behind reading them. But a row may also add
    weights to read, as with experts, so the time of small steps is fitted to their rows.
    """

    def __init__(self, min_rows: int = 16) -> None:
        self.row_seconds = _STEP_SECONDS / 32  # in a full step
        self.has_seen_full_step = False
        self._min_rows = min_rows
        self._is_measured = False
        self._small_steps: _Line | None = None

    @property
    def token_budget(self) -> int:
        return max(self._min_rows, min(int(_STEP_SECONDS / self.row_seconds), _MOST_ROWS))

    @property
    def prompt_budget(self) -> int:
        """In place of `token_budget`, when only prompts are being read."""
        return max(self.token_budget, min(int(_PROMPT_STEP_SECONDS / self.row_seconds), _EFFICIENT_ROWS))

    def step_seconds(self, rows: int) -> float | None:
        """Of a step in which every row is drawn from. None until a small one has been timed."""
        line = self._small_steps
        if line is None:
            return None
        fitted = line.seconds + (rows - line.rows) * line.slope(self.row_seconds / 2)
        return max(fitted, rows * self.row_seconds * _HEAD_SURCHARGE)

    @property
    def draft_seconds(self) -> float:
        """What checking one more draft adds to a step, at the most."""
        slope = self._small_steps.slope(self.row_seconds / 2) if self._small_steps else 0.0
        return max(slope, self.row_seconds * _HEAD_SURCHARGE)

    def min_accept_prob(self, rows: int) -> float:
        """The chance of success above which a draft saves more time than it costs, beside so many certain rows.

        If it is accepted it saves one token's share of a step, which is the step's time over `rows`.
        """
        step_seconds = self.step_seconds(rows)
        return 0.5 if step_seconds is None else min(rows * self.draft_seconds / step_seconds, 1.0)

    def record(self, rows: int, seconds: float) -> None:
        """Takes the backend's time for a step."""
        each = max(seconds, 1e-9) / rows
        if rows >= _FULL_STEP and self._is_measured:
            rate = _SMOOTHING_UPWARDS if each > self.row_seconds else _SMOOTHING
            self.row_seconds += (each - self.row_seconds) * rate
        elif each < self.row_seconds or not self._is_measured:  # a small step gives only an upper bound
            self.row_seconds = each
            self._is_measured = True
        if rows >= _FULL_STEP:
            self.has_seen_full_step = True
        elif self._small_steps is None:
            self._small_steps = _Line(rows, seconds)
        else:
            self._small_steps.add(rows, seconds)


class _Line:
    """A least-squares line from rows to seconds, through the latest steps. It holds their means."""

    def __init__(self, rows: float, seconds: float) -> None:
        self.rows = rows
        self.seconds = seconds
        self._variance = 0.0
        self._covariance = 0.0

    def add(self, rows: int, seconds: float) -> None:
        more_rows = rows - self.rows
        more_seconds = seconds - self.seconds
        self.rows += _LINE_SMOOTHING * more_rows
        self.seconds += _LINE_SMOOTHING * more_seconds
        self._variance = (1 - _LINE_SMOOTHING) * (self._variance + _LINE_SMOOTHING * more_rows * more_rows)
        self._covariance = (1 - _LINE_SMOOTHING) * (self._covariance + _LINE_SMOOTHING * more_rows * more_seconds)

    def slope(self, usual: float) -> float:
        """The usual one, as far as the steps have not differed enough in size to show another."""
        covariance = self._covariance + usual * _WEIGHT_OF_USUAL_SLOPE
        return max(covariance / (self._variance + _WEIGHT_OF_USUAL_SLOPE), 0.0)
