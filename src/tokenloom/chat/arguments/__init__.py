"""The ways in which models write a call's arguments. Each is read back as a JSON object."""

from tokenloom.chat.arguments.keywords import Keywords
from tokenloom.chat.arguments.literal import Literal
from tokenloom.chat.arguments.nested import Nested
from tokenloom.chat.arguments.syntax import ArgumentSyntax
from tokenloom.chat.arguments.tagged import Tagged

__all__ = ["ArgumentSyntax", "Keywords", "Literal", "Nested", "Tagged"]
