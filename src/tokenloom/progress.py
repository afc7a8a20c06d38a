"""Progress bars. Each appears with its first news, and only on a terminal."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress, ProgressColumn


@contextlib.contextmanager
def progress_bar(title: str) -> Iterator[Callable[[float], None]]:
    """Gives a function that takes the share done."""
    if not sys.stderr.isatty():
        yield lambda share: None
        return
    from rich import progress

    bar = _bar(progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeRemainingColumn())
    task = bar.add_task(title, total=1.0)

    def show(share: float) -> None:
        bar.update(task, completed=share)
        if share < 1:
            bar.start()
        else:
            bar.stop()

    try:
        yield show
    finally:
        bar.stop()


@contextlib.contextmanager
def counting_bar(title: str, total: int | None, done: int) -> Iterator[Callable[[], None]]:
    """Gives a function to call as each item is done."""
    if not sys.stderr.isatty():
        yield lambda: None
        return
    from rich import progress

    with _bar(progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()) as bar:
        task = bar.add_task(title, total=total, completed=done)
        yield lambda: bar.advance(task)


@contextlib.contextmanager
def download_bars() -> Iterator[Callable[[str, int, int], None]]:
    """Gives a function that takes a file's name, the bytes that have come, and its size. Any thread may call it."""
    if not sys.stderr.isatty():
        yield lambda name, done, total: None
        return
    from rich import progress

    columns = (progress.DownloadColumn(), progress.TransferSpeedColumn(), progress.TimeRemainingColumn())
    bar = _bar(progress.BarColumn(), *columns)
    tasks: dict[str, progress.TaskID] = {}

    def show(name: str, done: int, total: int) -> None:
        if name not in tasks:
            tasks[name] = bar.add_task(name, total=total, completed=done)
            bar.start()
        bar.update(tasks[name], completed=done)

    try:
        yield show
    finally:
        bar.stop()


def _bar(*columns: "ProgressColumn") -> "Progress":
    from rich.console import Console
    from rich.progress import Progress, TextColumn

    title = TextColumn("{task.description}", markup=False)
    return Progress(title, *columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
