"""A stored response's input, as pages of items. They are made from its messages, so nothing is stored twice."""

import json
from collections.abc import Iterator, Mapping

from tokenloom.api.bodies import Json
from tokenloom.api.responses.output import ID_PREFIXES
from tokenloom.api.responses.reading import TOOLS_ROLE, Toolbox
from tokenloom.api.responses.store import Stored, item_id
from tokenloom.chat.content import split_at_images
from tokenloom.chat.messages import Message
from tokenloom.errors import RequestError
from tokenloom.options import Body

_USUAL_PAGE = 20
_LARGEST_PAGE = 100


def input_items(stored: Stored) -> list[Json]:
    """Those of earlier responses in its chain come first."""
    response = json.loads(stored.response)
    messages = stored.turn.conversation()[: stored.num_inputs]
    toolbox = Toolbox()
    for tool in Body(response).each("tools"):
        toolbox.add(tool)
    toolbox.add_stored(messages)
    custom_calls: set[str] = set()
    items = [item for message in messages for item in _items_of(message, toolbox, custom_calls)]
    return [
        {
            "id": item_id(ID_PREFIXES.get(item["type"], "item"), response["id"], f"in{index}"),
            "status": "completed",
            **item,
        }
        for index, item in enumerate(items)
    ]


def page_of(items: list[Json], query: Mapping[str, str]) -> Json:
    order = query.get("order", "desc")
    limit = query.get("limit", str(_USUAL_PAGE))
    if order not in ("asc", "desc"):
        raise RequestError("order must be asc or desc", "order")
    if limit not in map(str, range(1, _LARGEST_PAGE + 1)):
        raise RequestError(f"limit must be from 1 to {_LARGEST_PAGE}", "limit")
    items = items if order == "asc" else items[::-1]
    ids = [item["id"] for item in items]
    if "after" in query and query["after"] not in ids:
        raise RequestError("after names no item of this response's input", "after")
    rest = items[ids.index(query["after"]) + 1 :] if "after" in query else items
    page = rest[: int(limit)]
    ends = {"first_id": page[0]["id"], "last_id": page[-1]["id"]} if page else {"first_id": "", "last_id": ""}
    return {"object": "list", "data": page, **ends, "has_more": len(rest) > len(page)}


def _items_of(message: Message, toolbox: Toolbox, custom_calls: set[str]) -> Iterator[Json]:
    role = message["role"]
    if role == TOOLS_ROLE:
        yield {"type": "additional_tools", "role": "developer", "tools": message["tools"]}
    elif role == "tool":
        call_id = message.get("tool_call_id", "")
        kind = "custom_tool_call_output" if call_id in custom_calls else "function_call_output"
        yield {
            "type": kind,
            "call_id": call_id,
            "output": _parts_of(message) if "images" in message else message["content"],
        }
    elif role != "assistant":
        yield {"type": "message", "role": role, "content": _parts_of(message)}
    else:
        if thought := message.get("reasoning_content"):
            yield {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": thought}]}
        if message["content"]:
            part = {"type": "output_text", "text": message["content"], "annotations": [], "logprobs": []}
            yield {"type": "message", "role": role, "content": [part]}
    for call in message.get("tool_calls", ()):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        identity = toolbox.identities.get(name, {"type": "function_call", "name": name}) | {"call_id": call["id"]}
        if identity["type"] == "function_call":
            yield identity | {"arguments": json.dumps(arguments, ensure_ascii=False)}
        else:
            custom_calls.add(call["id"])
            yield identity | {"input": arguments.get("input", "")}


def _parts_of(message: Message) -> list[Json]:
    return [
        {"type": "input_text", "text": piece}
        if isinstance(piece, str)
        else {"type": "input_image", "image_url": piece["source"], "detail": piece["detail"]}
        for piece in split_at_images(message) or [""]
    ]
