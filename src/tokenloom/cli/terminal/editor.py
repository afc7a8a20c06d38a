"""Reading what the user types."""

import io
import os
import sys
from collections.abc import Callable, Collection, Iterator

import platformdirs
from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

_FENCE = '"""'


def line_reader(commands: Collection[str], keeps_history: bool) -> Callable[[], str]:
    """Its function gives one message or command, and raises EOFError at the end. From a pipe, each line is one."""
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(errors="replace")
        return lambda: _fenced(lambda: input().lstrip("\ufeff").rstrip("\r"))
    session: PromptSession[str] = PromptSession(
        "> ",
        history=_history() if keeps_history else InMemoryHistory(),
        completer=_CommandCompleter(commands),
        complete_while_typing=False,
        multiline=True,
        prompt_continuation="  ",
        key_bindings=_keys(),
        reserve_space_for_menu=0,
    )
    return lambda: _unfenced(session.prompt())


def _keys() -> KeyBindings:
    """A paste arrives as one piece, so its line breaks send nothing."""
    keys = KeyBindings()

    @keys.add("enter")
    def send(event: KeyPressEvent) -> None:
        if _is_open(event.current_buffer.text):
            event.current_buffer.newline(copy_margin=False)
        else:
            event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def break_line(event: KeyPressEvent) -> None:
        event.current_buffer.newline(copy_margin=False)

    return keys


def _is_open(text: str) -> bool:
    """As in Ollama, three quotes begin a message of several lines, and three end it."""
    return text.startswith(_FENCE) and not text[len(_FENCE) :].rstrip().endswith(_FENCE)


def _fenced(read: Callable[[], str]) -> str:
    text = read()
    try:
        while _is_open(text):
            text += "\n" + read()
    except EOFError:
        text += _FENCE
    return _unfenced(text)


def _unfenced(text: str) -> str:
    if text.startswith(_FENCE):
        text = text[len(_FENCE) :].rstrip().removesuffix(_FENCE)
    return text.strip("\n").rstrip()


def _history() -> History:
    """Only its owner can read the file. With no home to keep it in, history lasts for this chat."""
    try:
        path = platformdirs.user_state_path("tokenloom", ensure_exists=True) / "history-v1"
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
    except OSError:
        return InMemoryHistory()
    return FileHistory(path)


class _CommandCompleter(Completer):
    def __init__(self, commands: Collection[str]) -> None:
        self._commands = commands

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        word, space, rest = document.text_before_cursor.partition(" ")
        if word == "/image" and space:
            yield from PathCompleter(expanduser=True).get_completions(Document(rest), complete_event)
        elif word.startswith("/") and not space:
            yield from (Completion(name, -len(word)) for name in self._commands if name.startswith(word))
