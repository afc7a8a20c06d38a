"""Pieces of JSON Schema, for describing request bodies in the OpenAPI document."""

from collections.abc import Mapping

from tokenloom.api.bodies import Json

STRING: Json = {"type": "string"}
BOOLEAN: Json = {"type": "boolean"}
INTEGER: Json = {"type": "integer"}
OBJECT: Json = {"type": "object"}


def list_of(item: Json) -> Json:
    return {"type": "array", "items": item}


def either(*shapes: Json) -> Json:
    return {"anyOf": list(shapes)}


DURATION = either({"type": "number"}, STRING)


def request_body(properties: Mapping[str, Json], *required: str) -> Json:
    return {"type": "object", "properties": {"model": STRING, **properties}, "required": list(required)}


TEXT = either(STRING, list_of({"type": "object", "properties": {"type": STRING, "text": STRING}}), {"type": "null"})
_ROLE = {"enum": ["system", "developer", "user", "assistant", "tool"]}
MESSAGES = list_of(
    {
        "type": "object",
        "properties": {"role": _ROLE, "content": TEXT, "tool_calls": list_of(OBJECT), "tool_call_id": STRING},
        "required": ["role"],
    }
)
PROMPT = either(STRING, list_of(STRING), list_of(INTEGER), list_of(list_of(INTEGER)))
TOOLS = {"tools": list_of(OBJECT), "tool_choice": either({"enum": ["auto", "none", "required"]}, OBJECT)}
CHAT_BODY = request_body({"messages": MESSAGES, **TOOLS}, "messages")
