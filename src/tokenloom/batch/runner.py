"""Sends a batch's requests through the server's own routes, many at a time."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Iterable
from urllib.parse import unquote

import httpx2

from tokenloom.api.bodies import Json, dump
from tokenloom.batch import results
from tokenloom.batch.requests import GENERATING, Line

# While one answer is long, this many times the running ones may finish behind it and wait for their turn in the file.
_LOOK_AHEAD = 16


async def run_lines(
    client: httpx2.AsyncClient, lines: Iterable[Line], at_once: int, seed: object
) -> AsyncGenerator[tuple[Line, Json], None]:
    """Each line with its result, in the lines' order."""
    places = asyncio.Semaphore(at_once)
    pending: deque[tuple[Line, asyncio.Task[Json]]] = deque()
    try:
        for line in lines:
            pending.append((line, asyncio.create_task(_run(client, line, places, seed))))
            while len(pending) >= _LOOK_AHEAD * at_once:
                yield pending[0][0], await pending[0][1]
                pending.popleft()
        while pending:
            yield pending[0][0], await pending[0][1]
            pending.popleft()
    finally:
        for _, task in pending:
            task.cancel()
        await asyncio.gather(*(task for _, task in pending), return_exceptions=True)


async def _run(client: httpx2.AsyncClient, line: Line, places: asyncio.Semaphore, seed: object) -> Json:
    if line.body is None:
        return results.unreadable(line)
    body = line.body
    if line.url in GENERATING and all(body.get(name) in (None, -1) for name in ("seed", "sampler_seed")):
        body = body | {"seed": results.seed_for(line, seed)}
    async with places:
        response = await client.post(line.url, content=dump(body))
    ignored = [unquote(name) for name in response.headers.get("x-ignored-fields", "").split(",") if name]
    return results.answered(line, response.status_code, response.json(), ignored)
