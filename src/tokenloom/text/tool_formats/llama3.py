"""Llama 3.1 to 3.3: the answer is a single JSON object."""

from tokenloom.text.tool_formats.base import ToolFormat

LLAMA3 = ToolFormat(
    name="llama3_json",
    trigger="<|python_tag|>",
    bare=True,
    before_name='{"name": "',
    after_name='", "parameters": ',
    after_arguments="}",
)
