"""The gateway's view of one replica."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from tokenloom.serving.catalog import Catalog

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 5.0  # Ray holds a call to a dead replica until it is back; we try another instead
_PING_SECONDS = 1.0
_LOST_SECONDS = 12.0  # of silence, after which its open requests are given up


class ReplicaLink:
    """It pings the replica, since a machine that is cut off closes no connection, and Ray takes long to notice.

    `latest` gives the catalog that every replica should have, and its version.
    """

    def __init__(self, index: int, handle: Any, latest: Callable[[], tuple[Catalog, int]]) -> None:
        self.index = index
        self.handle = handle
        self.is_up = True  # it gets new requests
        self._latest = latest
        self._heard = time.monotonic()
        self._open: set[asyncio.Timeout] = set()
        self._watcher = asyncio.create_task(self._watch())

    def suspect(self) -> None:
        """It gets no new requests until it answers a ping."""
        if self.is_up:
            log.warning("Replica %d does not answer, so its requests go to the others", self.index)
        self.is_up = False

    @contextlib.asynccontextmanager
    async def while_it_answers(self) -> AsyncIterator[None]:
        """The block gets a TimeoutError once the replica has been silent for too long."""
        async with asyncio.timeout(None) as limit:
            self._open.add(limit)
            try:
                yield
            finally:
                self._open.discard(limit)

    async def _watch(self) -> None:
        while True:
            if await self._ping():
                if not self.is_up:
                    log.info("Replica %d is back", self.index)
                self.is_up = True
            else:
                self.suspect()
            if time.monotonic() - self._heard > _LOST_SECONDS:
                while self._open:
                    self._open.pop().reschedule(0)
            await asyncio.sleep(_PING_SECONDS)

    async def _ping(self) -> bool:
        catalog, version = self._latest()
        call = self.handle.ping.remote(catalog, version)
        try:
            is_healthy: bool = await asyncio.wait_for(_result(call), PATIENCE_SECONDS)
        except Exception:  # Ray has many errors for an actor that is gone
            call.cancel()
            return False
        except asyncio.CancelledError:
            if self._watcher.cancelling():
                raise
            return False  # it is Ray that has cancelled the call
        self._heard = time.monotonic()
        return is_healthy


async def _result(call: Any) -> Any:
    return await call
