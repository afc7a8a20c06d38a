"""What a program gets for a prompt."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from tokenloom.errors import TokenloomError
from tokenloom.events import CallPiece, Event, Finish, Prompt, Reasoning, Token, Usage

Schema = type[BaseModel] | Mapping[str, Any]


class ToolCall(NamedTuple):
    """A call of a tool. `arguments` is JSON text."""

    name: str
    arguments: str


@dataclass
class Answer:
    """All that the model gave for one prompt."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)  # if logprobs were asked for
    prompt_tokens: list[Token] = field(default_factory=list)  # if prompt_logprobs were
    finish_reason: str = ""
    usage: Usage | None = None
    parsed: Any = None  # an instance of the pydantic class, if the answer is a whole one
    error: TokenloomError | None = None  # under `return_errors`; its finish_reason is then "error"


def fold(answer: Answer, event: Event, schema: Schema | None) -> None:
    """Adds an event to its answer."""
    (answer.prompt_tokens if isinstance(event, Prompt) else answer.tokens).extend(event.tokens)
    if isinstance(event, Reasoning):
        answer.reasoning += event.text
    elif isinstance(event, CallPiece):
        name, arguments = ToolCall(event.name, "") if event.name else answer.tool_calls.pop()
        answer.tool_calls.append(ToolCall(name, arguments + event.arguments))
    elif not isinstance(event, Finish):
        answer.text += event.text
    else:
        answer.finish_reason = event.reason
        answer.usage = event.usage
        if isinstance(schema, type) and not answer.tool_calls:
            with suppress(ValidationError):  # cut short, or refused by a validator that no schema can express
                answer.parsed = schema.model_validate_json(answer.text)
