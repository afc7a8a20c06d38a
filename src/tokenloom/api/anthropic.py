"""/v1/messages."""

import json
import secrets
from collections.abc import Iterable, Iterator
from typing import Any

from tokenloom.api import schemas
from tokenloom.api.anthropic_reading import given_options, read_message, read_system, read_tools
from tokenloom.api.bodies import Json
from tokenloom.api.errors import HttpError
from tokenloom.api.service import Call
from tokenloom.api.tokens import about_model, conversation_tokens
from tokenloom.api.wire import (
    Endpoint,
    ProtocolAdapter,
    WireProtocol,
    named_event,
    refuse_unanswerable,
    server_sent_events,
)
from tokenloom.chat.messages import last_question
from tokenloom.events import CallPiece, Event, Finish, Piece, Prompt, Reasoning
from tokenloom.options import Body, read_options
from tokenloom.serving.inputs import Conversation
from tokenloom.serving.model import Model

_BOOKKEEPING = (
    "model",
    "metadata",
    "service_tier",
    "cache_control",
    "inference_geo",
    "user_profile_id",
    "workspace_id",
)
_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# For each type of block: the type of its deltas, and their field.
_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}


class MessagesAdapter(ProtocolAdapter):
    """Messages with blocks in; blocks of thinking, text and tool use out."""

    def __init__(self, body: Body, model: Model, call: Call | None = None) -> None:
        body.accept(_BOOKKEEPING)
        self.streams = bool(body.optional("stream", bool))
        body.required("messages", list)
        messages = [{"role": "system", "content": system}] if (system := read_system(body)) else []
        tools = read_tools(body)
        items = body.each("messages")
        question = last_question(items)
        messages += [message for item in items for message in read_message(item, tools, item is question)]
        self.inputs = [Conversation(messages)]
        is_prefill = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        defaults = {**model.defaults, **({"continue_final_message": True} if is_prefill else {})}
        self.options = read_options(body, defaults, given_options(body, tools))
        refuse_unanswerable(self.options, "n", "logprobs", "logprobs_mode", "prompt_logprobs")
        self._context = model.context
        self._message: Json = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": model.name,
        }
        self._blocks: list[tuple[Json, list[str]]] = []
        self._ending: Json = {"stop_reason": None, "stop_sequence": None}
        self._usage: Json = {}

    def opening(self) -> Iterable[Json]:
        message = {**self._message, "content": [], **self._ending, "usage": _usage(self.prompt_tokens, 0, 0)}
        return [{"type": "message_start", "message": message}]

    def take(self, event: Event) -> Iterable[Json]:
        if isinstance(event, Prompt):
            return ()
        if not isinstance(event, Finish):
            return list(self._add(event))
        stop = event.stop if isinstance(event.stop, str) else None
        usage = event.usage
        fills_context = usage.prompt_tokens + usage.completion_tokens >= self._context
        is_below_cap = usage.completion_tokens < (self.options.max_tokens or 0)
        if stop:
            reason = "stop_sequence"
        elif event.reason == "length" and fills_context and is_below_cap and not self.options.close_json:
            reason = "model_context_window_exceeded"
        else:
            reason = _REASONS[event.reason]
        self._ending = {"stop_reason": reason, "stop_sequence": stop}
        self._usage = _usage(usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens)
        return list(self._stop_block())

    def keep_alive(self) -> Json:
        return {"type": "ping"}

    def empty_chunk(self, choice: int) -> Json:
        return self.keep_alive()

    def closing(self) -> Iterable[Json]:
        return [{"type": "message_delta", "delta": self._ending, "usage": self._usage}, {"type": "message_stop"}]

    def whole(self) -> Json:
        content = [
            block
            | ({"input": _parsed("".join(texts))} if block["type"] == "tool_use" else {block["type"]: "".join(texts)})
            for block, texts in self._blocks
        ]
        return {**self._message, "content": content, **self._ending, "usage": self._usage}

    def _add(self, piece: Piece) -> Iterator[Json]:
        block: Json | None = None
        if isinstance(piece, CallPiece):
            kind = "tool_use"
            text = piece.arguments
            if piece.name is not None:
                block = {"id": piece.id or f"toolu_{secrets.token_hex(12)}", "name": piece.name, "input": {}}
        else:
            kind = "thinking" if isinstance(piece, Reasoning) else "text"
            text = piece.text
            if not self._blocks or self._blocks[-1][0]["type"] != kind:
                block = {"thinking": "", "signature": ""} if kind == "thinking" else {"text": ""}
        if block is not None:
            yield from self._stop_block()
            self._blocks.append(({"type": kind, **block}, []))
            yield {"type": "content_block_start", "index": len(self._blocks) - 1, "content_block": self._blocks[-1][0]}
        if text:
            self._blocks[-1][1].append(text)
            yield {
                "type": "content_block_delta",
                "index": len(self._blocks) - 1,
                "delta": {"type": _DELTAS[kind][0], _DELTAS[kind][1]: text},
            }

    def _stop_block(self) -> Iterator[Json]:
        if self._blocks:
            yield {"type": "content_block_stop", "index": len(self._blocks) - 1}


def _usage(prompt: int, cached: int, output: int) -> Json:
    return {
        "input_tokens": prompt - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": output,
    }


def _parsed(arguments: str) -> Any:
    try:
        return json.loads(
            arguments, parse_float=lambda text: value if abs(value := float(text)) < float("inf") else text
        )
    except (ValueError, RecursionError):  # the cap has cut it
        return {}


def _count_tokens(body: Body, model: Model) -> Json:
    adapter = MessagesAdapter(body, model)
    return {"input_tokens": len(conversation_tokens(body, model, adapter))}


def _error(error: HttpError) -> Json:
    kind = error.type
    if error.status == 413:
        kind = "request_too_large"
    elif error.status >= 500:
        kind = "api_error"
    return {"type": "error", "error": {"type": kind, "message": error.message, "param": error.param}}


_BODY = schemas.request_body(
    {
        "messages": schemas.MESSAGES,
        "system": schemas.TEXT,
        "tools": schemas.list_of(schemas.OBJECT),
        "tool_choice": schemas.OBJECT,
        "thinking": schemas.OBJECT,
        "output_config": schemas.OBJECT,
    },
    "messages",
)
PROTOCOL = WireProtocol(
    name="Anthropic Messages",
    framing=server_sent_events(named_event),
    error_body=_error,
    error_chunk=_error,
    endpoints=(
        Endpoint(
            paths=("/v1/messages", "/messages"),
            summary="Anthropic's Messages",
            request_schema=_BODY,
            adapter=MessagesAdapter,
        ),
        Endpoint(
            paths=("/v1/messages/count_tokens",),
            summary="The length of a Messages prompt",
            request_schema=_BODY,
            handler=about_model(_count_tokens),
        ),
    ),
)
