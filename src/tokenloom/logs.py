"""The log: its formats, and how it is written."""

import contextlib
import json
import logging
import queue
import sys
import threading
import warnings
from datetime import UTC, datetime

_MOST_UNWRITTEN = 10_000  # lines
_FLUSH_SECONDS = 0.5


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {"time": datetime.fromtimestamp(record.created, UTC).isoformat(), "level": record.levelname.lower()}
        line |= getattr(record, "facts", None) or {"message": record.getMessage()}
        return json.dumps(line | ({"error": self.formatException(record.exc_info)} if record.exc_info else {}))


class _BackgroundHandler(logging.Handler):
    """Writes on a thread of its own, so that a pipe that nobody reads costs log lines and nothing else."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.SimpleQueue[str | threading.Event] = queue.SimpleQueue()
        self._num_dropped = 0
        threading.Thread(target=self._write_lines, name="tokenloom-log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() >= _MOST_UNWRITTEN:
            self._num_dropped += 1
            return
        try:
            if self._num_dropped:
                notice = f"{self._num_dropped} log lines were dropped, since the log was not being read"
                self._lines.put(self.format(logging.makeLogRecord({"msg": notice, "levelname": "WARNING"})))
                self._num_dropped = 0
            self._lines.put(self.format(record))
        except Exception:  # as every handler does, for a message that does not fit its arguments
            self.handleError(record)

    def flush(self) -> None:
        """Waits a moment at most. It takes no lock, so a signal handler may call it."""
        written = threading.Event()
        self._lines.put(written)
        written.wait(_FLUSH_SECONDS)

    def _write_lines(self) -> None:
        while True:
            line = self._lines.get()
            if isinstance(line, threading.Event):
                line.set()
                continue
            with contextlib.suppress(OSError, ValueError):  # the pipe or the file has been closed
                sys.stderr.write(line + "\n")
                sys.stderr.flush()


def set_up_logging(level: str, as_json: bool) -> None:
    """A program that has set up logging by itself keeps its own handlers."""
    logging.getLogger("tokenloom").setLevel(level.upper())
    warnings.filterwarnings("ignore", module="PIL")  # they are about a client's file, and the client gets the error
    if logging.getLogger().handlers:
        return
    handler = _BackgroundHandler()
    handler.setFormatter(
        _JsonFormatter() if as_json else logging.Formatter("%(asctime)s %(levelname)-7s %(message)s", "%H:%M:%S")
    )
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(True)  # they would be written straight to stderr, from any thread


def flush_log() -> None:
    """Call it before writing to stderr in another way, and before the process ends."""
    for handler in logging.getLogger().handlers:
        handler.flush()
