"""The `tokenloom` command."""

import importlib
import sys
from collections.abc import Sequence

from tokenloom.errors import TokenloomError

# Each has a module of its name, imported only when it is used.
_COMMANDS = {
    "serve": "serve a model over OpenAI's API",
    "chat": "talk to a model in the terminal",
    "bench": "race OpenAI-compatible servers",
}
_USAGE = "usage: tokenloom COMMAND [--help]\n\n" + "\n".join(f"  {name:8}{text}" for name, text in _COMMANDS.items())


def main(arguments: Sequence[str] | None = None) -> int:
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
        print(f"tokenloom: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
