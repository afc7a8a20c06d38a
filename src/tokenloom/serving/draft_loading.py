"""Checks and loads the model that `--draft-model` names."""

import logging
from contextlib import ExitStack, closing
from dataclasses import replace

from tokenloom.backends.protocol import Capacity
from tokenloom.backends.runtime import current_runtime
from tokenloom.cache_folder import CacheFolder
from tokenloom.engine.drafting.draft_model import DraftModel
from tokenloom.errors import SetupError
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.serving.backend_selection import Progress, plan_backend
from tokenloom.serving.engine_assembly import make_scheduler
from tokenloom.serving.settings import EngineSettings
from tokenloom.text.tokenizer_file import TokenizerFile

log = logging.getLogger(__name__)

_LEAST_SHARED_TOKENS = 0.99  # the sizes of a family may differ in a few special ones
_LIKE_THE_SERVED_MODEL = {"threads", "pin_threads", "kernels", "device", "n_gpu_layers", "max_model_len"}
_LIKE_THE_SERVED_MODEL |= {"max_num_seqs", "prefix_cache_tokens", "kv_cache_dtype", "cache_type_k", "cache_type_v"}


class DraftLoader:
    """As with `ModelLoader`, making one checks all but the weights."""

    def __init__(
        self, draft: Checkpoint, served: Checkpoint, settings: EngineSettings, weight_folder: CacheFolder | None
    ) -> None:
        if "assistant" in str(draft.config.get("model_type")):
            raise SetupError(
                f"{draft.name} is an assistant that reads another model's KV cache, which is not supported"
            )
        _check_vocabulary(draft, served)
        alike = settings.model_dump(include=_LIKE_THE_SERVED_MODEL, exclude_unset=True)
        self._name = draft.name
        self._settings = EngineSettings(model=draft.name, mtp=False, **alike)
        self._lookahead = settings.max_draft_tokens
        self._plan = plan_backend(draft, [], self._settings, weight_folder)
        self.weight_bytes = self._plan.weight_bytes

    def load(self, capacity: Capacity, progress: Progress) -> DraftModel:
        """`capacity` is what the served model asks for."""
        ledger = current_runtime().memory
        with ExitStack() as unless_loaded:
            account = unless_loaded.enter_context(closing(ledger.open(self._name, self.weight_bytes)))
            capacity = replace(capacity, cache_bytes=ledger.cache_budget, num_models=len(ledger.accounts))
            backend = unless_loaded.enter_context(closing(self._plan.open(capacity, progress)))
            account.finish_loading(backend.traits)
            if not backend.traits.supports_rollback:
                raise SetupError(
                    f"{self._name} cannot draft: it is recurrent, and only the native backend rewinds that"
                )
            log.info("Drafting with %s: %s", self._name, backend.traits.description)
            model = DraftModel(backend, make_scheduler(backend.traits, self._settings, self._lookahead), account)
            unless_loaded.pop_all()
        return model


def _check_vocabulary(draft: Checkpoint, served: Checkpoint) -> None:
    if draft.tokenizer_json == served.tokenizer_json:
        return
    files = [TokenizerFile(each.tokenizer_json) for each in (draft, served)]
    sizes = [file.tokenizer.get_vocab_size() for file in files]
    ours, theirs = (file.token_bytes(min(sizes)) for file in files)
    same = sum(1 for first, second in zip(ours, theirs, strict=True) if first == second)
    if same < _LEAST_SHARED_TOKENS * sizes[1]:
        raise SetupError(
            f"{draft.name} cannot draft for {served.name}: it has only {same} of that model's {sizes[1]} tokens,"
            " and needs the same vocabulary"
        )
