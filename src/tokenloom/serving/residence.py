"""One listed model's time in memory: its state, who is using it, and how long it is to stay."""

import asyncio
import enum
import math
import time
from collections.abc import Hashable
from dataclasses import dataclass, field

from tokenloom.models.retrieval.pipeline import Task
from tokenloom.serving.catalog import Listing
from tokenloom.serving.model import Model
from tokenloom.serving.retrieval import Retriever

Loaded = Model | Retriever


class ModelState(enum.StrEnum):
    """Where a listed model is. /v1/models shows it."""

    LISTED = "listed"  # it is not in memory
    LOADING = "loading"  # that includes waiting for a place
    READY = "ready"
    DRAINING = "draining"  # it is to be unloaded, so its new requests wait while the open ones end
    FAILED = "failed"  # its load or its engine has failed; the next request tries again


@dataclass(frozen=True)
class KeepAlive:
    """A request's wish for how long its model stays after its last use."""

    owner: Hashable = None
    seconds: float | None = None  # None for what its key asked for before, or else the model's own setting
    overrules: bool = False  # an admin's takes the place of everyone's


@dataclass(eq=False)
class Residence:
    """Only the `ModelRegistry` writes it."""

    listing: Listing
    task: Task | None  # None if that was not known when it was listed. It stays so, lest a default change.
    state: ModelState = ModelState.LISTED
    model: Loaded | None = None  # while it is ready or draining
    loading: asyncio.Task[Loaded | str] | None = None  # while it is loading; it gives the model or an error's text
    has_failed: bool = False  # and has not loaded since
    is_retired: bool = False  # it is no longer listed, and goes once its open requests have ended
    users: int = 0  # requests that wait for it, or are being prepared for it
    last_used: float = 0.0
    _wishes: dict[Hashable, float | None] = field(default_factory=dict)  # each key's latest `keep_alive`
    _is_overruled: bool = False  # an admin's wish has taken the place of the model's own setting

    @property
    def name(self) -> str:
        return self.listing.settings.name

    @property
    def can_unload(self) -> bool:
        return self.model is not None and not self.users and (self.model.engine.is_idle or self.model.engine.is_stalled)

    @property
    def has_stalled_reader(self) -> bool:
        return self.model is not None and self.model.engine.stats.paused_requests > 0

    @property
    def keep_alive(self) -> float:
        """The longest that anyone has asked for, so no client can unload what another wants kept."""
        own = self.listing.keep_alive
        wishes = [own if seconds is None else seconds for seconds in self._wishes.values()]
        if self.listing.is_named and not self._is_overruled:
            wishes.append(own)
        return 0.0 if self.is_retired else max(wishes, default=own)

    @property
    def seconds_left(self) -> float:
        """Until it is unloaded, if no request comes."""
        idle = time.monotonic() - self.last_used if self.can_unload else 0.0
        return max(self.keep_alive - idle, 0.0)

    @property
    def may_expire(self) -> bool:
        return self.model is not None and self.keep_alive < math.inf

    def note_wish(self, wish: KeepAlive) -> None:
        if wish.seconds is None:
            self._wishes.setdefault(wish.owner, None)
        elif wish.overrules:
            self._wishes = {wish.owner: wish.seconds}
            self._is_overruled = True
        else:
            self._wishes[wish.owner] = wish.seconds

    def enter(self, model: Loaded) -> None:
        self.model = model
        self.state = ModelState.READY
        self.has_failed = False
        self.last_used = time.monotonic()

    def leave(self, state: ModelState) -> None:
        self.model = None
        self.state = state
        self.has_failed |= state is ModelState.FAILED
        self._wishes = {}
        self._is_overruled = False

    def unloading_order(self) -> tuple[bool, bool, bool, bool, float]:
        """Idle ones first, and last those that may never drain. A model that has begun to drain goes on with it.

        Among equals, one that is to stay for ever comes after one that would have gone anyway.
        """
        is_ready = self.state is not ModelState.DRAINING
        return not self.can_unload, self.has_stalled_reader, is_ready, not self.may_expire, self.last_used
