"""The items of a response, and the events that build them."""

import json
import secrets
from collections.abc import Iterator

import msgspec

from tokenloom.api.bodies import Json
from tokenloom.api.openai import logprob_entries
from tokenloom.api.responses.reading import Toolbox
from tokenloom.api.responses.store import item_id
from tokenloom.events import CallPiece, Piece, Reasoning, Text, Token

ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "custom_tool_call": "ctc"}
# For each type of item: its events' family, and the field that grows.
_KINDS = {
    "message": ("output_text", "text"),
    "reasoning": ("reasoning_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}


class OutputItems:
    """One item is open at a time. Every event is a new object, so a later one never changes an earlier."""

    def __init__(self, toolbox: Toolbox, response_id: str) -> None:
        self.items: list[Json] = []
        self._toolbox = toolbox
        self._response_id = response_id
        self._open: Json | None = None
        self._texts: list[str] = []
        self._logprobs: list[msgspec.Raw] = []

    def add(self, piece: Piece) -> Iterator[Json]:
        if isinstance(piece, CallPiece) and piece.name is not None:
            identity = self._toolbox.identities[piece.name]
            yield from self._begin({**identity, "call_id": piece.id or f"call_{secrets.token_hex(12)}"})
        elif isinstance(piece, Text | Reasoning):
            kind = "message" if isinstance(piece, Text) else "reasoning"
            if self._open is None or self._open["type"] != kind:
                yield from self._begin({"type": kind})
        text = piece.arguments if isinstance(piece, CallPiece) else piece.text
        entries = logprob_entries(piece.tokens)
        self._texts.append(text)
        self._logprobs += entries
        if text:
            yield self._progress("delta", {"delta": text}, entries)

    def finish(self, status: str, tokens: tuple[Token, ...]) -> Iterator[Json]:
        if self._open is None:
            yield from self._begin({"type": "message"})
        self._logprobs += logprob_entries(tokens)
        assert self._open is not None
        is_whole = self._open["type"] == "function_call" and _is_json("".join(self._texts))  # the cap came after it
        yield from self._end("completed" if is_whole else status)

    def _begin(self, identity: Json) -> Iterator[Json]:
        yield from self._end("completed")
        self._open = {"id": item_id(ID_PREFIXES[identity["type"]], self._response_id, len(self.items)), **identity}
        self._texts = []
        self._logprobs = []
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
        item = self._item(status, text)
        named = {"name": item["name"]} if item["type"] == "function_call" else {}
        yield self._progress("done", {_KINDS[item["type"]][1]: text, **named}, self._logprobs)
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
            item[_KINDS[item["type"]][1]] = text
        return item | ({"logprobs": logprobs} if logprobs else {})

    def _progress(self, stage: str, fields: Json, logprobs: list[msgspec.Raw]) -> Json:
        assert self._open is not None
        kind = self._open["type"]
        return self._event(f"{_KINDS[kind][0]}.{stage}", fields | ({"logprobs": logprobs} if kind == "message" else {}))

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


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
