"""How far a download has come, from the bars that the hub's client would draw."""

import io
import threading
from collections.abc import Callable
from typing import Any

from huggingface_hub.utils.tqdm import tqdm

# From what is being fetched, the bytes that are there, and all its bytes. It is called on the download's own threads,
# and ends the download if it raises.
DownloadProgress = Callable[[str, int, int], None]


def reporting_bars(title: str, total: int, progress: DownloadProgress) -> type[tqdm]:
    """A class for the client's `tqdm_class`, which draws nothing."""
    lock = threading.Lock()
    counts: dict[int, int] = {}  # one bar counts the bytes received, and another the same bytes as they are written

    class ReportingBar(tqdm):
        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            self._counts_bytes = keywords.get("unit") == "B"
            super().__init__(*arguments, **keywords | {"file": io.StringIO(), "disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            if self._counts_bytes:
                with lock:
                    counts[id(self)] = counts.get(id(self), 0) + int(n or 0)
                    progress(title, min(max(counts.values()), total), total)

    return ReportingBar
