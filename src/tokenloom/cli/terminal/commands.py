"""What a line of the chat does: a command, or a message."""

import json
import os
import re
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

from tokenloom.cli.terminal.conversation import Conversation
from tokenloom.cli.terminal.display import aside
from tokenloom.errors import RequestError
from tokenloom.options.reading import SPELLINGS
from tokenloom.serving.checks import options_in
from tokenloom.suggestions import did_you_mean

# A path as a terminal types it when a file is dropped on it: in quotes, or with its spaces escaped.
_IMAGE_PATH = re.compile(
    r"""(?<!\S)(?:(['"])(?P<quoted>[^'"\n]{1,1000}\.(?:png|jpe?g|webp|gif))\1"""
    r"|(?P<bare>(?:\\ |\S){1,1000}\.(?:png|jpe?g|webp|gif)))(?=[\s?!,.;:]|$)",
    re.IGNORECASE,
)
_KEYS = '''Enter sends. Alt-Enter breaks the line, and so does Enter between two """. A paste is one message.
Up and Ctrl-R find earlier lines. Ctrl-C stops an answer. A message may name an image as ./FILE or by its whole path.'''


class Leave(Exception):
    """The user has asked to."""


async def _help(chat: Conversation, rest: str) -> None:
    for name, command in COMMANDS.items():
        if command.about:
            aside(f"{f'{name} {command.takes}':24}{command.about}")
    aside(f"\n{_KEYS}")


async def _clear(chat: Conversation, rest: str) -> None:
    chat.messages, chat.images = [], []
    aside("The chat starts again.")


async def _retry(chat: Conversation, rest: str) -> None:
    if not chat.messages:
        raise RequestError("there is no answer yet")
    await chat.answer(chat.messages[:-1])


async def _undo(chat: Conversation, rest: str) -> None:
    del chat.messages[-2:]
    aside(f"The chat has {len(chat.messages)} messages now.")


async def _system(chat: Conversation, rest: str) -> None:
    if rest:
        chat.system = "" if rest == "off" else rest
    aside(f"System message: {chat.system or 'none'}")


async def _think(chat: Conversation, rest: str) -> None:
    if not rest:
        raise RequestError("/think takes on, off, or an effort such as low")
    switch = {"enable_thinking": rest == "on"} if rest in ("on", "off") else {"reasoning_effort": rest}
    options_in(switch, "/think")
    kept = {name: value for name, value in chat.options.items() if name not in ("enable_thinking", "reasoning_effort")}
    chat.options = kept | switch
    aside(f"Thinking: {rest}")


async def _set(chat: Conversation, rest: str) -> None:
    words = re.split(r"[\s=]+", rest.removeprefix("parameter "), maxsplit=1)  # that word is Ollama's
    name, text = words[0], "".join(words[1:])
    if name in ("think", "nothink") and not text:
        await _think(chat, "on" if name == "think" else "off")
        return
    if name:
        if name in SPELLINGS["n"].names or not (text or name in chat.options):
            raise RequestError(f"{name} cannot be set here" if text else f"{name} is not set; /set takes a value too")
        try:
            value = json.loads(text)
        except ValueError:
            value = text
        options_in({name: value}, "/set")
        same = next((spellings.names for spellings in SPELLINGS.values() if name in spellings.names), (name,))
        chat.options = {key: each for key, each in chat.options.items() if key not in same}
        chat.options |= {name: value} if text else {}
    aside(", ".join(f"{key} = {json.dumps(value)}" for key, value in chat.options.items()) or "No option is set.")


async def _image(chat: Conversation, rest: str) -> None:
    if not rest:
        raise RequestError("/image takes the path of a file")
    chat.attach(_path(rest.strip("'\"")))
    aside("The image goes with your next message.")


async def _model(chat: Conversation, rest: str) -> None:
    if rest:
        await chat.choose_model(rest)
    for card in await chat.models():
        aside(f"{'*' if card['id'] == chat.model else ' '} {card['id']}")


async def _leave(chat: Conversation, rest: str) -> None:
    raise Leave


class _Command(NamedTuple):
    run: Callable[[Conversation, str], Awaitable[None]]
    takes: str = ""
    about: str = ""  # empty for another name of a command


COMMANDS = {
    "/help": _Command(_help, "", "Show this"),
    "/clear": _Command(_clear, "", "Start again"),
    "/retry": _Command(_retry, "", "Answer the last message again"),
    "/undo": _Command(_undo, "", "Take back the last message and its answer"),
    "/system": _Command(_system, "[TEXT|off]", "Show or set the system message"),
    "/think": _Command(_think, "on|off|EFFORT", "Ask for thinking, or for none"),
    "/set": _Command(_set, "[OPTION [VALUE]]", "Show, set or unset a request's options, such as temperature"),
    "/image": _Command(_image, "FILE", "Add an image to the next message"),
    "/model": _Command(_model, "[NAME]", "Show the models, or go on with another"),
    "/bye": _Command(_leave, "", "Leave"),
    "/load": _Command(_model),
    "/?": _Command(_help),
    "/exit": _Command(_leave),
    "/quit": _Command(_leave),
}
_OF_OLLAMA = ("/show", "/save")


async def run_line(chat: Conversation, text: str) -> None:
    """A line that begins with a space is never a command."""
    word, *rest = text.split(maxsplit=1) or [""]
    if text.startswith(" /"):
        await chat.say(text[1:])
    elif word in COMMANDS:
        await COMMANDS[word].run(chat, "".join(rest).strip())
    elif _is_meant_as_command(word):
        raise RequestError(
            f"{word} is not a command{did_you_mean(word, COMMANDS) or '; a space before it sends it as text'}"
        )
    elif word:
        await chat.say(_with_images_attached(chat, text))


def _is_meant_as_command(word: str) -> bool:
    """And so not as the start of a sentence, such as one about /tmp."""
    is_near = word in _OF_OLLAMA or bool(did_you_mean(word, COMMANDS))
    return is_near and bool(re.fullmatch("/[a-z]+", word))


def _with_images_attached(chat: Conversation, text: str) -> str:
    """Only in a message of one line: a pasted log or script may name a file that was never meant to be sent."""

    def attach(found: re.Match[str]) -> str:
        typed = found["quoted"] or found["bare"]
        if not (typed.startswith(("./", "../", "~")) or os.path.isabs(typed)) or not os.path.isfile(_path(typed)):
            return found[0]
        chat.attach(_path(typed))
        aside(f"[Added the image {_path(typed)}]")
        return ""

    return text if "\n" in text else _IMAGE_PATH.sub(attach, text).strip()


def _path(typed: str) -> Path:
    return Path(os.path.expanduser(typed.replace("\\ ", " ")))
