"""Any GGUF model that libllama runs, through llama-cpp-python's low-level bindings.

libllama has no page tables, so a page here is one of its sequences. It aborts the process on a batch that is too
large or an id out of range, so every such bound is checked or kept here first.
"""

import ctypes
import logging
import weakref
from collections.abc import Sequence
from typing import Any

import llama_cpp as llama
import numpy as np
from numpy.typing import NDArray

from tokenloom.backends import machine
from tokenloom.backends.protocol import Capacity, Span, Traits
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


def has_gpu() -> bool:
    llama.llama_log_set(_note, ctypes.c_void_p())
    llama.llama_backend_init()
    return bool(llama.llama_supports_gpu_offload())


class LlamaCppBackend:
    def __init__(
        self,
        checkpoint: Checkpoint,
        capacity: Capacity,
        threads: int | None,
        gpu_layers: int,
        tensor_split: Sequence[float] = (),
    ) -> None:
        name = checkpoint.name
        on_gpu = has_gpu() and gpu_layers != 0
        settings = llama.llama_model_default_params()
        settings.n_gpu_layers = gpu_layers
        if tensor_split:
            shares = (ctypes.c_float * max(llama.llama_max_devices(), len(tensor_split)))(*tensor_split)
            settings.tensor_split = shares
        weight_bytes = 0 if on_gpu else sum(tensor.num_bytes for tensor in checkpoint.tensors.values())
        machine.cache_pages(name, weight_bytes, 1, 1)
        _errors.clear()
        model = self.model = llama.llama_model_load_from_file(bytes(checkpoint.path), settings)
        if not model:
            raise SetupError(f"libllama cannot load {name}: {_errors[0] if _errors else 'it gives no reason'}")
        closers = [lambda: llama.llama_model_free(model)]
        weakref.finalize(self, lambda: [close() for close in reversed(closers)]).atexit = False
        if (
            llama.llama_model_has_encoder(model)
            or llama.llama_model_is_diffusion(model)
            or checkpoint.config.get("is_causal") is False
        ):
            raise SetupError(f"{name} is not a causal language model")
        context, pages = self._size(checkpoint, capacity, weight_bytes)
        # How much a GPU has free is known only by trying.
        while not (own := llama.llama_init_from_model(model, _context_settings(context, pages, threads))) and pages > 1:
            pages //= 2
        self._context = own
        if not own:
            raise SetupError(f"libllama cannot set up {name}; try a lower --max-model-len or --max-num-seqs")
        batch = self._batch = llama.llama_batch_init(_BATCH, 0, 1)
        closers += [lambda: llama.llama_free(own), lambda: llama.llama_batch_free(batch)]
        self._most_rows = min(llama.llama_n_batch(own), _BATCH)
        self._memory = llama.llama_get_memory(own)
        self._logits = np.zeros((0, 0), np.float32)
        self.traits = Traits(
            description=f"llamacpp backend, on {'a GPU' if on_gpu else 'the CPU'}, {pages} sequences",
            vocab_size=llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model)),
            context=context,
            page_tokens=context,
            pages=pages,
            invariant=False,
            supports_rollback=not (llama.llama_model_is_recurrent(model) or llama.llama_model_is_hybrid(model)),
        )

    def forward(self, spans: Sequence[Span]) -> "LlamaCppBackend":
        rows: list[tuple[int, int, int, int]] = []  # sequence, position, token, and its row of logits or -1
        outputs = 0
        for span in spans:
            end = span.start + len(span.tokens)
            in_range = 0 <= span.pages[0] < self.traits.pages and end <= self.traits.context
            if not in_range or not llama.llama_memory_seq_rm(self._memory, span.pages[0], span.start or -1, -1):
                raise EngineError("a span does not fit libllama's cache")
            for position, token in enumerate(span.tokens, span.start):
                rows.append((span.pages[0], position, token, outputs if position >= end - span.wanted else -1))
                outputs += position >= end - span.wanted
        rows.sort()
        self._logits = np.empty((outputs, self.traits.vocab_size), np.float32)
        for first in range(0, len(rows), self._most_rows):
            self._decode(rows[first : first + self._most_rows])
        return self

    def logits(self, start: int, stop: int, allowed: NDArray[np.uint32] | None = None) -> NDArray[np.float32]:
        return self._logits[start:stop]

    def copy_page(self, source: int, target: int) -> None:
        llama.llama_memory_seq_rm(self._memory, target, -1, -1)
        # Always whole: between separate caches, a partial copy aborts.
        llama.llama_memory_seq_cp(self._memory, source, target, -1, -1)

    def _decode(self, rows: list[tuple[int, int, int, int]]) -> None:
        batch = self._batch
        batch.n_tokens = len(rows)
        for index, (sequence, position, token, output) in enumerate(rows):
            batch.token[index], batch.pos[index], batch.logits[index] = token, position, output >= 0
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, sequence
        if status := llama.llama_decode(self._context, batch):
            raise EngineError(f"llama_decode failed with status {status}")
        for index, (*_, output) in enumerate(rows):
            if output >= 0:
                ctypes.memmove(
                    self._logits[output].ctypes.data,
                    llama.llama_get_logits_ith(self._context, index),
                    self._logits[output].nbytes,
                )

    def _size(self, checkpoint: Checkpoint, capacity: Capacity, weight_bytes: int) -> tuple[int, int]:
        """The context and the number of sequences."""
        model = self.model
        trained = llama.llama_model_n_ctx_train(model) or _USUAL_CONTEXT
        context = min(capacity.context or _USUAL_CONTEXT, trained)
        head_size = checkpoint.config.get("head_dim") or 0
        token_bytes = max(4 * llama.llama_model_n_layer(model) * llama.llama_model_n_head_kv(model) * head_size, 1)
        wanted = capacity.cache_tokens or context * min(capacity.sequences, _MOST_SEQUENCES)
        tokens = machine.cache_pages(checkpoint.name, weight_bytes, token_bytes, wanted)
        return min(context, tokens), max(min(tokens // context, llama.llama_max_parallel_sequences()), 1)


def _context_settings(context: int, pages: int, threads: int | None) -> Any:
    settings = llama.llama_context_default_params()
    settings.n_ctx, settings.n_seq_max = -(-context // _BATCH) * _BATCH * pages, pages
    settings.n_batch = settings.n_ubatch = _BATCH
    settings.n_threads = settings.n_threads_batch = threads or machine.physical_cores()
    # With cells of its own, a sequence sums them in the same order every time, so a seed repeats on an idle
    # server. No cell is dropped behind a sliding window, so that any prefix can be reused.
    settings.kv_unified, settings.swa_full = False, True
    return settings
