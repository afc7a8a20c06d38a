"""What a backend is told of a sequence's pages."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokenloom.backends.protocol import Span, StateSpan
from tokenloom.engine.prefix_cache import PageTable
from tokenloom.engine.prompt_images import PromptImages


def span_of(table: PageTable, tokens: list[int], start: int, wanted: int, lora_id: int = 0) -> Span:
    """For a sequence that is in the plan of the step in progress."""
    pages = [page.id for page in table.pages]
    window_pages = [-1] * table.window_start + [page.id for page in table.window]
    state = None
    if table.state is not None and table.next_base is not None:
        saves = [(pending.position, pending.state) for pending in table.pending if pending.state is not None]
        state = StateSpan(table.state, table.base, table.next_base, saves)
    return Span(tokens, start, pages, wanted, lora_id, window_pages, state)


def with_images(span: Span, images: PromptImages, rows: Sequence[tuple[int, NDArray[np.float32]]]) -> Span:
    """For a span whose tokens are keyed. An image's rows get token 0, which in Gemma 4 is the padding that it wants."""
    end = span.start + len(span.tokens)
    return span._replace(
        tokens=[max(token, 0) for token in span.tokens] if rows else span.tokens,
        rope_positions=images.rope_positions(span.start, end),
        blocks=images.blocks(span.start, end),
        images=rows,
    )


def continued(span: Span, tokens: list[int]) -> Span:
    """The tokens that follow a span within its step, which stay in the state's log. Their last row is wanted."""
    state = span.state and StateSpan(span.state.page, span.state.next_base, span.state.next_base)
    return span._replace(tokens=tokens, start=span.start + len(span.tokens), wanted=1, state=state)
