"""The `context` of /api/generate: a conversation as a list of numbers, which the client sends back to go on with it.

Ollama's is the tokens of the rendered prompt, which no template can add a turn to. Ours is the tokens of the messages
as lines of JSON, after a line with the format's version. It is about as long, and clients do not look inside.
"""

import json
from collections.abc import Iterable

from tokenloom.chat.messages import Message
from tokenloom.errors import RequestError
from tokenloom.serving.model import Model

_VERSION = 1
_ROLES = ("system", "user", "assistant")
_MOST_TOKENS_FOR_ONE = 8  # escapes make the JSON of a text longer than the text


def begin_context(messages: Iterable[Message], model: Model) -> list[int]:
    """As in Ollama, images and thinking are not kept."""
    return _encode([_VERSION, *([message["role"], message["content"]] for message in messages)], model)


def with_answer(context: list[int], answer: str, model: Model) -> list[int]:
    return context + _encode([["assistant", answer]], model)


def read_context(tokens: list[object], model: Model) -> list[Message]:
    vocabulary = model.tokenizer.vocabulary
    if len(tokens) > _MOST_TOKENS_FOR_ONE * model.context:
        message = (
            f"context is too long: it has {len(tokens)} numbers, and the model has room for {model.context} tokens"
        )
        raise RequestError(message, "context", "context_length_exceeded")
    ids = [token for token in tokens if type(token) is int and 0 <= token < vocabulary.size]
    try:
        version, *pairs = map(json.loads, vocabulary.join(ids).splitlines())
        messages = [{"role": role, "content": content} for role, content in pairs]
    except (ValueError, TypeError, RecursionError):
        version, messages = None, []
    are_messages = all(each["role"] in _ROLES and isinstance(each["content"], str) for each in messages)
    if version != _VERSION or len(ids) < len(tokens) or not are_messages:
        raise RequestError("context is not one that this server has given for this model; use /api/chat", "context")
    return messages


def _encode(lines: list[object], model: Model) -> list[int]:
    return model.tokenizer.encode_bytes("".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines).encode())
