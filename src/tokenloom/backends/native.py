"""The default backend: a model's list of operations, run by our own kernels."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from tokenloom import _kernels
from tokenloom.backends import machine
from tokenloom.backends.cache_sizing import fit_cache
from tokenloom.backends.lowering import Lowering
from tokenloom.backends.packing import Weights
from tokenloom.backends.passes import drop_needless_windows
from tokenloom.backends.protocol import Capacity, Span, StepOutput, Traits
from tokenloom.backends.runtime import current_runtime
from tokenloom.cache_layout import PageKind
from tokenloom.errors import SetupError, UnsupportedError
from tokenloom.models.graph import CausalConv, Graph, HeadLinear, MoE, StoreKV

_LEAST_STEP_ROWS = 16
# A step reads every expert that any row uses, so it is long enough for each to get a few rows, within a limit.
_ROWS_FOR_AN_EXPERT = 8
_MOST_ROWS_FOR_EXPERTS = 256


def choose_instruction_set(wanted: str | None) -> str:
    """The one that is asked for, or else the fastest."""
    usable = _kernels.instruction_sets()
    if wanted and wanted not in usable:
        raise SetupError(f"this processor cannot run the {wanted} kernels; it runs {', '.join(usable)}")
    return wanted or usable[0]


def check_limits(name: str, graph: Graph) -> None:
    """Raises if the graph has a size that the kernels have no room for."""
    for op in graph.operations:
        head_size = op.cache.head_size if isinstance(op, StoreKV) else 0
        if max(head_size, op.matrices[0].shape[1] if isinstance(op, HeadLinear) else 0) > _kernels.MAX_HEAD_SIZE:
            raise UnsupportedError(f"{name}: heads of more than {_kernels.MAX_HEAD_SIZE} dimensions are not supported")
        if isinstance(op, CausalConv) and not 1 < op.weight.shape[1] <= _kernels.MAX_TAPS:
            raise UnsupportedError(f"{name}: only convolutions of 2 to {_kernels.MAX_TAPS} taps are supported")


class NativeBackend:
    """See `Backend` for the contract."""

    def __init__(
        self,
        graph: Graph,
        capacity: Capacity,
        quantization: str = "q8_0",
        threads: int | None = None,
        instruction_set: str | None = None,
        progress: Callable[[float], None] = lambda share: None,
    ) -> None:
        instruction_set = choose_instruction_set(instruction_set)
        self._threads = threads or machine.physical_cores()
        self._runtime = current_runtime()
        cpu = _kernels.Cpu(self._runtime.pool, instruction_set)
        weights = Weights(cpu, self._threads, graph, quantization, progress)

        context = min(capacity.context or graph.context, graph.context)
        graph = drop_needless_windows(graph, context)
        self._cache = _kernels.Cache()
        self._program = _kernels.Program(cpu, self._cache)
        self._result = Lowering(self._program, self._cache, weights).run(graph)
        self._head = _LMHead(cpu, self._threads, weights.matrix(graph.head), graph.logit_cap)

        page_bytes = {kind: self._cache.page_bytes(_kernels.PageKind(kind)) for kind in PageKind}
        window = max((op.cache.window for op in graph.operations if isinstance(op, StoreKV)), default=0)
        layout, context = fit_cache(capacity, context, page_bytes, window)
        for kind, size in layout.pools.items():
            self._cache.reserve(_kernels.PageKind(kind), size.count)
        self.traits = Traits(
            description=f"native backend, {weights.description}, {instruction_set} kernels, {self._threads} threads",
            numerics=f"native {quantization} {instruction_set}",
            vocab_size=graph.head.shape[0],
            context=context,
            cache=layout,
            invariant=True,
            min_step_rows=_min_step_rows(graph),
        )

    def forward(self, spans: Sequence[Span]) -> StepOutput:
        with self._runtime.turn(self._threads):
            return _HiddenStates(self._program.run(spans, self._result), self._head)

    def copy_page(self, source: int, target: int, kind: PageKind = PageKind.FULL) -> None:
        self._cache.copy_page(_kernels.PageKind(kind), source, target)

    def discard_page(self, page: int, kind: PageKind = PageKind.FULL) -> None:
        self._cache.discard_page(_kernels.PageKind(kind), page)

    def close(self) -> None:
        del self._program, self._cache, self._head


def _min_step_rows(graph: Graph) -> int:
    mixtures = [op for op in graph.operations if isinstance(op, MoE)]
    rows = max((_ROWS_FOR_AN_EXPERT * len(op.experts.up.matrices) // op.router.active for op in mixtures), default=0)
    return max(min(rows, _MOST_ROWS_FOR_EXPERTS), _LEAST_STEP_ROWS)


class _LMHead:
    def __init__(self, cpu: _kernels.Cpu, threads: int, matrix: _kernels.Matrix, logit_cap: float) -> None:
        self._logit_cap = logit_cap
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
            self._cpu.multiply(
                self._matrix, hidden, out, high_precision=True, allowed=allowed, soft_cap=self._logit_cap
            )
        return out[:, : self._matrix.outputs]


class _HiddenStates(StepOutput):
    """The head runs only as logits are asked for, and skips the tokens that are not allowed."""

    def __init__(self, hidden: NDArray[np.float32], head: _LMHead) -> None:
        self._hidden = hidden
        self._head = head

    def logits(self, start: int, stop: int, allowed: NDArray[np.uint32] | None = None) -> NDArray[np.float32]:
        return self._head.apply(self._hidden[start:stop], allowed)
