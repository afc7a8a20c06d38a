"""The default backend: a model's list of operations, run by our own kernels."""

import logging
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenloom import _kernels
from tokenloom._kernels import KVFormat
from tokenloom.backends.cache_sizing import fit_cache
from tokenloom.backends.lm_head import HiddenStates, LMHead
from tokenloom.backends.lowering import KVFormats, Lowering
from tokenloom.backends.packing import Weights
from tokenloom.backends.passes import drop_needless_windows
from tokenloom.backends.protocol import Capacity, Span, StepOutput, Traits
from tokenloom.backends.runtime import Cores
from tokenloom.backends.weight_cache import PackedFile
from tokenloom.cache_layout import PageKind
from tokenloom.errors import SetupError, UnsupportedError
from tokenloom.models.graph import CausalConv, Graph, HeadLinear, MoE, RoPE, StoreKV
from tokenloom.thread_pool import process_pool

log = logging.getLogger(__name__)

_WIDE_KV_TYPES = ("auto", "f32", "f16", "bf16")
_LEAST_STEP_ROWS = 16
# A step reads every expert that any row uses, so it is long enough for each to get a few rows, within a limit.
_ROWS_FOR_AN_EXPERT = 8
_MOST_ROWS_FOR_EXPERTS = 256


def choose_instruction_set(wanted: str | None) -> str:
    """The one that is asked for, or else the fastest."""
    usable = _kernels.instruction_sets()
    if wanted and wanted not in usable:
        raise SetupError(f"there are no {wanted!r} kernels for this processor; it runs {', '.join(usable)}")
    return wanted or usable[0]


def check_limits(name: str, graph: Graph) -> None:
    """Raises if the graph has a size that the kernels have no room for."""
    for op in graph.operations:
        head_size = op.cache.head_size if isinstance(op, StoreKV) else 0
        if max(head_size, op.matrices[0].shape[1] if isinstance(op, HeadLinear) else 0) > _kernels.MAX_HEAD_SIZE:
            raise UnsupportedError(f"{name}: heads of more than {_kernels.MAX_HEAD_SIZE} dimensions are not supported")
        if isinstance(op, CausalConv) and not 1 < op.weight.shape[1] <= _kernels.MAX_TAPS:
            raise UnsupportedError(f"{name}: only convolutions of 2 to {_kernels.MAX_TAPS} taps are supported")


class StageTimer(NamedTuple):
    """What one stage of the program has cost: a product, say, with the row operations that it has absorbed."""

    kind: str
    seconds: float
    loops: int  # parallel ones, each of which ends in a barrier
    tasks: int
    seconds_in_loops: float  # the rest were on one thread
    waiting_seconds: float  # at the barriers


class _Lowered(NamedTuple):
    program: _kernels.Program
    result: int  # the buffer that the head reads


class NativeBackend:
    """See `Backend` for the contract."""

    def __init__(
        self,
        graph: Graph,
        capacity: Capacity,
        quantization: str = "q8_0",
        cores: Cores | None = None,
        instruction_set: str | None = None,
        progress: Callable[[float], None] = lambda share: None,
        packed_file: PackedFile | None = None,
    ) -> None:
        head = graph.head
        assert head is not None, "an encoder has a class of its own"
        instruction_set = choose_instruction_set(instruction_set)
        self._cores = cores = cores or Cores()
        cpu = _kernels.Cpu(process_pool(), instruction_set)
        weights = Weights(cpu, cores, graph, quantization, progress, packed_file)

        context = min(capacity.context or graph.context, graph.context)
        graph = drop_needless_windows(graph, context)
        self._cache = _kernels.Cache()
        keys, values = _kv_formats(capacity.kv_types)

        def lower(part: Graph) -> _Lowered:
            program = _kernels.Program(cpu, self._cache)
            return _Lowered(program, Lowering(program, self._cache, weights, (keys, values)).run(part))

        self._model = lower(graph)
        self._mtp = lower(graph.mtp) if graph.mtp else None
        self._head = LMHead(cpu, cores, weights.matrix(head), graph.logit_cap)

        page_bytes = {kind: self._cache.page_bytes(_kernels.PageKind(kind)) for kind in PageKind}
        window = max((op.cache.window for op in graph.operations if isinstance(op, StoreKV)), default=0)
        layout, context = fit_cache(capacity, context, page_bytes, window)
        for kind, size in layout.pools.items():
            self._cache.reserve(_kernels.PageKind(kind), size.count)
        self.traits = Traits(
            description=f"native backend, {weights.description}{_describe(keys, values)}, {instruction_set} kernels,"
            f" {cores.threads} {'pinned ' if cores.placement else ''}threads",
            numerics=f"native {quantization} {keys.name} {values.name} {_rotations(graph)}",
            vocab_size=head.shape[0],
            context=context,
            cache=layout,
            invariant=True,
            min_step_rows=_min_step_rows(graph),
            samples_on_device=True,
            mapped_bytes=weights.mapped_bytes,
            stores_pages=True,
            has_mtp=graph.mtp is not None,
        )

    def forward(self, spans: Sequence[Span]) -> StepOutput:
        if self._mtp is None:
            return HiddenStates(self._run(self._model, spans), self._head)
        hidden = self._run(self._model, [span._replace(wanted=len(span.tokens)) for span in spans])
        ends = accumulate(len(span.tokens) for span in spans)
        wanted = [row for span, end in zip(spans, ends, strict=True) for row in range(end - span.wanted, end)]
        return HiddenStates(hidden, self._head, wanted)

    def forward_mtp(self, spans: Sequence[Span], previous: NDArray[np.float32]) -> StepOutput:
        assert self._mtp is not None, "the traits say whether there is one"
        return HiddenStates(self._run(self._mtp, spans, previous), self._head)

    def copy_page(self, source: int, target: int, kind: PageKind = PageKind.FULL) -> None:
        self._cache.copy_page(_kernels.PageKind(kind), source, target)

    def discard_page(self, page: int, kind: PageKind = PageKind.FULL) -> None:
        self._cache.discard_page(_kernels.PageKind(kind), page)

    def read_page(self, page: int, kind: PageKind) -> memoryview:
        return self._cache.read_page(_kernels.PageKind(kind), page).data

    def write_page(self, page: int, kind: PageKind, data: memoryview) -> int:
        return self._cache.write_page(_kernels.PageKind(kind), page, np.frombuffer(data, np.uint8))

    def take_timers(self) -> list[StageTimer]:
        """For each stage in order, since the last call."""
        return [StageTimer(*timer) for timer in self._model.program.take_timers()]

    def close(self) -> None:
        del self._model, self._mtp, self._cache, self._head

    def _run(
        self, lowered: _Lowered, spans: Sequence[Span], given: NDArray[np.float32] | None = None
    ) -> NDArray[np.float32]:
        with self._cores.turn():
            return lowered.program.run(spans, lowered.result, given)


def _kv_formats(kv_types: tuple[str, str]) -> KVFormats:
    """Each type becomes the nearer of the two that the kernels have."""
    for other in sorted(set(kv_types) - {"auto", "f16", "q8_0"}):
        log.info(
            "The native backend's KV cache uses %d bits in place of %s", 16 if other in _WIDE_KV_TYPES else 8, other
        )
    keys, values = (KVFormat.INT16 if kv_type in _WIDE_KV_TYPES else KVFormat.INT8 for kv_type in kv_types)
    return keys, values


def _rotations(graph: Graph) -> str:
    """Some models rotate otherwise when a long context is asked for."""
    tables = dict.fromkeys((op.frequencies, op.magnitude) for op in graph.operations if isinstance(op, RoPE))
    return xxhash.xxh3_64_hexdigest(repr(list(tables)).encode())


def _describe(keys: KVFormat, values: KVFormat) -> str:
    narrow = [name for name, kind in (("keys", keys), ("values", values)) if kind is KVFormat.INT8]
    return f", {' and '.join(narrow)} cached in 8 bits" if narrow else ""


def _min_step_rows(graph: Graph) -> int:
    mixtures = [op for op in graph.operations if isinstance(op, MoE)]
    rows = max((_ROWS_FOR_AN_EXPERT * len(op.experts.up.matrices) // op.router.active for op in mixtures), default=0)
    return max(min(rows, _MOST_ROWS_FOR_EXPERTS), _LEAST_STEP_ROWS)
