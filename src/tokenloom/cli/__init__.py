"""The `tokenloom` command."""

import importlib
import os
import sys
from collections.abc import Sequence

from tokenloom.errors import TokenloomError, UsageError
from tokenloom.logs import flush_log
from tokenloom.suggestions import did_you_mean

# Each one's module, which is imported only when it is used; its function there; and what it does.
_COMMANDS = {
    "serve": ("serve", "run", "serve a model, or all that are on disk, over OpenAI's, Anthropic's and Ollama's APIs"),
    "chat": ("chat", "run", "talk to a model in the terminal (also: run)"),
    "batch": ("batch", "run", "answer a file of requests"),
    "pull": ("on_disk", "pull", "download a model"),
    "list": ("on_disk", "list_models", "show the models that are on disk (also: ls)"),
    "rm": ("on_disk", "remove", "delete a downloaded model"),
    "ps": ("in_memory", "show_loaded", "show the models that a server has in memory"),
    "stop": ("in_memory", "unload", "have a server unload a model"),
    "bench": ("bench", "run", "race OpenAI-compatible servers"),
}
_OLLAMA_NAMES = {"run": "chat", "ls": "list"}
_USAGE = "usage: tokenloom COMMAND [--help]\n\n" + "\n".join(f"  {name:8}{of[2]}" for name, of in _COMMANDS.items())


def main(arguments: Sequence[str] | None = None) -> int:
    _open_closed_streams()
    if "" not in sys.path:
        sys.path.append("")  # as `python -m` does, so that a processor's module may be in the current folder
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command == "help" and rest:
        command, rest = rest[0], ["--help"]
    command = _OLLAMA_NAMES.get(command, command)
    if command == "--version":
        print(importlib.import_module("importlib.metadata").version("tokenloom"))
        return 0
    if command in ("-h", "--help", "help"):
        print(_USAGE)
        return 0
    if command not in _COMMANDS:
        typed = command.partition("=")[0]
        print(f"tokenloom: {typed} is not a command{did_you_mean(typed, _COMMANDS)}\n\n{_USAGE}", file=sys.stderr)
        return 2
    module, function, _ = _COMMANDS[command]
    try:
        return int(getattr(importlib.import_module(f"tokenloom.cli.{module}"), function)(rest))
    except TokenloomError as error:
        flush_log()
        for problem in error.problems if isinstance(error, UsageError) else [str(error)]:
            print(f"tokenloom: {' '.join(problem.splitlines())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as after `| head`. Python would complain again as it flushes stdout at the end.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:  # such as a full disk under stdout
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        print(f"tokenloom: {error}", file=sys.stderr)
        return 1


def _open_closed_streams() -> None:
    """After `2>&-` the next socket would get stderr's number, and with it whatever a library writes there."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), mode))  # it takes the lowest free number
