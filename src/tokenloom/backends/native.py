"""The default backend: a model's list of operations, run by our own kernels."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from tokenloom import _kernels
from tokenloom.backends import machine
from tokenloom.backends.lowering import Lowering
from tokenloom.backends.packing import Weights
from tokenloom.backends.protocol import Capacity, Span, StepOutput, Traits
from tokenloom.backends.runtime import current_runtime
from tokenloom.errors import SetupError
from tokenloom.models.graph import Graph


def choose_instruction_set(wanted: str | None) -> str:
    """The one that is asked for, or else the fastest."""
    usable = _kernels.instruction_sets()
    if wanted and wanted not in usable:
        raise SetupError(f"this processor cannot run the {wanted} kernels; it runs {', '.join(usable)}")
    return wanted or usable[0]


class NativeBackend:
    """See `Backend` for the contract."""

    def __init__(
        self,
        name: str,
        graph: Graph,
        capacity: Capacity,
        quantization: str = "q8_0",
        threads: int | None = None,
        instruction_set: str | None = None,
        progress: Callable[[float], None] = lambda share: None,
    ) -> None:
        instruction_set = choose_instruction_set(instruction_set)
        if graph.head_size > _kernels.MAX_HEAD_SIZE:
            raise SetupError(f"{name}: heads of more than {_kernels.MAX_HEAD_SIZE} dimensions are not supported")
        self._threads = threads or machine.physical_cores()
        self._runtime = current_runtime()
        cpu = _kernels.Cpu(self._runtime.pool, instruction_set)
        weights = Weights(cpu, self._threads, graph, quantization, progress)

        context = min(capacity.context or graph.context, graph.context)
        shape = (graph.layers, graph.kv_heads, graph.head_size)
        page_bytes = _kernels.page_bytes(*shape)
        pages = capacity.fitting(capacity.pages(context, _kernels.PAGE_TOKENS), page_bytes)
        self._cache = _kernels.KVCache(*shape, pages)
        self._program = _kernels.Program(cpu, self._cache)
        self._result = Lowering(self._program, weights).run(graph)
        self._head = _LMHead(cpu, self._threads, weights.matrix(graph.head))
        self.traits = Traits(
            description=f"native backend, {weights.description}, {instruction_set} kernels, {self._threads} threads",
            numerics=f"native {quantization} {instruction_set}",
            vocab_size=graph.head.shape[0],
            context=min(context, pages * _kernels.PAGE_TOKENS),
            page_tokens=_kernels.PAGE_TOKENS,
            pages=pages,
            invariant=True,
            page_bytes=page_bytes,
        )

    def forward(self, spans: Sequence[Span]) -> StepOutput:
        with self._runtime.turn(self._threads):
            return _HiddenStates(self._program.run(spans, self._result), self._head)

    def copy_page(self, source: int, target: int) -> None:
        self._cache.copy_page(source, target)

    def discard_page(self, page: int) -> None:
        self._cache.discard_page(page)

    def close(self) -> None:
        del self._program, self._cache, self._head


class _LMHead:
    def __init__(self, cpu: _kernels.Cpu, threads: int, matrix: _kernels.Matrix) -> None:
        self._cpu = cpu
        self._threads = threads
        self._matrix = matrix
        self._runtime = current_runtime()
        padded = -(-matrix.outputs // _kernels.PANEL) * _kernels.PANEL
        self._buffer = np.zeros((0, padded), np.float32)

    def apply(self, hidden: NDArray[np.float32], allowed: NDArray[np.uint32] | None) -> NDArray[np.float32]:
        if len(hidden) > len(self._buffer):
            self._buffer = np.zeros((len(hidden), self._buffer.shape[1]), np.float32)
        out = self._buffer[: len(hidden)]
        # The head's input has a few very large values, so 8 bits here would cost as much accuracy as in all
        # the layers together.
        with self._runtime.turn(self._threads):
            self._cpu.multiply(self._matrix, hidden, out, high_precision=True, allowed=allowed)
        return out[:, : self._matrix.outputs]


class _HiddenStates(StepOutput):
    """The head runs only as logits are asked for, and skips the tokens that are not allowed."""

    def __init__(self, hidden: NDArray[np.float32], head: _LMHead) -> None:
        self._hidden = hidden
        self._head = head

    def logits(self, start: int, stop: int, allowed: NDArray[np.uint32] | None = None) -> NDArray[np.float32]:
        return self._head.apply(self._hidden[start:stop], allowed)
