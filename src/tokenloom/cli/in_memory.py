"""`tokenloom ps` and `stop`, which ask a running server."""

import asyncio
import time
from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Any

from pydantic import Field

from tokenloom.cli.flags import Command, SettingSources
from tokenloom.cli.remote import RemoteSettings, check_status, reaching
from tokenloom.cli.tables import print_table, span
from tokenloom.errors import SetupError
from tokenloom.serving.settings import OnlyAsFlag
from tokenloom.sizes import byte_size

_A_CENTURY = 100 * 365 * 86400


class _StopSettings(RemoteSettings):
    model: Annotated[str, OnlyAsFlag()] = Field(min_length=1)
    """As `tokenloom ps` shows it."""


_PS = Command("ps", "[flags]", ["Shows the models that a running server has in memory."], [RemoteSettings])
_STOP = Command(
    "stop",
    "MODEL [flags]",
    ["Has a running server unload a model. That takes an admin's key, or a server with --allow-admin."],
    [_StopSettings],
)


def show_loaded(arguments: Sequence[str]) -> int:
    settings = SettingSources(_PS, arguments).build(RemoteSettings)
    rows = [
        (each["name"], byte_size(each["size"]), str(each["context_length"]), _until(each["expires_at"]))
        for each in asyncio.run(_ask(settings, "GET", "/api/ps", None, "models"))
    ]
    print_table(("NAME", "MEMORY", "CONTEXT", "UNLOADS"), rows)
    return 0


def unload(arguments: Sequence[str]) -> int:
    settings = SettingSources(_STOP, arguments).build(_StopSettings)
    name = asyncio.run(_ask(settings, "POST", "/models/unload", {"model": settings.model}, "model"))
    print(f"{name} is not in memory now.")
    return 0


async def _ask(settings: RemoteSettings, method: str, path: str, body: object, field: str) -> Any:
    with reaching(settings.address):
        async with settings.client() as client:
            response = await client.request(method, path, json=body)
    await check_status(response)
    try:
        return response.json()[field]
    except (ValueError, LookupError, TypeError):
        raise SetupError(f"what answers at {settings.address} is not Tokenloom") from None


def _until(date: str) -> str:
    seconds = datetime.fromisoformat(date).timestamp() - time.time()
    return "never" if seconds > _A_CENTURY else f"in {span(seconds)}"
