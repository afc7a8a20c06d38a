"""A limit on the work of a translation."""

from tokenloom import cancellation

_CHARACTERS_IN_A_STEP = 64


class TooIntricate(Exception):
    """A budget has run out."""


class Budget:
    """It counts steps of a few microseconds, not seconds, so that what is accepted does not depend on the load."""

    def __init__(self, steps: int) -> None:
        self.steps_left = steps

    def spend(self, steps: int, characters: int = 0) -> None:
        """Text that is built or copied, such as a path, counts too: one long name may be in thousands of them."""
        cancellation.check()
        self.steps_left -= steps + characters // _CHARACTERS_IN_A_STEP
        if self.steps_left < 0:
            raise TooIntricate
