"""The OpenAPI document. Its options come from their declarations, and all else from the protocols' records."""

import re
from collections.abc import Iterable
from functools import cache
from importlib.metadata import version

from pydantic import TypeAdapter

from tokenloom.api.bodies import Json
from tokenloom.api.schemas import BOOLEAN, DURATION, INTEGER, OBJECT, STRING, either, list_of
from tokenloom.api.wire import Endpoint, WireProtocol
from tokenloom.options import Options
from tokenloom.options.formats import SPELLINGS as FORMAT_SPELLINGS
from tokenloom.options.reading import SPELLINGS

# The options whose shape in a request is looser than, or apart from, their declared type.
_LOOSE = {
    "stop": either(STRING, list_of(STRING)),
    "logit_bias": either(
        {"type": "object", "additionalProperties": {"type": ["number", "boolean"]}}, list_of({"type": "array"})
    ),
    "prediction": either(STRING, OBJECT),
}
_APART = {
    "logprobs": either(BOOLEAN, INTEGER),
    "top_logprobs": INTEGER,
    "logits_processors": list_of(
        {"type": "object", "properties": {"name": STRING, "args": OBJECT}, "required": ["name"]}
    ),
    "response_format": {
        "type": "object",
        "properties": {"type": {"enum": ["text", "json_object", "json_schema"]}, "json_schema": OBJECT},
    },
    "structured_outputs": OBJECT,
    **{
        name: {"json": OBJECT, "choice": list_of(STRING)}.get(kind, STRING)
        for kind, names in FORMAT_SPELLINGS.items()
        for name in names
    },
    **dict.fromkeys(("stream", "return_progress", "timings_per_token"), BOOLEAN),
    "keep_alive": DURATION,
}
_ERROR = {
    "type": "object",
    "required": ["error"],
    "properties": {"error": {"type": "object", "required": ["message", "type"]}},
}


@cache
def _options() -> Json:
    properties: Json = dict(_APART)
    for option, info in Options.model_fields.items():
        for name in SPELLINGS[option].names:
            shape = _LOOSE.get(option) or TypeAdapter(info.rebuild_annotation()).json_schema()
            properties[name] = shape | {
                "description": info.description if name == option else f"The same as `{option}`."
            }
    return {"type": "object", "properties": properties}


def document(protocols: Iterable[WireProtocol], needs_key: bool) -> Json:
    paths: dict[str, Json] = {}
    for protocol in protocols:
        for endpoint in protocol.endpoints:
            for pattern in endpoint.paths:
                path = pattern.replace(":path}", "}")
                paths.setdefault(path, {})[endpoint.method.lower()] = _operation(protocol, endpoint, path, needs_key)
    schemes = {
        "bearer": {"type": "http", "scheme": "bearer"},
        "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    }
    components = {"schemas": {"Options": _options(), "Error": _ERROR}, "securitySchemes": schemes}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Tokenloom", "version": version("tokenloom")},
        "paths": paths,
        "components": components,
    }


def _operation(protocol: WireProtocol, endpoint: Endpoint, path: str, needs_key: bool) -> Json:
    content: Json = {endpoint.content_type: {}}
    body = endpoint.request_schema
    if endpoint.adapter is not None:
        content[protocol.framing.content_type.partition(";")[0]] = {}
        body = {"allOf": [body, {"$ref": "#/components/schemas/Options"}]}
    error = {
        "description": "An error",
        "content": {"application/json": {"schema": protocol.error_schema or {"$ref": "#/components/schemas/Error"}}},
    }
    operation: Json = {
        "summary": endpoint.summary,
        "tags": [protocol.name],
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": STRING} for name in re.findall(r"{(\w+)}", path)
        ],
        "responses": {"200": {"description": "The answer", "content": content}, "default": error},
        "security": [{"bearer": []}, {"header": []}] if needs_key and not endpoint.is_public else [],
    }
    if body is not None:
        operation["requestBody"] = {"required": True, "content": {"application/json": {"schema": body}}}
    return operation
