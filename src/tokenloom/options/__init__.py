"""Every generation option, and the ways in which requests spell them."""

from tokenloom.options.body import Body
from tokenloom.options.declared import Options, OutputFormat, ProcessorCall, Tool, ToolChoice
from tokenloom.options.reading import read_options

__all__ = ["Body", "Options", "OutputFormat", "ProcessorCall", "Tool", "ToolChoice", "read_options"]
