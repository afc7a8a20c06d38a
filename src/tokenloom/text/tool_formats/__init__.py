"""The ways in which models write tool calls."""

import re

from tokenloom.text.tool_formats.base import ToolFormat
from tokenloom.text.tool_formats.fallback import FALLBACK
from tokenloom.text.tool_formats.hermes import HERMES
from tokenloom.text.tool_formats.llama3 import LLAMA3
from tokenloom.text.tool_formats.mistral import MISTRAL, MISTRAL_LIST
from tokenloom.text.tool_formats.qwen3_coder import QWEN3_CODER

FORMATS = {shape.name: shape for shape in (HERMES, QWEN3_CODER, MISTRAL, MISTRAL_LIST, LLAMA3, FALLBACK)}


def recognize(rendered: str, name: str, arguments: dict[str, str]) -> ToolFormat | None:
    """The format in which a template has rendered this call."""
    for shape in FORMATS.values():
        opening = "" if shape.bare else f"{re.escape(shape.trigger)} ?{re.escape(shape.lead)}"
        own_id = rf"({re.escape(shape.id_marker)}\w+)?" if shape.id_marker else ""
        ending = shape.after_name + shape.write_arguments(arguments)
        if re.search(opening + re.escape(shape.before_name + name) + own_id + re.escape(ending), rendered):
            return shape
    return None
