"""Picks a model's backend, and says why. torch and llama_cpp take seconds to import, so only the chosen one is."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

from tokenloom.backends.extras import require_extra
from tokenloom.backends.formats import choose_formats, packed_bytes
from tokenloom.backends.machine import may_have_gpu
from tokenloom.backends.native import NativeBackend, check_limits
from tokenloom.backends.protocol import Backend, Capacity
from tokenloom.backends.runtime import Cores, current_runtime
from tokenloom.backends.weight_cache import LEAST_CACHED_BYTES, size_limit
from tokenloom.cache_folder import CacheFolder
from tokenloom.errors import SetupError, UnsupportedError
from tokenloom.models.architectures import build_graph, with_mtp
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.graph import Graph, RoPE
from tokenloom.models.lora import LoraAdapter, with_lora
from tokenloom.models.rope import BATCH_DEPENDENT_TYPES, rope_types
from tokenloom.models.vision import with_images
from tokenloom.models.vision.idefics3 import Idefics3
from tokenloom.models.vision.model import VisionModel
from tokenloom.serving.cache_folders import packed_file
from tokenloom.serving.settings import EngineSettings, flag_of

log = logging.getLogger(__name__)

Progress = Callable[[float], None]  # it takes the share that is done

_USED_BY = {
    **{name: ["native"] for name in ("quantization", "prefix_cache_dir", "mtp")},
    "device": ["torch"],
    "n_gpu_layers": ["llamacpp"],
    "tensor_split": ["llamacpp"],
    **{name: ["native", "llamacpp"] for name in ("kv_cache_dtype", "cache_type_k", "cache_type_v")},
}


@dataclass(frozen=True)
class BackendPlan:
    """A backend that has been chosen and checked, and whose weights have yet to be read."""

    reason: str
    weight_bytes: int  # of the machine's memory
    open: Callable[[Capacity, Progress], Backend]
    advise: Callable[[int], str] = lambda room: ""  # says what would make the weights fit in so many bytes


def check_before_download(checkpoint: Checkpoint, settings: EngineSettings) -> None:
    """Raises if the model cannot run, or cannot fit. It needs only the headers of the files."""
    kind, reason = _choose(checkpoint, settings)
    if kind == "native":
        plan = _plan_native(_native_graph(checkpoint), [checkpoint], settings, None, reason)
    else:
        plan = _plan_other(kind, checkpoint, settings, reason)
    current_runtime().memory.check_fits_alone(checkpoint.name, plan.weight_bytes, plan.advise)


def runs_natively(checkpoint: Checkpoint, settings: EngineSettings) -> bool:
    return _choose(checkpoint, settings)[0] == "native"


def plan_backend(
    checkpoint: Checkpoint,
    loras: Sequence[LoraAdapter],
    settings: EngineSettings,
    weight_folder: CacheFolder | None = None,
    mtp_file: Checkpoint | None = None,
    vision: VisionModel | None = None,
) -> BackendPlan:
    """`mtp_file` has the model's MTP head, if that is apart from the model. `vision` is for the native backend."""
    kind, reason = _choose(checkpoint, settings)
    if idle := [name for name, users in _USED_BY.items() if kind not in users and name in settings.model_fields_set]:
        log.info("These flags have no effect on this backend: %s", " ".join(map(flag_of, idle)))
    if kind == "native":
        graph = _with_drafting_head(_native_graph(checkpoint), checkpoint, settings, mtp_file)
        for lora_id, lora in enumerate(loras, 1):
            graph = with_lora(graph, lora, lora_id)
        graph = with_images(graph, vision) if vision else graph
        rotates = any(isinstance(op, RoPE) for op in graph.operations)
        if checkpoint.is_gguf and rotates and "rope_theta" not in checkpoint.config:
            log.warning("%s does not state its RoPE base, so the usual one for its family is used", checkpoint.name)
        sources = [checkpoint, mtp_file] if mtp_file else [checkpoint]
        return _plan_native(graph, sources, settings, weight_folder, reason)
    if loras or mtp_file:
        wanted = "--lora" if loras else "an MTP head"
        raise SetupError(f"{wanted} works only on the native backend, and the {kind} one was chosen: {reason}")
    return _plan_other(kind, checkpoint, settings, reason)


def _plan_other(kind: str, checkpoint: Checkpoint, settings: EngineSettings, reason: str) -> BackendPlan:
    if checkpoint.is_gguf != (kind == "llamacpp"):
        raise SetupError(f"the {kind} backend runs {'GGUF files' if kind == 'llamacpp' else 'safetensors'} only")
    if kind == "torch" and (origin := _origin(checkpoint)):
        problem = reason if settings.backend == "auto" else checkpoint.name
        raise SetupError(f"{problem}: {origin} weights run only natively; use the original model or a GGUF file of it")
    require_extra(kind, f"{reason}; the {kind} backend" if settings.backend == "auto" else f"the {kind} backend")
    plan = _plan_torch if kind == "torch" else _plan_llamacpp
    return plan(checkpoint, settings, reason)


def _origin(checkpoint: Checkpoint) -> str:
    """The format that only the native backend decodes, if its weights are in one."""
    return next((tensor.origin for tensor in checkpoint.tensors.values() if tensor.origin), "")


def _with_drafting_head(
    graph: Graph, checkpoint: Checkpoint, settings: EngineSettings, mtp_file: Checkpoint | None
) -> Graph:
    if mtp_file is not None:
        graph = with_mtp(graph, mtp_file)
        if graph.mtp is None:
            raise SetupError(f"{mtp_file.name} is an MTP head of a kind that is not supported")
    elif settings.speculation and settings.mtp and settings.draft_model is None:
        try:
            graph = with_mtp(graph, checkpoint)
        except SetupError as error:  # the model runs just as well without
            log.warning("The MTP head is not used: %s", error)
    return graph


def _plan_native(
    graph: Graph, sources: list[Checkpoint], settings: EngineSettings, folder: CacheFolder | None, reason: str
) -> BackendPlan:
    quantization = settings.native_quantization(sources[0].is_gguf)
    size = packed_bytes(choose_formats(graph, quantization))

    def open_native(capacity: Capacity, progress: Progress) -> Backend:
        cores = Cores(settings.threads, settings.pin_threads)
        file = packed_file(folder, sources, size)
        return NativeBackend(graph, capacity, quantization, cores, settings.kernels, progress, file)

    sharers = current_runtime().memory.num_processes
    is_shared = sharers > 1 and folder is not None and LEAST_CACHED_BYTES <= size <= size_limit(folder)
    advise = partial(_smaller_way, graph, sources[0], size)
    return BackendPlan(reason, size // sharers if is_shared else size, open_native, advise)


def _smaller_way(graph: Graph, checkpoint: Checkpoint, refused_bytes: int, room: int) -> str:
    """The most accurate way to make the weights fit, if there is one."""
    if checkpoint.is_gguf and _file_bytes(checkpoint) <= room < refused_bytes:
        return "--backend llamacpp runs it at the size of its file, once tokenloom[llamacpp] is installed"
    for quantization in ("q8_0", "q6_k", "q5_k", "q4_k", "q4_0"):
        if (size := packed_bytes(choose_formats(graph, quantization))) <= room < refused_bytes:
            return f"with --quantization {quantization} its weights take {size / 1e9:.1f} GB"
    return ""


def _file_bytes(checkpoint: Checkpoint) -> int:
    return sum(file.size for file in checkpoint.files)


def _plan_torch(checkpoint: Checkpoint, settings: EngineSettings, reason: str) -> BackendPlan:
    from tokenloom.backends.torch import TorchBackend, check_config, weight_bytes

    check_config(checkpoint)

    def open_torch(capacity: Capacity, progress: Progress) -> Backend:
        return _unchanged(checkpoint, TorchBackend(checkpoint, capacity, settings.device, settings.threads))

    return BackendPlan(reason, weight_bytes(checkpoint, settings.device), open_torch)


def _plan_llamacpp(checkpoint: Checkpoint, settings: EngineSettings, reason: str) -> BackendPlan:
    from tokenloom.backends.llamacpp import LlamaCppBackend, has_gpu

    layers = -1 if settings.n_gpu_layers is None else settings.n_gpu_layers

    def open_llamacpp(capacity: Capacity, progress: Progress) -> Backend:
        backend = LlamaCppBackend(checkpoint, capacity, settings.threads, layers, settings.tensor_split)
        return _unchanged(checkpoint, backend)

    on_gpu = has_gpu() and layers != 0
    return BackendPlan(reason, 0 if on_gpu else _file_bytes(checkpoint), open_llamacpp)


def _unchanged(checkpoint: Checkpoint, backend: Backend) -> Backend:
    """These libraries open the files again by name, so they may have read others than the ones that we checked."""
    for file in checkpoint.files:
        file.check_path()
    return backend


def _native_graph(checkpoint: Checkpoint) -> Graph:
    graph = build_graph(checkpoint)
    check_limits(checkpoint.name, graph)
    if checkpoint.foreign_tokenizer:
        raise UnsupportedError(
            f"{checkpoint.name}: the native backend lacks its tokenizer, {checkpoint.foreign_tokenizer}"
        )
    return graph


def _choose(checkpoint: Checkpoint, settings: EngineSettings) -> tuple[str, str]:
    if settings.backend != "auto":
        return settings.backend, "as asked"
    other = "llamacpp" if checkpoint.is_gguf else "torch"
    try:
        graph = _native_graph(checkpoint)
    except UnsupportedError as error:
        return other, str(error)
    if settings.device not in (None, "cpu") and other == "torch":
        return other, f"--device is {settings.device}"
    is_for_images = settings.mmproj or checkpoint.config.get("model_type") in Idefics3.model_types
    needs_native = settings.lora or settings.quantization or is_for_images
    wants_native = needs_native or settings.device == "cpu" or settings.n_gpu_layers == 0
    torch_refuses = other == "torch" and (
        _origin(checkpoint) or graph.is_recurrent or rope_types(checkpoint.config) & BATCH_DEPENDENT_TYPES
    )
    if not wants_native and not torch_refuses and _has_gpu(other):
        return other, "there is a GPU"
    if other == "llamacpp" and not needs_native and find_spec("llama_cpp"):
        size = packed_bytes(choose_formats(graph, "none"))
        if _file_bytes(checkpoint) <= current_runtime().memory.room_alone() < size:
            return other, f"natively its weights would take {size / 1e9:.1f} GB, which do not fit"
    return "native", "the fastest backend on a CPU"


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
