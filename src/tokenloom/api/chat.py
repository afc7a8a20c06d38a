"""/v1/chat/completions."""

import secrets
from collections.abc import Iterable

from tokenloom.api import schemas
from tokenloom.api.bodies import Json
from tokenloom.api.openai import FRAMING, ChoicesAdapter, logprob_entries, prompt_logprobs
from tokenloom.api.service import Call
from tokenloom.api.wire import Endpoint, WireProtocol
from tokenloom.chat.messages import read_messages
from tokenloom.errors import RequestError
from tokenloom.events import CallPiece, Event, Finish, Prompt, Reasoning, Text
from tokenloom.options import Body, read_options
from tokenloom.serving.inputs import Conversation
from tokenloom.serving.model import Model

_GROWING = {"function": "arguments", "custom": "input"}  # for each type of call, the field that its deltas add to


class ChatAdapter(ChoicesAdapter):
    """A conversation in; each choice's reasoning, text and tool calls out."""

    id_prefix = "chatcmpl-"
    chunk_object = "chat.completion.chunk"
    whole_object = "chat.completion"

    def __init__(self, body: Body, model: Model, call: Call) -> None:
        super().__init__(body, model)
        body.refuse("audio", "this model writes only text")
        body.refuse("use_beam_search", "there is no beam search")
        body.refuse("chat_template", "a request cannot bring a template; start the server with --chat-template")
        if body.take("modalities") not in (None, ["text"]):
            raise RequestError("modalities: this model writes only text", "modalities")
        self.inputs = [Conversation(read_messages(body))]
        # The older fields have room for one call, and are answered in the older shape.
        self._older = body.take("functions") is not None and body.take("tools") is None
        if body.take("functions") and not self._older:
            body.drop("functions")
        self.options = read_options(
            body, model.defaults, {"parallel_tool_calls": (False, "functions")} if self._older else None
        )
        self._custom_tools = {tool.name for tool in self.options.tools if tool.is_custom}
        self._kinds: dict[int, str] = {}  # of each choice's latest call

    def opening(self) -> Iterable[Json]:
        delta = {"role": "assistant", "content": ""}
        parts = ({"index": i, "delta": delta, "logprobs": None, "finish_reason": None} for i in range(self.options.n))
        return [self._chunk([part]) for part in parts]

    def part(self, event: Event) -> Json | None:
        if isinstance(event, Prompt):
            if event.choice == 0:
                self._extra["prompt_logprobs"] = prompt_logprobs(event.tokens, self.options.prompt_logprobs or 0)
            return None
        entries = logprob_entries(event.tokens)
        part: Json = {
            "delta": {},
            "logprobs": {"content": entries, "refusal": None} if entries else None,
            "finish_reason": None,
        }
        match event:
            case Text():
                part["delta"] = {"content": event.text}
            case Reasoning():
                part["delta"] = {"reasoning_content": event.text, "reasoning": event.text}
            case CallPiece():
                part["delta"] = self._call_delta(event)
            case Finish():
                part["finish_reason"] = (
                    "function_call" if self._older and event.reason == "tool_calls" else event.reason
                )
                part["stop_reason"] = event.stop
        return part

    def join(self, parts: list[Json]) -> Json:
        deltas = [part["delta"] for part in parts]
        message: Json = {"role": "assistant", "content": "".join(d.get("content", "") for d in deltas), "refusal": None}
        if thoughts := "".join(delta.get("reasoning_content", "") for delta in deltas):
            message |= {"reasoning_content": thoughts, "reasoning": thoughts}
        if pieces := [delta["function_call"] for delta in deltas if "function_call" in delta]:
            message["function_call"] = _joined(pieces)
        calls: dict[int, list[Json]] = {}
        for piece in (piece for delta in deltas for piece in delta.get("tool_calls", ())):
            calls.setdefault(piece["index"], []).append(piece)
        if calls:
            message["tool_calls"] = list(map(_joined_call, calls.values()))
        if calls or pieces:
            message["content"] = message["content"] or None
        entries = [entry for part in parts if part["logprobs"] for entry in part["logprobs"]["content"]]
        logprobs = None if self.options.logprobs is None else {"content": entries, "refusal": None}
        return {"message": message, "logprobs": logprobs} | {
            key: parts[-1][key] for key in ("finish_reason", "stop_reason")
        }

    def _call_delta(self, piece: CallPiece) -> Json:
        if piece.name is not None:
            self._kinds[piece.choice] = "custom" if piece.name in self._custom_tools else "function"
        kind = self._kinds[piece.choice]
        call = {_GROWING[kind]: piece.arguments} | ({} if piece.name is None else {"name": piece.name})
        if self._older:
            return {"function_call": call}
        identity = {} if piece.name is None else {"id": piece.id or f"call_{secrets.token_hex(12)}", "type": kind}
        return {"tool_calls": [{"index": piece.index, **identity, kind: call}]}


def _joined_call(pieces: list[Json]) -> Json:
    kind = pieces[0]["type"]
    return {"id": pieces[0]["id"], "type": kind, kind: _joined([piece[kind] for piece in pieces], _GROWING[kind])}


def _joined(pieces: list[Json], field: str = "arguments") -> Json:
    return {"name": pieces[0]["name"], field: "".join(piece[field] for piece in pieces)}


PROTOCOL = WireProtocol(
    name="OpenAI chat",
    framing=FRAMING,
    endpoints=(
        Endpoint(
            paths=("/v1/chat/completions", "/chat/completions"),
            summary="OpenAI's chat completions",
            request_schema=schemas.CHAT_BODY,
            adapter=ChatAdapter,
        ),
    ),
)
