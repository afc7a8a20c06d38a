"""Picks a model's backend, and says why."""

import logging
from collections.abc import Callable, Sequence
from importlib.util import find_spec

from tokenloom.backends.extras import require_extra
from tokenloom.backends.machine import may_have_gpu
from tokenloom.backends.native import NativeBackend
from tokenloom.backends.protocol import Backend, Capacity
from tokenloom.engine.settings import EngineSettings
from tokenloom.errors import SetupError, UnsupportedError
from tokenloom.models.architectures import build_graph
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.graph import Graph
from tokenloom.models.lora import LoraAdapter, with_lora
from tokenloom.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_USED_BY = {
    "quantization": "native",
    "kernels": "native",
    "device": "torch",
    "n_gpu_layers": "llamacpp",
    "tensor_split": "llamacpp",
}


def open_backend(
    checkpoint: Checkpoint, loras: Sequence[LoraAdapter], settings: EngineSettings, progress: Callable[[float], None]
) -> tuple[Backend, Tokenizer]:
    kind, reason = (settings.backend, "as asked") if settings.backend != "auto" else _choose(checkpoint, settings)
    capacity = Capacity(settings.max_model_len, settings.max_num_seqs, settings.kv_cache_tokens)
    if kind != "native":
        if checkpoint.is_gguf != (kind == "llamacpp"):
            raise SetupError(f"the {kind} backend runs {'GGUF files' if kind == 'llamacpp' else 'safetensors'} only")
        if loras:
            raise SetupError(f"--lora works only on the native backend, and the {kind} one was chosen: {reason}")
        require_extra(kind, f"{reason}; the {kind} backend" if settings.backend == "auto" else f"the {kind} backend")
    backend: Backend
    tokenizer: Tokenizer | None = None
    if kind == "native":
        graph = _graph(checkpoint)
        for number, lora in enumerate(loras, 1):
            graph = with_lora(graph, lora, number)
        quantization = settings.quantization or ("none" if checkpoint.is_gguf else "q8_0")
        backend = NativeBackend(
            checkpoint.name, graph, capacity, quantization, settings.threads, settings.kernels, progress
        )
    elif kind == "torch":
        from tokenloom.backends.torch import TorchBackend

        backend = TorchBackend(checkpoint, capacity, settings.device, settings.threads)
    else:
        from tokenloom.backends.llamacpp import LlamaCppBackend
        from tokenloom.backends.llamacpp_tokenizer import LlamaCppTokenizer

        layers = -1 if settings.n_gpu_layers is None else settings.n_gpu_layers
        backend = own = LlamaCppBackend(checkpoint, capacity, settings.threads, layers, settings.tensor_split)
        tokenizer = LlamaCppTokenizer(checkpoint, own) if checkpoint.foreign_tokenizer else None
    log.info("Loaded %s: %s (%s)", checkpoint.name, backend.traits.description, reason)
    if idle := [name for name, user in _USED_BY.items() if user != kind and name in settings.model_fields_set]:
        log.info("These flags have no effect on this backend: %s", " ".join(f"--{n.replace('_', '-')}" for n in idle))
    size = backend.traits.vocab_size
    return backend, tokenizer or Tokenizer(
        checkpoint.tokenizer_json, size, checkpoint.named_tokens, checkpoint.end_tokens
    )


def _graph(checkpoint: Checkpoint) -> Graph:
    graph = build_graph(checkpoint)
    if checkpoint.foreign_tokenizer:
        raise UnsupportedError(
            f"{checkpoint.name}: the native backend lacks its tokenizer, {checkpoint.foreign_tokenizer}"
        )
    return graph


def _choose(checkpoint: Checkpoint, settings: EngineSettings) -> tuple[str, str]:
    other = "llamacpp" if checkpoint.is_gguf else "torch"
    try:
        _graph(checkpoint)
    except UnsupportedError as error:
        return other, str(error)
    if settings.device not in (None, "cpu") and other == "torch":
        return other, f"--device is {settings.device}"
    wants_native = settings.lora or settings.quantization or settings.device == "cpu" or settings.n_gpu_layers == 0
    torch_refuses = other == "torch" and "long_factor" in str(checkpoint.config)
    if not wants_native and not torch_refuses and _has_gpu(other):
        return other, "there is a GPU"
    return "native", "the fastest on a CPU"


def _has_gpu(extra: str) -> bool:
    """Importing these libraries takes seconds, so it is done only where a GPU's driver shows."""
    if not may_have_gpu() or find_spec("llama_cpp" if extra == "llamacpp" else "transformers") is None:
        return False
    try:
        require_extra(extra, "a GPU")
    except SetupError as error:
        log.warning("%s", error)
        return False
    if extra == "torch":
        from tokenloom.backends.torch import best_device

        return best_device() != "cpu"
    from tokenloom.backends.llamacpp import has_gpu

    return has_gpu()
