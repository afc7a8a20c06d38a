"""Hermes, Qwen 2.5 and Qwen 3: one JSON object between tags for each call."""

from tokenloom.text.tool_formats.base import ToolFormat

HERMES = ToolFormat(
    name="hermes",
    trigger="<tool_call>",
    lead="\n",
    before_name='{"name": "',
    after_name='", "arguments": ',
    after_arguments="}",
    separator="\n</tool_call>\n<tool_call>\n",
    closing="\n</tool_call>",
)
