"""The errors that a caller can get."""


class TokenloomError(Exception):
    """An error whose message is meant for the user, and needs no traceback."""


class SetupError(TokenloomError):
    """A model, a file or a setting cannot be used."""


class NotFoundError(SetupError):
    """There is no model of that name, or the hub could not be asked."""


class UsageError(SetupError):
    """All that is wrong with a command line."""

    def __init__(self, problems: list[str]) -> None:
        super().__init__("; ".join(problems))
        self.problems = problems


class TooLargeError(SetupError):
    """A model's weights do not fit in the memory, which has `room` bytes for them."""

    def __init__(self, message: str, room: int = 0) -> None:
        super().__init__(message)
        self.room = room


class UnsupportedError(SetupError):
    """This backend cannot run the model, though another may."""


class RequestError(TokenloomError):
    """The request is at fault. `param` names the field."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class EngineError(TokenloomError):
    """The server is at fault."""


class OverloadedError(TokenloomError):
    """The server is too busy; the same request may work later."""


def forget_frames(error: BaseException) -> None:
    """Cuts an error loose from the stack that raised it. Call it once the error has been logged.

    A traceback holds every local variable of its frames, a request's body among them, and often in a cycle that only
    the garbage collector would break.
    """
    linked = (error.__cause__, error.__context__)
    error.__traceback__ = None
    error.__cause__ = None
    error.__context__ = None
    for other in linked:
        if other is not None:
            forget_frames(other)


def first_line(error: Exception, limit: int) -> str:
    """The start of a library's error, for one of ours that has to be a single line."""
    return str(error).strip().partition("\n")[0][:limit]
