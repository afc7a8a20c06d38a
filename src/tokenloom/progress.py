"""A progress bar."""

import contextlib
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(title: str) -> Iterator[Callable[[float], None]]:
    """Gives a function that takes the share done. The bar appears with the first call, and only on a terminal."""
    if not sys.stderr.isatty():
        yield lambda share: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), transient=True)
    task = bar.add_task(escape(title), total=1.0)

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
