import asyncio
import time


def eventually(condition, seconds=30, pause=0.01):
    """Waits for what another thread or process is about to do. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)
    return result


async def soon(condition, seconds=30):
    """The same, while an event loop goes on."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        await asyncio.sleep(0.01)
