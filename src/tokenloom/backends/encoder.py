"""A graph with no head, which reads whole inputs and remembers nothing of them: a vision tower, or BERT."""

from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokenloom import _kernels
from tokenloom.backends.lowering import Lowering
from tokenloom.backends.packing import Weights
from tokenloom.backends.passes import share_caches
from tokenloom.backends.protocol import RopePosition, Span
from tokenloom.backends.runtime import Cores
from tokenloom.backends.weight_cache import PackedFile
from tokenloom.models.graph import Graph
from tokenloom.thread_pool import process_pool

T = TypeVar("T")
# Work that goes on for some milliseconds at each `next`, and then lets others have the cores. It may be dropped.
Sliced = Generator[None, None, T]

_SLICE_SECONDS = 0.005
_ROWS_KEPT = 2048  # after a larger step, its memory is given back
_KV_KINDS = (_kernels.PageKind.FULL, _kernels.PageKind.WINDOW)


class Kernels(NamedTuple):
    """How one model's graphs are run."""

    cores: Cores
    instruction_set: str
    quantization: str


class EncoderInput(NamedTuple):
    tokens: list[int]  # any will do, if the graph looks none up
    wanted: int  # how many rows at the end are needed
    rope_positions: Sequence[RopePosition] = ()


class Encoder:
    """One thread at a time may use it, for one `run` at a time. An input's bits never depend on the others."""

    def __init__(
        self,
        graph: Graph,
        kernels: Kernels,
        progress: Callable[[float], None] = lambda share: None,
        packed_file: PackedFile | None = None,
    ) -> None:
        cpu = _kernels.Cpu(process_pool(), kernels.instruction_set)
        weights = Weights(cpu, kernels.cores, graph, kernels.quantization, progress, packed_file)
        self._cores = kernels.cores
        self._cache = _kernels.Cache()
        self._program = _kernels.Program(cpu, self._cache)
        lowering = Lowering(self._program, self._cache, weights, (_kernels.KVFormat.INT16, _kernels.KVFormat.INT16))
        self._result = lowering.run(share_caches(graph))
        self._num_pages = 0
        self.width = lowering.width_of(graph.result)
        self.row_bytes = lowering.row_bytes + sum(map(self._cache.page_bytes, _KV_KINDS)) // _kernels.PAGE_TOKENS
        self.description = weights.description
        self.mapped_bytes = weights.mapped_bytes

    def run(
        self, inputs: Sequence[EncoderInput], given: NDArray[np.float32] | None, high_precision: bool = False
    ) -> Sliced[NDArray[np.float32]]:
        """The wanted rows of all the inputs. `given` has a row for each of their tokens, if the graph reads any.

        With `high_precision`, activations have about 16 bits in place of 8, and products take twice as long.
        """
        spans = self._spans(inputs)
        if given is not None and (padding := -given.shape[1] % _kernels.PANEL):
            given = np.pad(given, ((0, 0), (0, padding)))
        try:
            with self._cores.turn():
                self._program.begin(spans, given, high_precision)
            del given
            while not self._advance():
                yield
            return self._program.result(self._result)[:, : self.width]
        finally:
            if sum(len(span.tokens) for span in spans) > _ROWS_KEPT:
                self._program.shrink()
                self._reserve(0)

    def run_on_rows(self, rows: NDArray[np.float32]) -> Sliced[NDArray[np.float32]]:
        """For a graph that works on each given row by itself."""
        return self.run([EncoderInput([0] * len(rows), len(rows))], rows)

    def take_timers(self) -> list[tuple[str, float]]:
        """Each stage's kind and its seconds, since the last call."""
        return [timer[:2] for timer in self._program.take_timers()]

    def _advance(self) -> bool:
        with self._cores.turn():
            return self._program.advance(_SLICE_SECONDS)

    def _spans(self, inputs: Sequence[EncoderInput]) -> list[Span]:
        spans = []
        num_pages = 0
        for tokens, wanted, rope_positions in inputs:
            pages = list(range(num_pages, num_pages - (-len(tokens) // _kernels.PAGE_TOKENS)))
            num_pages += len(pages)
            blocks = [(0, len(tokens))]
            spans.append(
                Span(tokens, 0, pages, wanted, window_pages=pages, rope_positions=rope_positions, blocks=blocks)
            )
        if num_pages > self._num_pages:
            self._reserve(2 * num_pages)
        return spans

    def _reserve(self, num_pages: int) -> None:
        for kind in _KV_KINDS:
            self._cache.reserve(kind, num_pages)
        self._num_pages = num_pages
