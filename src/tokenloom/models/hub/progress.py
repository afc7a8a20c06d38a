"""Watching and stopping a download, through the bars that the hub's client makes for it."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from huggingface_hub.utils.tqdm import tqdm

from tokenloom.cancellation import Abandoned

# From what is being fetched, the bytes that are there, and all its bytes. It is called on the download's own threads,
# and ends the download if it raises.
DownloadProgress = Callable[[str, int, int], None]


def watched(download: Callable[[type[tqdm]], str], title: str, total: int, progress: DownloadProgress | None) -> str:
    """`download` takes the client's `tqdm_class`. With `progress`, the client's own bars are not drawn.

    The client answers Ctrl-C by waiting for every file that it has begun. So it runs in another thread, and is stopped
    from inside its bars.
    """
    stopped = threading.Event()
    lock = threading.Lock()
    counts: dict[int, int] = {}  # one bar counts the bytes received, and another the same bytes as they are written

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            self._counts_bytes = keywords.get("unit") == "B"
            super().__init__(*arguments, **keywords | ({"disable": True} if progress else {}))  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            if stopped.is_set():
                raise Abandoned
            super().update(n)
            if progress and self._counts_bytes:
                with lock:
                    counts[id(self)] = counts.get(id(self), 0) + int(n or 0)
                    progress(title, min(max(counts.values()), total), total)

    with ThreadPoolExecutor(1, "tokenloom-download") as thread:
        try:
            return thread.submit(download, Bar).result()
        finally:
            stopped.set()
