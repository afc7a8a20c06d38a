"""Sends a batch's requests through the server's own routes, many at a time."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Iterable
from contextlib import suppress

import httpx2

from tokenloom.api.bodies import Json, dump, ignored_names
from tokenloom.batch import results
from tokenloom.batch.requests import GENERATING, Line
from tokenloom.errors import SetupError

# While one answer is long, this many times the running ones may finish behind it and wait for their turn in the file.
_LOOK_AHEAD = 16


async def run_lines(
    client: httpx2.AsyncClient, lines: Iterable[Line], at_once: int, seed: object
) -> AsyncGenerator[tuple[Line, Json], None]:
    """Each line with its result, in the lines' order."""
    loop = asyncio.get_running_loop()
    places = asyncio.Semaphore(at_once)
    room = threading.Semaphore(_LOOK_AHEAD * at_once)
    read: asyncio.Queue[tuple[Line, asyncio.Task[Json]] | Exception | None] = asyncio.Queue()
    running: set[asyncio.Task[Json]] = set()
    is_over = False

    def start(line: Line) -> None:
        if not is_over:
            running.add(task := asyncio.create_task(_run(client, line, places, seed)))
            read.put_nowait((line, task))

    def read_lines() -> None:
        """A pipe may keep it waiting for ever, so it has a thread of its own that nobody waits for."""
        with suppress(RuntimeError):  # the loop has closed
            try:
                for line in lines:
                    room.acquire()
                    loop.call_soon_threadsafe(start, line)
            except Exception as error:  # a batch that is cut short must never pass for a whole one
                loop.call_soon_threadsafe(read.put_nowait, SetupError(f"cannot read the input: {error}"))
            finally:
                loop.call_soon_threadsafe(read.put_nowait, None)

    threading.Thread(target=read_lines, name="tokenloom-input", daemon=True).start()
    try:
        while (item := await read.get()) is not None:
            if isinstance(item, Exception):
                raise item
            line, task = item
            yield line, await task
            running.remove(task)
            room.release()
    finally:
        is_over = True
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)


async def _run(client: httpx2.AsyncClient, line: Line, places: asyncio.Semaphore, seed: object) -> Json:
    if line.body is None:
        return results.unreadable(line)
    body = line.body
    if line.url in GENERATING and all(body.get(name) in (None, -1) for name in ("seed", "sampler_seed")):
        body = body | {"seed": results.seed_for(line, seed)}
    async with places:
        response = await client.post(line.url, content=dump(body))
    ignored = [*line.ignored, *ignored_names(response.headers)]
    return results.answered(line, response.status_code, response.json(), ignored)
