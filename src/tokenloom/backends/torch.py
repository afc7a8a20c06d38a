"""transformers' attention-only causal models, on CUDA, MPS or the CPU."""

import gc
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from tokenloom.backends import machine
from tokenloom.backends.protocol import Capacity, DeviceSampling, Span, StepOutput, Traits
from tokenloom.backends.runtime import current_runtime
from tokenloom.backends.torch_attention import PAGE_TOKENS, PagedCache, PagedStep, current, paged_attention
from tokenloom.backends.torch_sampling import sample
from tokenloom.cache_layout import CacheLayout, PageKind, PoolSize
from tokenloom.errors import SetupError, UnsupportedError, first_line
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.rope import BATCH_DEPENDENT_TYPES, rope_types

_ATTENTION = "tokenloom_paged"
transformers.AttentionInterface.register(_ATTENTION, paged_attention)


def best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"


def weight_bytes(checkpoint: Checkpoint, device: str | None) -> int:
    """The machine's memory that loading takes. On a GPU the weights only pass through it, in 16 bits."""
    size = sum(tensor.size for tensor in checkpoint.tensors.values())
    return size * (4 if (device or best_device()).startswith("cpu") else 2)


def check_config(checkpoint: Checkpoint) -> None:
    """Refuses what it can from the config alone, before any weights are read or downloaded."""
    refusal = f"the torch backend cannot run {checkpoint.name}"
    try:
        config = transformers.AutoConfig.from_pretrained(checkpoint.path, trust_remote_code=False)
    except Exception as error:  # transformers has no narrower one
        cause = first_line(error, 200)
        raise UnsupportedError(f"{refusal}: {cause}; a GGUF file of it may run") from None
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UnsupportedError(f"{refusal}: {config.model_type} is not a causal language model of transformers")
    _windows(checkpoint.name, config.get_text_config())


class TorchBackend:
    """See `Backend` for the contract."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        capacity: Capacity,
        device: str | None,
        threads: int | None,
        samples_on_device: bool | None = None,
    ) -> None:
        name = checkpoint.name
        self._threads = threads or machine.physical_cores()
        try:
            self._device = torch.device(device or best_device())
            self._on_cpu = self._device.type == "cpu"
            self._model = _load(checkpoint, self._device)
            config = self._model.config.get_text_config()
            self._windows = _windows(name, config)
            vocab_size, page_bytes = self._try_out(name)
        except SetupError:
            raise
        except Exception as error:  # transformers has no narrower one
            cause = first_line(error, 300)
            raise UnsupportedError(f"the torch backend cannot run {name}: {type(error).__name__}: {cause}") from None
        most = getattr(config, "max_position_embeddings", None) or 2048
        context = min(capacity.context or most, most)
        wanted = capacity.pages(context, PAGE_TOKENS)
        reserved_bytes = 0
        if self._on_cpu:
            pages = capacity.fitting(wanted, page_bytes)
        elif self._device.type == "cuda":
            pages = max(min(wanted, int(torch.cuda.mem_get_info(self._device)[0] * 0.7) // page_bytes), 1)
        else:  # MPS shares the machine's memory but takes its part at once, so it gets only a third
            pages = capacity.fitting(wanted, 3 * page_bytes, reserved=True)
            reserved_bytes = pages * page_bytes
        self._cache = PagedCache(pages)
        description = f"torch backend, {str(self._model.dtype).removeprefix('torch.')} on {self._device}"
        on_cuda = self._device.type == "cuda"
        hardware = torch.cuda.get_device_name(self._device) if on_cuda else torch.backends.cpu.get_cpu_capability()
        self.traits = Traits(
            description=description,
            numerics=f"{description} {hardware} {self._threads} {torch.__version__} {transformers.__version__}",
            vocab_size=vocab_size,
            context=min(context, pages * PAGE_TOKENS),
            cache=CacheLayout(PAGE_TOKENS, PoolSize(pages, page_bytes if self._on_cpu else 0)),
            invariant=False,
            reserved_bytes=reserved_bytes,
            min_step_rows=128,
            samples_on_device=not self._on_cpu if samples_on_device is None else samples_on_device,
        )

    @torch.inference_mode()
    def forward(self, spans: Sequence[Span]) -> StepOutput:
        if torch.get_num_threads() != self._threads:  # the setting is a thread's own, and an encoder lowers the default
            torch.set_num_threads(self._threads)
        tokens: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        for span in spans:
            tokens += span.tokens
            positions += range(span.start, span.start + len(span.tokens))
            wanted += range(len(tokens) - span.wanted, len(tokens))
        ids = torch.tensor([tokens], device=self._device)
        places = torch.tensor([positions], device=self._device)
        keep = torch.tensor(wanted or [0], device=self._device)
        current.step = PagedStep(self._cache, spans, self._windows, self._device)
        try:
            with current_runtime().turn() if self._on_cpu else nullcontext():
                logits = self._model(ids, position_ids=places, use_cache=False, logits_to_keep=keep).logits[0]
        finally:
            current.step = None
        if not self._on_cpu:
            torch.accelerator.synchronize()  # so that the engine's clock sees the step's real length
        return _DeviceLogits(logits)

    @torch.inference_mode()
    def copy_page(self, source: int, target: int, kind: PageKind = PageKind.FULL) -> None:
        self._cache.copy_page(source, target)

    def discard_page(self, page: int, kind: PageKind = PageKind.FULL) -> None:
        self._cache.discard_page(page)

    def close(self) -> None:
        del self._model, self._cache
        gc.collect()  # transformers' modules refer to each other
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    @torch.inference_mode()
    def _try_out(self, name: str) -> tuple[int, int]:
        """Checks that our cache changes nothing. Returns the size of the vocabulary, and of a page."""
        tokens = [3, 1, 4, 1, 5, 9, 2, 6]
        logits = self._model(torch.tensor([tokens], device=self._device), use_cache=False).logits
        expected = logits[0, -1].float().cpu().numpy()
        self._model.set_attn_implementation(_ATTENTION)
        self._cache = PagedCache(2)
        self.forward([Span(tokens[:6], 0, [1], 0)])
        got = self.forward([Span([7, 7, 7], 0, [0], 0), Span(tokens[6:], 6, [1], 1)]).logits(0, 1)[0]
        tolerance = 1e-3 if self._model.dtype == torch.float32 else 0.1
        if not self._cache.layers or not np.linalg.norm(got - expected) <= tolerance * np.linalg.norm(expected):
            raise UnsupportedError(f"the torch backend cannot run {name}: not all of its layers are plain attention")
        return len(expected), sum(part.nbytes for pair in self._cache.layers.values() for part in pair) // 2


class _DeviceLogits(StepOutput):
    def __init__(self, logits: torch.Tensor) -> None:
        self._logits = logits

    def logits(self, start: int, stop: int, allowed: NDArray[np.uint32] | None = None) -> NDArray[np.float32]:
        return self._logits[start:stop].float().cpu().numpy().copy()

    @torch.inference_mode()
    def sample(self, start: int, settings: Sequence[DeviceSampling]) -> list[int]:
        return sample(self._logits[start : start + len(settings)], settings)


def _load(checkpoint: Checkpoint, device: torch.device) -> Any:
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
        checkpoint.path,
        dtype=torch.float32 if device.type == "cpu" else "auto",
        attn_implementation="eager",
        use_safetensors=True,
        disable_mmap=True,  # a mapped file that is truncated later would end the process with SIGBUS
        trust_remote_code=False,
        output_loading_info=True,
    )
    model, report = loaded
    if report["missing_keys"]:
        raise SetupError(f"{checkpoint.name} is incomplete: it has no tensor {min(report['missing_keys'])}")
    return model.to(device).eval()


def _windows(name: str, config: Any) -> list[int | None]:
    """Each layer's window, for models that leave it to the mask. It refuses what a flat batch would get wrong."""
    if rope_types(config.to_dict()) & BATCH_DEPENDENT_TYPES:
        raise UnsupportedError(f"the torch backend cannot run {name}: its rope_type depends on the whole batch")
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    if other := set(kinds) - {"full_attention", "sliding_attention"}:
        raise UnsupportedError(f"the torch backend cannot run {name}: it has layers of type {min(other)}")
    return [window if kind == "sliding_attention" else None for kind in kinds]
