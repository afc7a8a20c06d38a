"""Real templates with their markers as special tokens, and replies as a client would assemble them."""

import json
import re
from functools import cache

from support import models
from support.grammars import byte_file, tokenizer_from
from tokenloom.chat.detection import detect_chat_format
from tokenloom.chat.parser import ReplyParser
from tokenloom.chat.renderer import Chat
from tokenloom.chat.template import Template
from tokenloom.events import CallPiece, Reasoning, Text

REAL = [name for name in models.chat_templates() if "_training" not in name]
_MARKER = re.compile(r"<[|｜][^<>\s'+]+>|<\w+[|｜]>|<\w+_of_\w+>|\[/?[A-Z_]{3,}\]|</assistant>")


def chat_from(source, **parsers):
    """Returns it with its tokenizer."""
    file = byte_file(_MARKER.findall(source))
    found = detect_chat_format({"default": Template(source)}, file, **parsers)
    tokenizer = tokenizer_from(file, found.tokens)
    return Chat(found, tokenizer), tokenizer


@cache
def real_chat(name):
    return chat_from(models.chat_template(name))[0]


def parse(layout, text, size=1):
    """The reasoning, the text, and each call's name and arguments; from text that arrives in pieces of this size."""
    parser = ReplyParser(0, layout)
    pieces = [piece for at in range(0, len(text), size) for piece in parser.push(text[at : at + size])]
    pieces += parser.push("", last=True)
    calls = [piece for piece in pieces if isinstance(piece, CallPiece)]
    names = [piece.name for piece in calls if piece.name]
    arguments = ["".join(piece.arguments for piece in calls if piece.index == index) for index in range(len(names))]
    said = ["".join(piece.text for piece in pieces if isinstance(piece, kind)) for kind in (Reasoning, Text)]
    return *said, list(zip(names, arguments, strict=True))


def calls_in(layout, text, size=1):
    return [(name, json.loads(arguments)) for name, arguments in parse(layout, text, size)[2]]
