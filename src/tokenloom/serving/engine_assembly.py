"""Puts an engine together around a backend that has been loaded."""

from typing import NamedTuple, cast

from tokenloom.backends.ledger import MemoryAccount
from tokenloom.backends.protocol import Backend, MtpBackend, PagedBackend, Traits
from tokenloom.cache_folder import CacheFolder
from tokenloom.engine.cost_model import StepCostModel
from tokenloom.engine.disk_cache import DiskCache
from tokenloom.engine.drafting.draft_model import DraftModel
from tokenloom.engine.drafting.drafter import Drafter
from tokenloom.engine.drafting.mtp import MtpHead
from tokenloom.engine.image_queue import Tower
from tokenloom.engine.loop import Engine
from tokenloom.engine.prefix_cache import PrefixCache
from tokenloom.engine.scheduler import Scheduler
from tokenloom.serving.settings import EngineSettings

_USUAL_PREFIX_CACHE = 16384


class StoredPages(NamedTuple):
    """Where a backend that `stores_pages` keeps them."""

    folder: CacheFolder
    identity: str


def make_scheduler(traits: Traits, settings: EngineSettings, lookahead: int) -> Scheduler:
    layout = traits.cache
    if settings.prefix_cache_tokens is not None:
        idle_tokens = settings.prefix_cache_tokens
    elif layout.bytes_for(1) == 0 and layout.page_tokens >= traits.context:  # whole sequences, whose memory is taken
        idle_tokens = layout.full.count * layout.page_tokens
    else:
        idle_tokens = max(_USUAL_PREFIX_CACHE, traits.context)
    return Scheduler(PrefixCache(layout, idle_tokens, traits.supports_rollback), settings.max_num_seqs, lookahead)


def start_engine(
    backend: Backend,
    settings: EngineSettings,
    account: MemoryAccount,
    draft_model: DraftModel | None = None,
    stored: StoredPages | None = None,
    tower: Tower | None = None,
) -> Engine:
    """The engine closes them all when it ends."""
    traits = backend.traits
    source = MtpHead(cast(MtpBackend, backend)) if traits.has_mtp else draft_model
    scheduler = make_scheduler(traits, settings, settings.max_draft_tokens if source else 0)
    cost_model = StepCostModel(traits.min_step_rows)
    drafter = Drafter(source, cost_model, StepCostModel()) if source else None
    disk = DiskCache(*stored, cast(PagedBackend, backend), scheduler) if stored else None
    engine = Engine(
        backend, scheduler, cost_model, account, settings.max_queue, settings.watchdog_seconds, drafter, disk, tower
    )
    if draft_model:
        draft_model.account.wake_engine = account.wake_engine
    return engine
