"""The errors that a caller can get."""


class TokenloomError(Exception):
    """An error whose message is meant for the user, and needs no traceback."""


class SetupError(TokenloomError):
    """A model, a file or a setting cannot be used."""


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
