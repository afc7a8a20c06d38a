"""Every wire protocol that the server speaks."""

from starlette.routing import compile_path

from tokenloom.api import admin, anthropic, chat, completions, llamacpp, ollama, retrieval, status, tokens
from tokenloom.api.responses import adapter as responses
from tokenloom.api.wire import WireProtocol

PROTOCOLS: list[WireProtocol] = [
    module.PROTOCOL
    for module in (chat, completions, responses, anthropic, llamacpp, ollama, tokens, retrieval, admin, status)
]

PUBLIC_PATHS = frozenset(
    path for protocol in PROTOCOLS for endpoint in protocol.endpoints if endpoint.is_public for path in endpoint.paths
)
_PATTERNS = [
    (compile_path(path)[0], protocol)
    for protocol in PROTOCOLS
    for endpoint in protocol.endpoints
    for path in endpoint.paths
]


def protocol_for(path: str) -> WireProtocol:
    """The protocol whose client asks for this path, so that it gets errors in its own shape, a 404 included."""
    for candidate in (path, "/".join(path.split("/")[:3])):  # /v1/messages/batches is Anthropic's too
        for pattern, protocol in _PATTERNS:
            if pattern.match(candidate):
                return protocol
    return next((each for each in PROTOCOLS if each.path_prefix and path.startswith(each.path_prefix)), chat.PROTOCOL)
