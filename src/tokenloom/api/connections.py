"""Keeps clients that send nothing, or read nothing, from using up the server's connections."""

import asyncio
import contextlib
import sys

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_ENOUGH_FILES = 1 << 16


def raise_file_limit() -> int:
    """Raises the soft limit on open files, which a shell often sets to 256 or 1,024. Returns the limit."""
    if sys.platform == "win32":  # sockets count against no such limit there
        return _ENOUGH_FILES
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return _ENOUGH_FILES
    wanted = _ENOUGH_FILES if hard == resource.RLIM_INFINITY else min(hard, _ENOUGH_FILES)
    with contextlib.suppress(ValueError, OSError):  # macOS has a lower ceiling of its own
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def impatient_protocol(seconds: float, max_silent: int) -> type[asyncio.Protocol]:
    """A class for uvicorn's `http` setting, which closes a connection that has stalled for so many seconds.

    uvicorn times only the wait between requests. This adds to its protocol's callbacks, and replaces none of them.
    """

    class ImpatientProtocol(HttpToolsProtocol):
        _write_timer: asyncio.TimerHandle | None = None
        _num_unanswered = 0

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._abort = transport.abort
            self._expect_headers()

        def connection_lost(self, exc: Exception | None) -> None:
            self._stop_expecting_headers()
            self._stop_write_timer()
            super().connection_lost(exc)

        def data_received(self, data: bytes) -> None:
            if not self._num_unanswered:  # any data stops uvicorn's own timer, even a blank line
                self._expect_headers()
            super().data_received(data)

        def on_headers_complete(self) -> None:
            self._num_unanswered += 1
            self._stop_expecting_headers()
            super().on_headers_complete()

        def on_response_complete(self) -> None:
            self._num_unanswered -= 1
            super().on_response_complete()

        def pause_writing(self) -> None:
            self._write_timer = asyncio.get_running_loop().call_later(seconds, self._abort)
            super().pause_writing()

        def resume_writing(self) -> None:
            self._stop_write_timer()
            super().resume_writing()

        def _expect_headers(self) -> None:
            if self not in silent:
                silent[self] = asyncio.get_running_loop().call_later(seconds, self._abort)
            if len(silent) > max_silent:
                oldest = next(iter(silent))
                oldest._stop_expecting_headers()
                oldest._abort()

        def _stop_expecting_headers(self) -> None:
            if self in silent:
                silent.pop(self).cancel()

        def _stop_write_timer(self) -> None:
            if self._write_timer is not None:
                self._write_timer.cancel()

    silent: dict[ImpatientProtocol, asyncio.TimerHandle] = {}  # those that owe a request's headers, the oldest first
    return ImpatientProtocol
