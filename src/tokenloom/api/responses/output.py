"""The items of a response, and the events that build them."""

import json
import secrets
from collections.abc import Iterator

import msgspec

from tokenloom.api.bodies import Json
from tokenloom.api.openai import logprob_entries
from tokenloom.api.responses.reading import Toolbox
from tokenloom.events import CallPiece, Piece, Reasoning, Text, Token

# For each type of item: its id's prefix, its events' family, and the field that grows.
_KINDS = {
    "message": ("msg", "output_text", "text"),
    "reasoning": ("rs", "reasoning_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}


class OutputItems:
    """One item is open at a time. Every event is a new object, so a later one never changes an earlier."""

    def __init__(self, toolbox: Toolbox) -> None:
        self.items: list[Json] = []
        self._toolbox = toolbox
        self._raw_input = {tool.name for tool in toolbox.tools if tool.grammar}
        self._open: Json | None = None
        self._is_wrapped = False  # a custom tool's input that comes inside a JSON object
        self._texts: list[str] = []
        self._logprobs: list[msgspec.Raw] = []

    def add(self, piece: Piece) -> Iterator[Json]:
        if isinstance(piece, CallPiece) and piece.name is not None:
            identity = self._toolbox.identities[piece.name]
            yield from self._begin({**identity, "call_id": f"call_{secrets.token_hex(12)}"})
            self._is_wrapped = identity["type"] == "custom_tool_call" and piece.name not in self._raw_input
        elif isinstance(piece, Text | Reasoning):
            kind = "message" if isinstance(piece, Text) else "reasoning"
            if self._open is None or self._open["type"] != kind:
                yield from self._begin({"type": kind})
        text = piece.arguments if isinstance(piece, CallPiece) else piece.text
        entries = logprob_entries(piece.tokens)
        self._texts.append(text)
        self._logprobs += entries
        if text and not self._is_wrapped:
            yield self._progress("delta", {"delta": text}, entries)

    def finish(self, status: str, tokens: tuple[Token, ...]) -> Iterator[Json]:
        if self._open is None:
            yield from self._begin({"type": "message"})
        self._logprobs += logprob_entries(tokens)
        yield from self._end(status)

    def _begin(self, identity: Json) -> Iterator[Json]:
        yield from self._end("completed")
        self._open = {"id": f"{_KINDS[identity['type']][0]}_{secrets.token_hex(12)}", **identity}
        self._texts = []
        self._logprobs = []
        self._is_wrapped = False
        item = self._item("in_progress", "")
        yield {
            "type": "response.output_item.added",
            "output_index": len(self.items),
            "item": item | ({"content": []} if "content" in item else {}),
        }
        if "content" in item:
            yield self._event("content_part.added", {"part": item["content"][0]})

    def _end(self, status: str) -> Iterator[Json]:
        if self._open is None:
            return
        text = "".join(self._texts)
        if self._is_wrapped:
            text = _unwrapped(text)
            yield self._progress("delta", {"delta": text}, [])
        item = self._item(status, text)
        named = {"name": item["name"]} if item["type"] == "function_call" else {}
        yield self._progress("done", {_KINDS[item["type"]][2]: text, **named}, self._logprobs)
        if "content" in item:
            yield self._event("content_part.done", {"part": item["content"][0]})
        yield {"type": "response.output_item.done", "output_index": len(self.items), "item": item}
        self.items.append(item)
        self._open = None

    def _item(self, status: str, text: str) -> Json:
        assert self._open is not None
        item = {**self._open, "status": status}
        logprobs = list(self._logprobs)
        if item["type"] == "message":
            return item | {
                "role": "assistant",
                "content": [{"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}],
            }
        if item["type"] == "reasoning":
            item |= {"summary": [], "content": [{"type": "reasoning_text", "text": text}]}
        else:
            item[_KINDS[item["type"]][2]] = text
        return item | ({"logprobs": logprobs} if logprobs else {})

    def _progress(self, stage: str, fields: Json, logprobs: list[msgspec.Raw]) -> Json:
        assert self._open is not None
        kind = self._open["type"]
        return self._event(f"{_KINDS[kind][1]}.{stage}", fields | ({"logprobs": logprobs} if kind == "message" else {}))

    def _event(self, name: str, fields: Json) -> Json:
        assert self._open is not None
        part = {"content_index": 0} if self._open["type"] in ("message", "reasoning") else {}
        return {
            "type": f"response.{name}",
            "item_id": self._open["id"],
            "output_index": len(self.items),
            **part,
            **fields,
        }


def _unwrapped(arguments: str) -> str:
    for ending in ("", "}", '"}'):  # the cap may have cut it
        try:
            return str(json.loads(arguments + ending)["input"])
        except (ValueError, KeyError):
            continue
    return ""
