"""What every route shares."""

import asyncio
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager
from typing import Any

from starlette.requests import Request as HttpRequest

from tokenloom.api.bodies import ignored_header, parse_body, receive_body
from tokenloom.api.errors import HttpError
from tokenloom.api.metrics import Metrics
from tokenloom.api.settings import ServerSettings
from tokenloom.engine.model import Model
from tokenloom.engine.registry import ModelRegistry
from tokenloom.errors import RequestError
from tokenloom.options import Body

_SMALL_BODY = 1 << 16  # parsed in less time than handing it to a thread would take


class Service:
    def __init__(self, settings: ServerSettings, registry: ModelRegistry) -> None:
        self.settings = settings
        self.registry = registry
        self.metrics = Metrics(settings.metrics_prefix, lambda: {m.name: m.engine.stats for m in registry.loaded})

    async def read_body(self, request: HttpRequest) -> Body:
        data, deepest = await receive_body(request, self.settings.max_body_size), self.settings.max_json_depth
        return Body(
            parse_body(data, deepest) if len(data) < _SMALL_BODY else await asyncio.to_thread(parse_body, data, deepest)
        )

    def resolve(self, name: Any) -> str:
        """With one model, and not under --strict, any name will do."""
        names = self.registry.names
        if name in names:
            return str(name)
        if name in (None, "") or (len(names) == 1 and not self.settings.strict):
            return names[0]
        message = f"the model {str(name)[:200]!r} is not served here; these are: {', '.join(names)}"
        raise HttpError(404, message, "model", "model_not_found")

    def model(self, name: Any) -> AbstractAsyncContextManager[Model]:
        return self.registry.use(self.resolve(name))

    def ignored_headers(self, body: Body, others: Iterable[str] = ()) -> dict[str, str]:
        unknown = body.ignored()
        if unknown and self.settings.strict:
            raise RequestError(f"unknown fields: {', '.join(unknown)[:500]}", unknown[0][:200], "unknown_parameter")
        return ignored_header([*unknown, *others])
