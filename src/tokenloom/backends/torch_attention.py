"""Attention for transformers' models over our paged cache, with all of a step's spans in one flat sequence."""

import math
import mmap
import sys
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tokenloom.backends.protocol import Span
from tokenloom.errors import UnsupportedError

PAGE_TOKENS = 32

current = threading.local()  # its `step` is the PagedStep that this thread is running


class PagedCache:
    """A layer's storage is made when it is first written, since only then is its shape certain."""

    def __init__(self, pages: int) -> None:
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}
        self._pages = pages
        self._mappings: list[mmap.mmap] = []

    def storage(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if layer not in self.layers:
            self.layers[layer] = (self._allocate_like(keys), self._allocate_like(values))
        return self.layers[layer]

    def _allocate_like(self, rows: Tensor) -> Tensor:
        shape = (self._pages * PAGE_TOKENS, *rows.shape[1:])
        if rows.device.type != "cpu":
            return rows.new_empty(shape)
        # Memory of our own, since torch's allocator cannot give back part of a tensor.
        mapping = mmap.mmap(-1, math.prod(shape) * rows.element_size(), access=mmap.ACCESS_COPY)
        self._mappings.append(mapping)
        return torch.frombuffer(mapping, dtype=rows.dtype).view(shape)

    def discard_page(self, page: int) -> None:
        if sys.platform == "win32":  # it has no madvise
            return
        for mapping in self._mappings:
            page_bytes = len(mapping) // self._pages
            begin = -(-page * page_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
            end = (page + 1) * page_bytes // mmap.PAGESIZE * mmap.PAGESIZE
            if begin < end:
                mapping.madvise(mmap.MADV_DONTNEED, begin, end - begin)

    def copy_page(self, source: int, target: int) -> None:
        for pair in self.layers.values():
            for tensor in pair:
                pages = tensor.view(-1, PAGE_TOKENS, *tensor.shape[1:])
                pages[target] = pages[source]


class _Group:
    """Spans of one length, attended to as a padded batch."""

    def __init__(self, members: list[tuple[int, Span]], device: torch.device) -> None:
        count = len(members[0][1].tokens)
        ends = torch.tensor([span.start + count for _, span in members])
        self.keys = torch.arange(int(ends.max()))
        # Padding repeats a span's last slot, so that nothing unwritten is ever read.
        reach = torch.minimum(self.keys, ends[:, None] - 1)
        tables = torch.nn.utils.rnn.pad_sequence([torch.tensor(span.pages) for _, span in members], batch_first=True)
        self.slots = (tables.gather(1, reach // PAGE_TOKENS) * PAGE_TOKENS + reach % PAGE_TOKENS).to(device)
        self.rows = (torch.tensor([row for row, _ in members])[:, None] + torch.arange(count)).to(device)
        self.distance = ((ends[:, None] - count + torch.arange(count))[:, None, :, None] - self.keys).to(device)


class PagedStep:
    """Where one step's rows go in the cache, and what each may see. Every layer uses it."""

    def __init__(
        self, cache: PagedCache, spans: Sequence[Span], windows: Sequence[int | None], device: torch.device
    ) -> None:
        self._cache = cache
        self._windows = windows
        groups: dict[tuple[int, int], list[tuple[int, Span]]] = {}
        slots: list[int] = []
        for span in spans:
            end = span.start + len(span.tokens)
            groups.setdefault((len(span.tokens), end.bit_length()), []).append((len(slots), span))
            slots += [span.pages[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for at in range(span.start, end)]
        self._slots = torch.tensor(slots, device=device)
        self._groups = [_Group(members, device) for members in groups.values()]

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, settings: dict[str, Any]) -> Tensor:
        """All three are [row, head, dimension], and so is the result."""
        all_keys, all_values = self._cache.storage(layer, keys, values)
        all_keys[self._slots] = keys
        all_values[self._slots] = values
        window = settings.get("sliding_window", self._windows[layer])
        out = queries.new_empty(*queries.shape[:2], values.shape[2])
        for group in self._groups:
            visible = (group.distance >= 0) & (group.distance < window) if window else group.distance >= 0
            parts = (
                part.transpose(1, 2) for part in (queries[group.rows], all_keys[group.slots], all_values[group.slots])
            )
            out[group.rows] = _weigh(*parts, visible=visible, settings=settings).transpose(1, 2)
        return out


def _weigh(queries: Tensor, keys: Tensor, values: Tensor, *, visible: Tensor, settings: dict[str, Any]) -> Tensor:
    scale = settings.get("scaling") or queries.shape[-1] ** -0.5
    cap = settings.get("softcap")
    sinks = settings.get("s_aux")
    if cap is None and sinks is None:
        return torch.nn.functional.scaled_dot_product_attention(
            queries, keys, values, visible, scale=scale, enable_gqa=True
        )
    keys, values = (part.repeat_interleave(queries.shape[1] // part.shape[1], 1) for part in (keys, values))
    scores = (queries @ keys.mT).float() * scale
    scores = (scores if cap is None else torch.tanh(scores / cap) * cap).masked_fill(~visible, -torch.inf)
    if sinks is not None:  # a key that every query sees, and that has no value
        scores = torch.cat([scores, sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], -1)
    weights: Tensor = scores.softmax(-1)[..., : keys.shape[2]]
    return weights.to(values.dtype) @ values


def paged_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **settings: Any
) -> tuple[Tensor, None]:
    """The function that transformers calls in each layer."""
    if attention_mask is not None or getattr(module, "layer_idx", None) is None:
        raise UnsupportedError("its attention makes its own mask, or does not know its layer")
    rows = (part[0].transpose(0, 1) for part in (query, key, value))
    return current.step.attend(module.layer_idx, *rows, settings)[None], None
