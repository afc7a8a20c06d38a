"""The default backend: a model's list of operations, run by our own kernels."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from tokenloom import _kernels
from tokenloom.backends import machine
from tokenloom.backends.lowering import Lowering, Weights
from tokenloom.backends.protocol import Capacity, Span, Traits
from tokenloom.errors import SetupError
from tokenloom.models.graph import Graph


class NativeBackend:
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
        usable = _kernels.instruction_sets()
        instruction_set = instruction_set or usable[0]
        if instruction_set not in usable:
            raise SetupError(f"this processor cannot run the {instruction_set} kernels; it runs {', '.join(usable)}")
        if graph.head_size > _kernels.MAX_HEAD_SIZE:
            raise SetupError(f"{name}: heads of more than {_kernels.MAX_HEAD_SIZE} dimensions are not supported")
        threads = threads or machine.physical_cores()
        self._cpu = _kernels.Cpu(_kernels.ThreadPool(threads), instruction_set)
        weights = Weights(self._cpu, graph, quantization, progress)

        context = min(capacity.context or graph.context, graph.context)
        shape = (graph.layers, graph.kv_heads, graph.head_size)
        wanted = capacity.pages(context, _kernels.PAGE_TOKENS)
        pages = machine.cache_pages(name, weights.total_bytes, _kernels.page_bytes(*shape), wanted)
        self._cache = _kernels.KVCache(*shape, pages)
        self._program = _kernels.Program(self._cpu, self._cache)
        self._result = Lowering(self._program, weights).run(graph)
        self._head = weights.matrix(graph.head)
        self._hidden: NDArray[np.float32] = np.zeros((0, 0), np.float32)
        self._logits = np.zeros((0, -(-self._head.outputs // _kernels.PANEL) * _kernels.PANEL), np.float32)
        self.traits = Traits(
            description=f"native backend, {weights.description}, {instruction_set} kernels, {threads} threads",
            vocab_size=self._head.outputs,
            context=min(context, pages * _kernels.PAGE_TOKENS),
            page_tokens=_kernels.PAGE_TOKENS,
            pages=pages,
            invariant=True,
        )

    def forward(self, spans: Sequence[Span]) -> "NativeBackend":
        self._hidden = self._program.run(spans, self._result)
        return self

    def logits(self, start: int, stop: int, allowed: NDArray[np.uint32] | None = None) -> NDArray[np.float32]:
        if stop - start > len(self._logits):
            self._logits = np.zeros((stop - start, self._logits.shape[1]), np.float32)
        out = self._logits[: stop - start]
        # The head's input has a few very large values, so 8 bits here would cost as much accuracy as in all
        # the layers together.
        self._cpu.multiply(self._head, self._hidden[start:stop], out, high_precision=True, allowed=allowed)
        return out[:, : self.traits.vocab_size]

    def copy_page(self, source: int, target: int) -> None:
        self._cache.copy_page(source, target)
