"""Any GGUF model that libllama runs, through llama-cpp-python's low-level bindings.

libllama has no page tables, so a page here is one of its sequences. It aborts the process on a batch that is too
large or an id out of range, so every such bound is kept here or by `Traits.check`.
"""

import ctypes
import logging
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from typing import Any, NamedTuple

import gguf
import llama_cpp as llama
import numpy as np
from numpy.typing import NDArray

from tokenloom.backends import machine
from tokenloom.backends.protocol import Capacity, Span, StepOutput, Traits
from tokenloom.backends.runtime import current_runtime
from tokenloom.cache_layout import CacheLayout, PageKind, PoolSize
from tokenloom.errors import EngineError, SetupError
from tokenloom.models.checkpoint import Checkpoint

log = logging.getLogger(__name__)

_BATCH = 512
_MOST_SEQUENCES = 8  # its cache takes all of its memory at the start
_USUAL_CONTEXT = 8192
_errors: list[str] = []


@llama.llama_log_callback  # type: ignore[untyped-decorator]
def _note(level: int, text: bytes, data: Any) -> None:
    line = text.decode(errors="replace").strip()
    log.debug("%s", line)
    if "error" in line and len(_errors) < 8:
        _errors.append(line)


class _BatchRow(NamedTuple):
    sequence: int
    position: int
    token: int
    output: int | None  # its row of the logits


def _start_library() -> None:
    llama.llama_log_set(_note, ctypes.c_void_p())
    llama.llama_backend_init()


def has_gpu() -> bool:
    _start_library()
    return bool(llama.llama_supports_gpu_offload())


def load_model(checkpoint: Checkpoint, settings: Any) -> Any:
    """A `llama_model`, which the caller has to free."""
    _start_library()
    # A mapped file that is truncated later would end the process with SIGBUS.
    settings.load_mode = llama.LLAMA_LOAD_MODE_NONE
    _errors.clear()
    model = llama.llama_model_load_from_file(bytes(checkpoint.path), settings)
    if not model:
        raise SetupError(f"libllama cannot load {checkpoint.name}: {_errors[0] if _errors else 'it gives no reason'}")
    return model


class LlamaCppBackend:
    """See `Backend` for the contract."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        capacity: Capacity,
        threads: int | None,
        gpu_layers: int,
        tensor_split: Sequence[float] = (),
    ) -> None:
        name = checkpoint.name
        threads = threads or machine.physical_cores()
        self._on_gpu = has_gpu() and gpu_layers != 0
        self._resources = ExitStack()
        weakref.finalize(self, self._resources.close).atexit = False  # for a load that fails half way
        settings = llama.llama_model_default_params()
        settings.n_gpu_layers = gpu_layers
        if tensor_split:
            shares = (ctypes.c_float * max(llama.llama_max_devices(), len(tensor_split)))(*tensor_split)
            settings.tensor_split = shares
        model = load_model(checkpoint, settings)
        self._resources.callback(llama.llama_model_free, model)
        if (
            llama.llama_model_has_encoder(model)
            or llama.llama_model_is_diffusion(model)
            or checkpoint.config.get("is_causal") is False
        ):
            raise SetupError(f"{name} is not a causal language model")

        kv_types = [gguf.GGMLQuantizationType["F16" if each == "auto" else each.upper()] for each in capacity.kv_types]
        pair_bytes = sum(size / count for count, size in (gguf.GGML_QUANT_SIZES[each] for each in kv_types))
        token_bytes = max(int(pair_bytes * _key_width(checkpoint, model)), 1)
        context, pages = _cache_size(model, capacity, token_bytes)
        self._context = llama.llama_init_from_model(model, _context_settings(context, pages, threads, kv_types))
        while not self._context and pages > 1:  # how much a GPU has free is known only by trying
            pages //= 2
            self._context = llama.llama_init_from_model(model, _context_settings(context, pages, threads, kv_types))
        if not self._context:
            raise SetupError(f"libllama cannot set up {name}; {_advice(capacity)}")
        self._resources.callback(llama.llama_free, self._context)
        self._batch = llama.llama_batch_init(_BATCH, 0, 1)
        self._resources.callback(llama.llama_batch_free, self._batch)
        self._most_rows = min(llama.llama_n_batch(self._context), _BATCH)
        self._memory = llama.llama_get_memory(self._context)
        description = f"llamacpp backend, on {'a GPU' if self._on_gpu else 'the CPU'}, {pages} sequences"
        system = llama.llama_print_system_info().decode()
        self.traits = Traits(
            description=description,
            numerics=f"{description} {llama.__version__} {system} {threads} {gpu_layers} {tensor_split} {kv_types}",
            vocab_size=llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model)),
            context=context,
            cache=CacheLayout(context, PoolSize(pages)),
            invariant=False,
            reserved_bytes=0 if self._on_gpu else token_bytes * context * pages,
            min_step_rows=128,
            supports_rollback=not (llama.llama_model_is_recurrent(model) or llama.llama_model_is_hybrid(model)),
        )

    def forward(self, spans: Sequence[Span]) -> StepOutput:
        rows: list[_BatchRow] = []
        outputs = 0
        for span in spans:
            sequence = span.pages[0]
            in_range = 0 <= sequence < self.traits.cache.full.count
            if not in_range or not llama.llama_memory_seq_rm(self._memory, sequence, span.start or -1, -1):
                raise EngineError("a span does not fit libllama's cache")
            first_wanted = span.start + len(span.tokens) - span.wanted
            for position, token in enumerate(span.tokens, span.start):
                if position < first_wanted:
                    rows.append(_BatchRow(sequence, position, token, None))
                else:
                    rows.append(_BatchRow(sequence, position, token, outputs))
                    outputs += 1
        rows.sort()  # libllama takes only ascending sequences in one pass
        logits = np.empty((outputs, self.traits.vocab_size), np.float32)
        with nullcontext() if self._on_gpu else current_runtime().turn():
            for first in range(0, len(rows), self._most_rows):
                self._decode(rows[first : first + self._most_rows], logits)
        return _CopiedLogits(logits)

    def copy_page(self, source: int, target: int, kind: PageKind = PageKind.FULL) -> None:
        llama.llama_memory_seq_rm(self._memory, target, -1, -1)
        # Always whole: between separate caches, a partial copy aborts.
        llama.llama_memory_seq_cp(self._memory, source, target, -1, -1)

    def discard_page(self, page: int, kind: PageKind = PageKind.FULL) -> None:
        """libllama keeps its whole cache until it is closed."""

    def close(self) -> None:
        self._resources.close()

    def _decode(self, rows: list[_BatchRow], logits: NDArray[np.float32]) -> None:
        batch = self._batch
        batch.n_tokens = len(rows)
        for index, row in enumerate(rows):
            batch.token[index] = row.token
            batch.pos[index] = row.position
            batch.logits[index] = row.output is not None
            batch.n_seq_id[index] = 1
            batch.seq_id[index][0] = row.sequence
        if status := llama.llama_decode(self._context, batch):
            raise EngineError(f"llama_decode failed with status {status}")
        for index, row in enumerate(rows):
            if row.output is not None:
                target = logits[row.output]
                ctypes.memmove(target.ctypes.data, llama.llama_get_logits_ith(self._context, index), target.nbytes)


class _CopiedLogits(StepOutput):
    def __init__(self, logits: NDArray[np.float32]) -> None:
        self._logits = logits

    def logits(self, start: int, stop: int, allowed: NDArray[np.uint32] | None = None) -> NDArray[np.float32]:
        return self._logits[start:stop]


def _key_width(checkpoint: Checkpoint, model: Any) -> int:
    """The numbers in a token's keys, over all layers. libllama tells only of the first, which may have none."""
    layers = llama.llama_model_n_layer(model)
    listed = checkpoint.config.get("num_key_value_heads")
    heads = sum(listed[:layers]) if isinstance(listed, list) else layers * llama.llama_model_n_head_kv(model)
    queries = checkpoint.config.get("num_attention_heads")
    most_queries = max(queries) if isinstance(queries, list) else llama.llama_model_n_head(model)
    head_size = checkpoint.config.get("head_dim") or (most_queries and llama.llama_model_n_embd(model) // most_queries)
    return int(heads * head_size)


def _cache_size(model: Any, capacity: Capacity, token_bytes: int) -> tuple[int, int]:
    """The context and the number of sequences."""
    trained = llama.llama_model_n_ctx_train(model) or _USUAL_CONTEXT
    context = min(capacity.context or _USUAL_CONTEXT, trained)
    wanted = capacity.cache_tokens or context * min(capacity.sequences, _MOST_SEQUENCES)
    tokens = capacity.fitting(wanted, token_bytes, reserved=True)
    return min(context, tokens), max(min(tokens // context, llama.llama_max_parallel_sequences()), 1)


def _advice(capacity: Capacity) -> str:
    other_type = "" if set(capacity.kv_types) == {"auto"} else ", or the default --kv-cache-dtype"
    return f"try a lower --max-model-len or --max-num-seqs{other_type}"


def _context_settings(context: int, pages: int, threads: int, kv_types: list[gguf.GGMLQuantizationType]) -> Any:
    settings = llama.llama_context_default_params()
    settings.type_k, settings.type_v = kv_types
    settings.n_ctx = -(-context // _BATCH) * _BATCH * pages
    settings.n_seq_max = pages
    settings.n_batch = settings.n_ubatch = _BATCH
    settings.n_threads = settings.n_threads_batch = threads
    # With cells of its own, a sequence sums them in the same order every time, so a seed repeats on an idle
    # server. No cell is dropped behind a sliding window, so that any prefix can be reused.
    settings.kv_unified = False
    settings.swa_full = True
    return settings
