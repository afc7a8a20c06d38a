"""/v1/messages."""

import json
import secrets
from collections.abc import Iterable, Iterator
from typing import Any

from tokenloom.api.errors import HttpError, anthropic_error
from tokenloom.api.wire import Json, NamedEvents, refuse_unanswerable
from tokenloom.engine.input_processor import Conversation
from tokenloom.engine.model import Model
from tokenloom.errors import RequestError
from tokenloom.events import CallPiece, Event, Finish, Piece, Prompt, Reasoning
from tokenloom.options import Body, Tool, ToolChoice, read_options
from tokenloom.options.formats import each_format, only_format, typed_format
from tokenloom.options.reading import Found
from tokenloom.options.tools import read_tool
from tokenloom.text.messages import Message, read_content, read_part, read_role, tool_call

_BOOKKEEPING = (
    "model",
    "metadata",
    "service_tier",
    "cache_control",
    "inference_geo",
    "user_profile_id",
    "workspace_id",
)
# Claude Code starts its system prompt with this and a changing hash, which would spoil every prefix.
BILLING_LINE = "x-anthropic-billing-header:"
_MODES = {"auto": "auto", "any": "required", "tool": "required", "none": "none"}
_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# For each type of block: the type of its deltas, and their field.
_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}


class MessagesAdapter(NamedEvents):
    def __init__(self, body: Body, model: Model, owner: str) -> None:
        body.accept(_BOOKKEEPING)
        self.streams = bool(body.optional("stream", bool))
        body.required("messages", list)
        messages = [{"role": "system", "content": system}] if (system := _read_system(body)) else []
        messages += [message for item in body.each("messages") for message in _read_message(item)]
        self.inputs = [Conversation(messages)]
        is_prefill = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        thinking, defaults = (
            body.inner("thinking"),
            {**model.defaults, **({"continue_final_message": True} if is_prefill else {})},
        )
        self.options = read_options(body, defaults, _given(body, thinking))
        if (
            (mode := thinking.optional("type", str))
            and model.input_processor.chat
            and model.input_processor.chat.knows("enable_thinking")
        ):
            variables = {**self.options.chat_template_kwargs, "enable_thinking": mode != "disabled"}
            self.options = self.options.model_copy(update={"chat_template_kwargs": variables})
        refuse_unanswerable(self.options, "n", "logprobs", "logprobs_mode", "prompt_logprobs")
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
        stop, usage = event.stop if isinstance(event.stop, str) else None, event.usage
        is_full = (
            event.reason == "length"
            and not self.options.close_json
            and usage.completion_tokens < (self.options.max_tokens or 0)
        )
        reason = "stop_sequence" if stop else "model_context_window_exceeded" if is_full else _REASONS[event.reason]
        self._ending = {"stop_reason": reason, "stop_sequence": stop}
        self._usage = _usage(usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens)
        return list(self._stop_block())

    def closing(self) -> Iterable[Json]:
        return [{"type": "message_delta", "delta": self._ending, "usage": self._usage}, {"type": "message_stop"}]

    def whole(self) -> Json:
        content = [
            block
            | ({"input": _parsed("".join(texts))} if block["type"] == "tool_use" else {block["type"]: "".join(texts)})
            for block, texts in self._blocks
        ]
        return {**self._message, "content": content, **self._ending, "usage": self._usage}

    def failure(self, error: HttpError) -> Iterable[Json]:
        return [anthropic_error(error)]

    def _add(self, piece: Piece) -> Iterator[Json]:
        block: Json | None = None
        if isinstance(piece, CallPiece):
            kind, text = "tool_use", piece.arguments
            block = {"id": f"toolu_{secrets.token_hex(12)}", "name": piece.name, "input": {}} if piece.name else None
        else:
            kind, text = "thinking" if isinstance(piece, Reasoning) else "text", piece.text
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


def _read_system(body: Body) -> str:
    if not isinstance(body.take("system"), list):
        return read_content(body, "system")
    texts = []
    for block in body.each("system"):
        if (text := read_part(block)).startswith(BILLING_LINE) and "\n" not in text.strip():
            block.drop()
        else:
            texts.append(text)
    return "\n".join(texts)


def _read_block(block: Body) -> str:
    if block.take("type") == "tool_reference":
        return f"The tool {block.required('tool_name', str)} is available."
    if block.take("type") == "document" and (source := block.inner("source")).take("type") == "text":
        source.accept(["media_type"])
        return "\n".join(filter(None, (block.optional("title", str), source.optional("data", str))))
    return read_part(block)


def _read_result(block: Body) -> str:
    is_list = isinstance(block.take("content"), list)
    text = "\n".join(map(_read_block, block.each("content"))) if is_list else read_content(block)
    return f"Error: {text}" if block.take("is_error") else text


def _read_message(item: Body) -> list[Message]:
    """Tool results come inside a user's message, and become messages of their own before it."""
    message: Message = {"role": read_role(item)}
    if not isinstance(item.take("content"), list):
        return [message | {"content": read_content(item)}]
    results, texts = [], []
    for block in item.each("content"):
        block.accept(("cache_control", "signature", "caller", "parsed_output"))
        match block.optional("type", str):
            case "tool_result":
                results.append(
                    {
                        "role": "tool",
                        "tool_call_id": block.required("tool_use_id", str),
                        "content": _read_result(block),
                    }
                )
            case "tool_use":
                call = tool_call(block.optional("id", str), block.required("name", str), block.optional("input", dict))
                message.setdefault("tool_calls", []).append(call)
            case "thinking":
                message["reasoning_content"] = block.optional("thinking", str) or ""
            case "redacted_thinking" | "server_tool_use" | "web_search_tool_result":
                block.drop()
            case _:
                texts.append(_read_block(block))
    return results + ([message | {"content": "\n".join(texts)}] if texts or not results else [])


def _given(body: Body, thinking: Body) -> Found:
    tools: list[Tool] = []
    for item in body.each("tools"):
        item.accept(("cache_control", "eager_input_streaming"))
        if item.take("type") in (None, "custom"):
            tools.append(read_tool(item, "input_schema"))
        else:  # hosted by Anthropic, or defined only in its models' training
            item.drop()
    given: Found = {"tools": (tools or None, "tools"), "tool_choice": (None, "tool_choice")}
    if choice := body.inner("tool_choice"):
        if (mode := choice.required("type", str)) not in _MODES:
            raise RequestError("tool_choice.type must be auto, any, tool or none", "tool_choice.type")
        names = (choice.required("name", str),) if mode == "tool" else ()
        given["tool_choice"] = (ToolChoice(_MODES[mode], names, bool(names)), "tool_choice")  # type: ignore[arg-type]
        if choice.take("disable_parallel_tool_use"):
            given["parallel_tool_calls"] = (False, "tool_choice")
    config = body.inner("output_config")
    shapes = [*typed_format(config.inner("format")), *typed_format(body.inner("output_format")), *each_format(body)]
    given["output_format"] = only_format(shapes) or (None, "")
    for option, holder, name in (
        ("reasoning_effort", config, "effort"),
        ("thinking_token_budget", thinking, "budget_tokens"),
    ):
        if (value := holder.take(name)) is not None:
            given[option] = (value, holder.path(name))
    return given
