"""transformers' attention-only causal models, on CUDA, MPS or the CPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from tokenloom.backends import machine
from tokenloom.backends.protocol import Capacity, SamplingParams, Span, Traits
from tokenloom.backends.torch_attention import PAGE_TOKENS, PagedCache, PagedStep, current, paged_attention
from tokenloom.errors import SetupError, UnsupportedError
from tokenloom.models.checkpoint import Checkpoint

_ATTENTION = "tokenloom_paged"
transformers.AttentionInterface.register(_ATTENTION, paged_attention)


def best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"


class TorchBackend:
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
            weight_bytes = sum(tensor.size for tensor in checkpoint.tensors.values()) * (
                4 if self._device.type == "cpu" else 2
            )
            machine.cache_pages(name, weight_bytes, 1, 1)
            self._model = _load(checkpoint, self._device)
            config = self._model.config.get_text_config()
            self._windows = _windows(name, config)
            vocab_size, page_bytes = self._try_out(name)
        except SetupError:
            raise
        except Exception as error:  # transformers has no narrower one
            cause = str(error).strip().partition("\n")[0][:300]
            raise UnsupportedError(f"the torch backend cannot run {name}: {type(error).__name__}: {cause}") from None
        most = getattr(config, "max_position_embeddings", None) or 2048
        context = min(capacity.context or most, most)
        wanted = capacity.pages(context, PAGE_TOKENS)
        if self._device.type == "cuda":
            pages = max(min(wanted, int(torch.cuda.mem_get_info(self._device)[0] * 0.7) // page_bytes), 1)
        else:  # MPS shares the machine's memory, but takes its part at once
            pages = machine.cache_pages(name, 0, page_bytes * (1 if self._device.type == "cpu" else 3), wanted)
        self._cache = PagedCache(pages)
        self._logits = torch.empty(0)
        self.traits = Traits(
            description=f"torch backend, {str(self._model.dtype).removeprefix('torch.')} on {self._device}",
            vocab_size=vocab_size,
            context=min(context, pages * PAGE_TOKENS),
            page_tokens=PAGE_TOKENS,
            pages=pages,
            invariant=False,
            samples_on_device=self._device.type != "cpu" if samples_on_device is None else samples_on_device,
        )

    @torch.inference_mode()
    def forward(self, spans: Sequence[Span]) -> "TorchBackend":
        if torch.get_num_threads() != self._threads:  # the setting is a thread's own, and an encoder lowers the default
            torch.set_num_threads(self._threads)
        tokens: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        for span in spans:
            tokens += span.tokens
            positions += range(span.start, span.start + len(span.tokens))
            wanted += range(len(tokens) - span.wanted, len(tokens))
        current.step = PagedStep(self._cache, spans, self._windows, self._device)
        ids, places, keep = (torch.tensor(part, device=self._device) for part in (tokens, positions, wanted or [0]))
        try:
            self._logits = self._model(
                ids[None], position_ids=places[None], use_cache=False, logits_to_keep=keep
            ).logits[0]
        finally:
            current.step = None
        if self._device.type != "cpu":
            torch.accelerator.synchronize()  # so that the engine's clock sees the step's real length
        return self

    def logits(self, start: int, stop: int, allowed: NDArray[np.uint32] | None = None) -> NDArray[np.float32]:
        return self._logits[start:stop].float().cpu().numpy().copy()

    @torch.inference_mode()
    def draw(self, start: int, draws: Sequence[SamplingParams]) -> list[int]:
        temperature, top_k, top_p, min_p, fraction = torch.tensor(draws, dtype=torch.float32, device=self._device).T[
            ..., None
        ]
        logits, tokens = self._logits[start : start + len(draws)].float().sort(dim=-1, descending=True, stable=True)
        ranks = torch.arange(logits.shape[1], device=self._device)
        top_k = torch.where(temperature < 1e-5, 1, top_k)
        weights = ((logits - logits[:, :1]) / temperature.clamp(min=1e-5)).exp() * ((ranks < top_k) | (top_k == 0))
        sums = weights.cumsum(-1)
        weights = weights * (((sums - weights < top_p * sums[:, -1:]) & (weights >= min_p)) | (ranks == 0))
        sums = weights.cumsum(-1)
        places = (
            (sums <= fraction * sums[:, -1:]).sum(-1, keepdim=True).minimum((weights > 0).sum(-1, keepdim=True) - 1)
        )
        return list(tokens.gather(1, places.clamp(min=0))[:, 0].tolist())

    @torch.inference_mode()
    def copy_page(self, source: int, target: int) -> None:
        self._cache.copy_page(source, target)

    @torch.inference_mode()
    def _try_out(self, name: str) -> tuple[int, int]:
        """Checks that our cache changes nothing. Returns the size of the vocabulary, and of a page."""
        tokens = [3, 1, 4, 1, 5, 9, 2, 6]
        expected = self._model(torch.tensor([tokens], device=self._device), use_cache=False).logits[0, -1].float()
        self._model.set_attn_implementation(_ATTENTION)
        self._cache = PagedCache(2)
        self.forward([Span(tokens[:6], 0, [1], 0)])
        self.forward([Span([7, 7, 7], 0, [0], 0), Span(tokens[6:], 6, [1], 1)])
        tolerance = 1e-3 if self._model.dtype == torch.float32 else 0.1
        if not self._cache.layers or not (self._logits[0] - expected).norm() <= tolerance * expected.norm():
            raise UnsupportedError(f"the torch backend cannot run {name}: not all of its layers are plain attention")
        return len(expected), sum(part.nbytes for pair in self._cache.layers.values() for part in pair) // 2


def _load(checkpoint: Checkpoint, device: torch.device) -> Any:
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
        checkpoint.path,
        dtype=torch.float32 if device.type == "cpu" else "auto",
        attn_implementation="eager",
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
    )
    model, report = loaded
    if report["missing_keys"]:
        raise SetupError(f"{checkpoint.name} is incomplete: it has no tensor {min(report['missing_keys'])}")
    return model.to(device).eval()


def _windows(name: str, config: Any) -> list[int | None]:
    """Each layer's window, for models that leave it to the mask. It refuses what a flat batch would get wrong."""
    rope = str(getattr(config, "rope_parameters", ""))
    if "'dynamic'" in rope or "'longrope'" in rope:
        raise UnsupportedError(f"the torch backend cannot run {name}: its rope_type depends on the whole batch")
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    if other := set(kinds) - {"full_attention", "sliding_attention"}:
        raise UnsupportedError(f"the torch backend cannot run {name}: it has layers of type {min(other)}")
    return [window if kind == "sliding_attention" else None for kind in kinds]
