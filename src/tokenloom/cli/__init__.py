"""The `tokenloom` command."""

import importlib
import os
import sys
from collections.abc import Sequence

from tokenloom.errors import TokenloomError
from tokenloom.logs import flush_log

# Each has a module of its name, imported only when it is used.
_COMMANDS = {
    "serve": "serve a model over OpenAI's API",
    "chat": "talk to a model in the terminal",
    "bench": "race OpenAI-compatible servers",
}
_USAGE = "usage: tokenloom COMMAND [--help]\n\n" + "\n".join(f"  {name:8}{text}" for name, text in _COMMANDS.items())


def main(arguments: Sequence[str] | None = None) -> int:
    _open_closed_streams()
    if "" not in sys.path:
        sys.path.append("")  # as `python -m` does, so that a processor's module may be in the current folder
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command == "--version":
        print(importlib.import_module("importlib.metadata").version("tokenloom"))
        return 0
    if command not in _COMMANDS:
        asked = command in ("-h", "--help")
        print(_USAGE, file=sys.stdout if asked else sys.stderr)
        return 0 if asked else 2
    try:
        return int(importlib.import_module(f"tokenloom.cli.{command}").run(rest))
    except TokenloomError as error:
        flush_log()
        print(f"tokenloom: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _open_closed_streams() -> None:
    """After `2>&-` the next socket would get stderr's number, and with it whatever a library writes there."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), mode))  # it takes the lowest free number
