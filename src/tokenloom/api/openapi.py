"""The OpenAPI document. Its options come from their declarations, and its paths from the route table."""

import re
from collections.abc import Iterable, Mapping
from functools import cache
from importlib.metadata import version

from pydantic import TypeAdapter

from tokenloom.api.access import is_public
from tokenloom.api.wire import Json
from tokenloom.options import Options
from tokenloom.options.formats import SPELLINGS as FORMAT_SPELLINGS
from tokenloom.options.reading import SPELLINGS

_STRING, _BOOLEAN, _INTEGER, _OBJECT = ({"type": kind} for kind in ("string", "boolean", "integer", "object"))


def _list(item: Json) -> Json:
    return {"type": "array", "items": item}


def _either(*shapes: Json) -> Json:
    return {"anyOf": list(shapes)}


def _record(properties: Mapping[str, Json], *required: str) -> Json:
    return {"type": "object", "properties": {"model": _STRING, **properties}, "required": list(required)}


_TEXT = _either(_STRING, _list({"type": "object", "properties": {"type": _STRING, "text": _STRING}}), {"type": "null"})
_ROLE = {"enum": ["system", "developer", "user", "assistant", "tool"]}
_MESSAGES = _list(
    {
        "type": "object",
        "properties": {"role": _ROLE, "content": _TEXT, "tool_calls": _list(_OBJECT), "tool_call_id": _STRING},
        "required": ["role"],
    }
)
_PROMPT = _either(_STRING, _list(_STRING), _list(_INTEGER), _list(_list(_INTEGER)))
_TOOLS = {"tools": _list(_OBJECT), "tool_choice": _either({"enum": ["auto", "none", "required"]}, _OBJECT)}
# The options whose shape in a request is looser than, or apart from, their declared type.
_LOOSE = {
    "stop": _either(_STRING, _list(_STRING)),
    "logit_bias": _either(
        {"type": "object", "additionalProperties": {"type": ["number", "boolean"]}}, _list({"type": "array"})
    ),
    "prediction": _either(_STRING, _OBJECT),
}
_APART = {
    "logprobs": _either(_BOOLEAN, _INTEGER),
    "top_logprobs": _INTEGER,
    "logits_processors": _list(
        {"type": "object", "properties": {"name": _STRING, "args": _OBJECT}, "required": ["name"]}
    ),
    "response_format": {
        "type": "object",
        "properties": {"type": {"enum": ["text", "json_object", "json_schema"]}, "json_schema": _OBJECT},
    },
    "structured_outputs": _OBJECT,
    **{
        name: {"json": _OBJECT, "choice": _list(_STRING)}.get(kind, _STRING)
        for kind, names in FORMAT_SPELLINGS.items()
        for name in names
    },
    "stream": _BOOLEAN,
}
_GENERATING = {
    "/v1/chat/completions": ("OpenAI's chat completions", _record({"messages": _MESSAGES, **_TOOLS}, "messages")),
    "/v1/completions": ("OpenAI's completions", _record({"prompt": _PROMPT, "suffix": _STRING}, "prompt")),
    "/v1/responses": (
        "OpenAI's Responses",
        _record(
            {
                "input": _either(_STRING, _list(_OBJECT)),
                "instructions": _STRING,
                "previous_response_id": _STRING,
                "store": _BOOLEAN,
                "text": _OBJECT,
                "reasoning": _OBJECT,
                "include": _list(_STRING),
                **_TOOLS,
            }
        ),
    ),
    "/v1/messages": (
        "Anthropic's Messages",
        _record(
            {
                "messages": _MESSAGES,
                "system": _TEXT,
                "tools": _list(_OBJECT),
                "tool_choice": _OBJECT,
                "thinking": _OBJECT,
                "output_config": _OBJECT,
            },
            "messages",
        ),
    ),
    "/completion": ("llama.cpp's completion", _record({"prompt": _PROMPT}, "prompt")),
    "/infill": (
        "llama.cpp's infill",
        _record({"input_prefix": _STRING, "input_suffix": _STRING, "input_extra": _list(_OBJECT), "prompt": _STRING}),
    ),
}
_TO_TOKENS = _record(
    {
        **dict.fromkeys(("prompt", "content", "text", "input"), _STRING),
        "messages": _MESSAGES,
        "add_special_tokens": _BOOLEAN,
        "with_pieces": _BOOLEAN,
    }
)
_RERANK = _record(
    {
        "query": _STRING,
        "documents": _list(_either(_STRING, _OBJECT)),
        "top_n": _INTEGER,
        "return_documents": _BOOLEAN,
        "truncate": _BOOLEAN,
    },
    "query",
    "documents",
)
_OTHER_BODIES = {
    **dict.fromkeys(
        ("/tokenize", "/v1/token/encode", "/extras/tokenize", "/extras/tokenize/count"),
        ("Text or messages to tokens", _TO_TOKENS),
    ),
    **dict.fromkeys(
        ("/detokenize", "/v1/token/decode", "/extras/detokenize"),
        ("Tokens to text", _record({"tokens": _list(_INTEGER)}, "tokens")),
    ),
    **dict.fromkeys(("/v1/rerank", "/rerank"), ("Orders documents by their relevance to a query", _RERANK)),
    "/apply-template": ("The prompt for some messages", _GENERATING["/v1/chat/completions"][1]),
    "/v1/messages/count_tokens": ("The length of a Messages prompt", _GENERATING["/v1/messages"][1]),
    "/v1/embeddings": (
        "OpenAI's embeddings",
        _record(
            {
                "input": _either(_STRING, _list(_STRING)),
                "dimensions": _INTEGER,
                "encoding_format": {"enum": ["float", "base64"]},
                "truncate": _BOOLEAN,
            },
            "input",
        ),
    ),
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


def document(routes: Iterable[tuple[str, Iterable[str]]], needs_key: bool) -> Json:
    paths: dict[str, Json] = {}
    for path, methods in routes:
        path = path.replace(":path}", "}")
        for method in sorted(set(methods) - {"HEAD"}):
            paths.setdefault(path, {})[method.lower()] = _operation(path, method, needs_key)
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


def _operation(path: str, method: str, needs_key: bool) -> Json:
    content: Json = {"text/plain" if path == "/metrics" else "application/json": {}}
    error = {
        "description": "An error",
        "content": {"application/json": {"schema": {"$ref": "#/components/schemas/Error"}}},
    }
    operation: Json = {
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": _STRING} for name in re.findall(r"{(\w+)}", path)
        ],
        "responses": {"200": {"description": "The answer", "content": content}, "default": error},
        "security": [{"bearer": []}, {"header": []}] if needs_key and not is_public(path) else [],
    }
    if method != "POST":
        return operation
    summary, body = (_GENERATING | _OTHER_BODIES)[path]
    if path in _GENERATING:
        content["text/event-stream"] = {}
        body = {"allOf": [body, {"$ref": "#/components/schemas/Options"}]}
    return operation | {
        "summary": summary,
        "requestBody": {"required": True, "content": {"application/json": {"schema": body}}},
    }
