"""A Responses request and its answer."""

import json
import time
from collections.abc import Iterable
from contextlib import suppress

from starlette.responses import Response

from tokenloom.api import schemas
from tokenloom.api.bodies import Json, dump
from tokenloom.api.errors import HttpError
from tokenloom.api.openai import BOOKKEEPING
from tokenloom.api.responses.input_items import input_items, page_of
from tokenloom.api.responses.output import OutputItems
from tokenloom.api.responses.reading import TOOLS_ROLE, Toolbox, add_items
from tokenloom.api.responses.store import Responses, Turn, response_of
from tokenloom.api.service import Call
from tokenloom.api.timings import Timings
from tokenloom.api.tokens import about_model, conversation_tokens
from tokenloom.api.wire import (
    Endpoint,
    ProtocolAdapter,
    WireProtocol,
    named_event,
    refuse_unanswerable,
    server_sent_events,
)
from tokenloom.chat.messages import Message
from tokenloom.errors import RequestError
from tokenloom.events import Event, Finish, Prompt
from tokenloom.options import Body, read_options
from tokenloom.options.formats import each_format, only_format, typed_format
from tokenloom.options.reading import Found
from tokenloom.serving.inputs import Conversation
from tokenloom.serving.model import Model


class ResponsesAdapter(ProtocolAdapter):
    """Items in, after those of any previous response; items out, and the response is stored."""

    def __init__(self, body: Body, model: Model, call: Call) -> None:
        body.accept((*BOOKKEEPING, "client_metadata", "stream_options", "max_tool_calls"))
        for name in ("background", "conversation", "prompt"):
            body.refuse(name, "send the input itself, or use previous_response_id")
        if body.take("truncation") not in (None, "disabled"):
            body.drop("truncation")
        self.streams = bool(body.optional("stream", bool))
        store = call.store
        self._store = None if body.optional("store", bool) is False else store
        self._owner = call.owner
        previous = body.optional("previous_response_id", str)
        instructions = body.optional("instructions", str)
        self._previous = store.get(call.owner, previous, "previous_response_id").turn if previous else None
        self._messages: list[Message] = self._previous.conversation() if self._previous else []
        for image in (image for message in self._messages for image in message.get("images", ())):
            image |= {"param": "previous_response_id", "is_required": False}
        self._num_earlier = len(self._messages)
        self._last_earlier = dump(self._messages[-1:])
        self._toolbox = toolbox = Toolbox()
        for item in body.each("tools", lenient=True):
            toolbox.add(item)
        if isinstance(text := body.take("input"), str):
            self._messages.append({"role": "user", "content": text})
        else:
            add_items(self._messages, body.each("input"), toolbox, _ItemFinder(store, call.owner))
        toolbox.add_stored(self._messages[: self._num_earlier])
        spoken = [message for message in self._messages if message["role"] != TOOLS_ROLE]
        messages = ([{"role": "system", "content": instructions}] if instructions else []) + spoken
        if not messages:
            raise RequestError("input is required, and cannot be empty", "input")
        self.inputs = [Conversation(messages, "input")]
        self.options = read_options(body, model.defaults, self._given(body, toolbox))
        refuse_unanswerable(self.options, "n", "prompt_logprobs")
        self._response: Json = (
            {"id": store.new_id()}
            | self._blank(body, model)
            | {"instructions": instructions, "previous_response_id": previous}
        )
        self._output = OutputItems(toolbox, self._response["id"])

    @staticmethod
    def _given(body: Body, toolbox: Toolbox) -> Found:
        given: Found = {"tools": (toolbox.tools.finish(), "tools")}
        given["output_format"] = only_format(
            [*typed_format(body.inner("text").inner("format")), *each_format(body)]
        ) or (None, "")
        if "message.output_text.logprobs" in (body.optional("include", list) or ()):
            given["logprobs"] = (body.take("top_logprobs") or 0, "top_logprobs")
        elif body.take("top_logprobs") == 0 and not body.take("logprobs"):
            given["logprobs"] = (None, "top_logprobs")
        return given

    def _blank(self, body: Body, model: Model) -> Json:
        options = self.options
        tools = body.take("tools") or []
        kept = [
            tool for tool in tools if isinstance(tool, dict) and tool.get("type") in ("function", "custom", "namespace")
        ]
        return {
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "model": model.name,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "metadata": body.optional("metadata", dict) or {},
            "tools": [
                {"parameters": None, "strict": False, **tool} if tool["type"] == "function" else tool for tool in kept
            ],
            "tool_choice": body.take("tool_choice") or "auto",
            "text": {"format": (body.take("text") or {}).get("format") or {"type": "text"}},
            "parallel_tool_calls": options.parallel_tool_calls,
            "temperature": options.temperature,
            "top_p": options.top_p,
            "max_output_tokens": options.max_tokens,
            "store": self._store is not None,
        }

    def opening(self) -> Iterable[Json]:
        return [{"type": f"response.{stage}", "response": self._response} for stage in ("created", "in_progress")]

    def take(self, event: Event) -> Iterable[Json]:
        if isinstance(event, Prompt):
            return ()
        if not isinstance(event, Finish):
            return list(self._output.add(event))
        status = "incomplete" if event.reason == "length" else "completed"
        usage = event.usage
        events = list(self._output.finish(status, event.tokens))
        self._response = self._response | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": self._output.items,
            "timings": Timings.of({0: usage}).as_json(),  # here too, so that the stored response is the same
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }
        if self._store is not None:
            num_inputs = len(self._messages)
            output = Body({"output": self._output.items}).each("output")
            add_items(self._messages, output, self._toolbox, _ItemFinder(self._store, self._owner))
            self._store.put(self._owner, self._response, self._own_turn(), num_inputs)
        return events

    def keep_alive(self) -> Json:
        """Codex's idle timer sees only events."""
        return self.empty_chunk(0)

    def empty_chunk(self, choice: int) -> Json:
        return {"type": "response.in_progress", "response": self._response}

    def closing(self) -> Iterable[Json]:
        return [{"type": f"response.{self._response['status']}", "response": self._response}]

    def whole(self) -> Json:
        return self._response

    def failure(self, error: HttpError) -> Json:
        cause = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": error.message}
        failed = self._response | {"status": "failed", "error": cause, "output": self._output.items}
        return {"type": "response.failed", "response": failed}

    def _own_turn(self) -> Turn:
        num_kept = self._num_earlier
        if num_kept and dump([self._messages[num_kept - 1]]) != self._last_earlier:  # new items have joined it
            num_kept -= 1
        return Turn(self._previous, num_kept, dump(self._messages[num_kept:]))


class _ItemFinder:
    """Finds the items that one request's references name. It reads each stored response once."""

    def __init__(self, store: Responses, owner: str) -> None:
        self._store = store
        self._owner = owner
        self._items: dict[str, Json] = {}

    def __call__(self, reference: Body) -> Json:
        name = reference.required("id", str)
        if name not in self._items:
            with suppress(HttpError):
                stored = self._store.get(self._owner, response_of(name))
                items = json.loads(stored.response)["output"]
                is_output = any(item["id"] == name for item in items)
                self._items |= {item["id"]: item for item in (items if is_output else input_items(stored))}
        if name not in self._items:
            message = f"the item {name[:80]!r} is unknown, has expired, or was not stored"
            raise HttpError(404, message, reference.path("id"), "not_found")
        return self._items[name]


async def _input_tokens(call: Call) -> Json:
    def count(body: Body, model: Model) -> Json:
        adapter = ResponsesAdapter(body, model, call)
        return {"object": "response.input_tokens", "input_tokens": len(conversation_tokens(body, model, adapter))}

    return await about_model(count)(call)


async def _input_items(call: Call) -> Response:
    stored = call.store.get(call.owner, call.http.path_params["id"])
    page = await call.in_thread(lambda: dump(page_of(input_items(stored), call.http.query_params)))
    return Response(page, media_type="application/json")


async def _retrieve(call: Call) -> Response:
    stored = call.store.get(call.owner, call.http.path_params["id"])
    return Response(stored.response, media_type="application/json")


async def _delete(call: Call) -> Json:
    name = call.http.path_params["id"]
    call.store.get(call.owner, name, delete=True)
    return {"id": name, "object": "response", "deleted": True}


def _numbered_event(chunk: Json, number: int) -> bytes:
    return named_event(chunk | {"sequence_number": number}, number)


def _error_chunk(error: HttpError) -> Json:
    return {"type": "error", "code": "server_error", "message": error.message, "param": error.param}


_BODY = schemas.request_body(
    {
        "input": schemas.either(schemas.STRING, schemas.list_of(schemas.OBJECT)),
        "instructions": schemas.STRING,
        "previous_response_id": schemas.STRING,
        "store": schemas.BOOLEAN,
        "text": schemas.OBJECT,
        "reasoning": schemas.OBJECT,
        "include": schemas.list_of(schemas.STRING),
        **schemas.TOOLS,
    }
)
PROTOCOL = WireProtocol(
    name="OpenAI Responses",
    framing=server_sent_events(_numbered_event),
    error_chunk=_error_chunk,
    endpoints=(
        Endpoint(
            paths=("/v1/responses", "/responses"),
            summary="OpenAI's Responses",
            request_schema=_BODY,
            adapter=ResponsesAdapter,
        ),
        Endpoint(
            paths=("/v1/responses/input_tokens",),
            summary="The length of a Responses prompt",
            request_schema=_BODY,
            handler=_input_tokens,
        ),
        Endpoint(
            method="GET",
            paths=("/v1/responses/{id}/input_items",),
            summary="A stored response's input",
            handler=_input_items,
        ),
        Endpoint(method="GET", paths=("/v1/responses/{id}",), summary="A stored response", handler=_retrieve),
        Endpoint(method="DELETE", paths=("/v1/responses/{id}",), summary="Deletes a stored response", handler=_delete),
    ),
)
