"""Ollama's API."""

from tokenloom.api import schemas
from tokenloom.api.bodies import Json
from tokenloom.api.errors import HttpError
from tokenloom.api.ollama import embeddings, listing, management
from tokenloom.api.ollama.adapters import ChatAdapter, GenerateAdapter
from tokenloom.api.wire import Endpoint, Framing, WireProtocol, json_line


def _error(error: HttpError) -> Json:
    return {"error": error.message}


_COMMON_FIELDS = {"options": schemas.OBJECT, "keep_alive": schemas.DURATION}
_ANSWER_FIELDS = _COMMON_FIELDS | {
    "format": schemas.either({"enum": ["json"]}, schemas.OBJECT),
    "think": schemas.either(schemas.BOOLEAN, {"enum": ["low", "medium", "high", "max"]}),
}
_GENERATE_FIELDS = {
    **dict.fromkeys(("prompt", "system", "suffix"), schemas.STRING),
    "raw": schemas.BOOLEAN,
    "images": schemas.list_of(schemas.STRING),
    "context": schemas.list_of(schemas.INTEGER),
}
_EMBED_FIELDS = {
    "input": schemas.either(schemas.STRING, schemas.list_of(schemas.STRING)),
    "truncate": schemas.BOOLEAN,
    "dimensions": schemas.INTEGER,
}
PROTOCOL = WireProtocol(
    name="Ollama",
    # A line of JSON has no way to say nothing, so the adapters keep a stream alive with empty chunks.
    framing=Framing("application/x-ndjson", json_line, separator=b"\n", keep_alive=b""),
    error_body=_error,
    error_chunk=_error,
    error_schema={"type": "object", "required": ["error"], "properties": {"error": schemas.STRING}},
    path_prefix="/api/",
    endpoints=(
        Endpoint(
            paths=("/api/chat",),
            summary="Ollama's chat",
            request_schema=schemas.request_body({"messages": schemas.MESSAGES, **schemas.TOOLS, **_ANSWER_FIELDS}),
            shortcut=management.chat_without_messages,
            adapter=ChatAdapter,
        ),
        Endpoint(
            paths=("/api/generate",),
            summary="Ollama's answer to one prompt",
            request_schema=schemas.request_body(_GENERATE_FIELDS | _ANSWER_FIELDS),
            shortcut=management.generate_without_prompt,
            adapter=GenerateAdapter,
        ),
        Endpoint(
            paths=("/api/embed",),
            summary="Ollama's embeddings",
            request_schema=schemas.request_body(_EMBED_FIELDS | _COMMON_FIELDS),
            handler=embeddings.embed,
            is_logged=True,
        ),
        Endpoint(
            paths=("/api/embeddings",),
            summary="Ollama's older route, for one text",
            request_schema=schemas.request_body({"prompt": schemas.STRING, **_COMMON_FIELDS}),
            handler=embeddings.embed_one,
            is_logged=True,
        ),
        Endpoint(
            paths=("/api/show",),
            summary="What a model is and can do",
            request_schema=schemas.request_body({}, "model"),
            handler=listing.show,
        ),
        Endpoint(
            paths=("/api/pull",),
            summary="Downloads a model from the Hugging Face hub",
            request_schema=schemas.request_body({"stream": schemas.BOOLEAN}, "model"),
            handler=management.pull_model,
            is_logged=True,
        ),
        Endpoint(method="GET", paths=("/api/tags",), summary="The models that are served", handler=listing.tags),
        Endpoint(method="GET", paths=("/api/ps",), summary="The models that are in memory", handler=listing.ps),
        Endpoint(
            method="GET", paths=("/api/version",), summary="The version of Ollama's API", handler=listing.api_version
        ),
    ),
)
