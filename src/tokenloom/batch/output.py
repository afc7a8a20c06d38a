"""The file of results. It is its own record of progress: its lines are in the input's order, and each has its id."""

import hashlib
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import filelock

from tokenloom.api.bodies import Json
from tokenloom.api.wire import json_line
from tokenloom.batch.requests import ID_PREFIX, Line
from tokenloom.errors import SetupError

_STDOUT = ("-", "/dev/stdout")
_LINE_START = f'{{"id":"{ID_PREFIX}'.encode()


class ResultFile:
    """`num_done` and `num_failed` count an earlier run's results too."""

    def __init__(self, name: str, file: BinaryIO) -> None:
        self.num_done = 0
        self.num_failed = 0
        self._name = name
        self._file = file

    def resume(self, lines: Iterator[Line]) -> None:
        """Takes from `lines` those that the file has results for, and drops a result that a kill has cut.

        If the file holds anything else, it raises and leaves the file as it is.
        """
        self._file.seek(0)
        whole_bytes = 0
        for data in self._file:
            if not data.endswith(b"\n"):
                start = data.rstrip(b"\0")[: len(_LINE_START)]  # a power cut can leave zeros
                if not _LINE_START.startswith(start):
                    raise self._foreign()
                break
            if not data.strip() and not self._file.read(1):  # an editor has added a line at the end
                break
            line = next(lines, None)
            try:
                result = json.loads(data)
                is_its_own = line is not None and result["id"] == line.id
                self.num_failed += result["error"] is not None
            except (ValueError, LookupError, TypeError):
                is_its_own = False
            if not is_its_own:
                raise self._foreign()
            whole_bytes += len(data)
            self.num_done += 1
        self._file.truncate(whole_bytes)

    def clear(self) -> None:
        self._file.truncate(0)

    def write(self, result: Json) -> None:
        """It is handed to the system at once, so a kill loses nothing that was written."""
        try:
            self._file.write(json_line(result, 0))
            self._file.flush()
        except BrokenPipeError:
            raise
        except OSError as error:
            raise SetupError(
                f"cannot write {self._name}: {error.strerror}; the same command goes on from here"
            ) from None
        self.num_done += 1
        self.num_failed += result["error"] is not None

    def _foreign(self) -> SetupError:
        return SetupError(
            f"{self._name}, line {self.num_done + 1}, is not a result of this input with this model and these flags;"
            " name another file, or give --overwrite"
        )


def is_stream(name: str) -> bool:
    """Such as a pipe, which cannot be resumed."""
    return name in _STDOUT or (os.path.exists(name) and not os.path.isfile(name) and not os.path.isdir(name))


@contextmanager
def open_results(name: str) -> Iterator[ResultFile]:
    """Only one process at a time gets a file, or its lines would be doubled."""
    if name in _STDOUT:
        yield ResultFile("the output", sys.stdout.buffer)
        return
    with ExitStack() as stack:
        try:
            if not is_stream(name):
                digest = hashlib.sha256(os.fsencode(os.path.realpath(name))).hexdigest()[:16]
                stack.enter_context(filelock.FileLock(Path(tempfile.gettempdir(), f"tokenloom-{digest}.lock"), 0))
            file = open(name, "ab" if is_stream(name) else "a+b")  # noqa: SIM115
        except filelock.Timeout:
            raise SetupError(f"another batch is writing {name}") from None
        except OSError as error:
            raise SetupError(f"cannot write {name}: {error.strerror}") from None
        stack.callback(_close, file)
        yield ResultFile(name, file)


def _close(file: BinaryIO) -> None:
    """Each line has been flushed, so an error here only repeats the one that `write` has reported."""
    try:
        file.close()
    except OSError:
        return
