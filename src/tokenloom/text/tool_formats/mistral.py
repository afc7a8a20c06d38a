"""Mistral: a control token before each call; or, in models from before 2025, before a JSON list of them."""

from tokenloom.text.tool_formats.base import ToolFormat

MISTRAL = ToolFormat(
    name="mistral",
    trigger="[TOOL_CALLS]",
    before_name="",
    after_name="[ARGS]",
    separator="[TOOL_CALLS]",
    id_marker="[CALL_ID]",
    short_ids=True,
)

MISTRAL_LIST = ToolFormat(
    name="mistral_list",
    trigger="[TOOL_CALLS]",
    lead="[",
    loose_lead=True,
    before_name='{"name": "',
    after_name='", "arguments": ',
    after_arguments="}",
    separator=", ",
    closing="]",
    id_field=True,
    short_ids=True,
)
