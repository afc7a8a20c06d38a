"""The memory that a process's models may take between them."""

import threading
from collections.abc import Callable

from tokenloom.backends import machine
from tokenloom.backends.protocol import Traits
from tokenloom.errors import TooLargeError

_RESERVE = 256 << 20  # for activations, the tokenizer and requests
_ORDINARY_REQUEST = 4096  # tokens
_SHARE_FOR_CACHES = 0.8  # of what the weights leave


class MemoryLedger:
    """Weights are paid for as a model loads. What is left is one budget, on which all KV caches draw as they grow.

    Any thread may use it. Hold `lock` from reading an account's allowance until its `cache_bytes` is up to date.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.process_limit: int | None = None  # set where several processes divide a machine between them
        self.num_processes = 1  # of those; they map the same weights, so each pays for its share
        self.cache_budget = 0
        self.accounts: list[MemoryAccount] = []

    def fits(self, weight_bytes: int) -> bool:
        """Whether these weights would leave each loaded model enough cache for an ordinary request."""
        with self.lock:
            owed = sum(max(account.least_cache_bytes - account.cache_bytes, 0) for account in self.accounts)
            return weight_bytes + _RESERVE + owed / _SHARE_FOR_CACHES <= self._free()

    def room_alone(self) -> int:
        """The most that a model's weights may take, with every other model unloaded."""
        with self.lock:
            return self._free() + sum(account.total_bytes for account in self.accounts) - _RESERVE

    def check_fits_alone(self, name: str, weight_bytes: int, advise: Callable[[int], str] = lambda room: "") -> None:
        """Raises if there is no such room. `advise` is given what there is, and says what would fit."""
        _check(name, weight_bytes, self.room_alone() + _RESERVE, advise)

    def open(self, name: str, weight_bytes: int) -> "MemoryAccount":
        """Sets memory aside for weights that are about to be read. It raises if they do not fit."""
        with self.lock:
            _check(name, weight_bytes, self._free())
            account = MemoryAccount(self, weight_bytes)
            self.accounts.append(account)
            self.cache_budget = self._left_for_caches()
            return account

    def close(self, account: "MemoryAccount") -> None:
        """Call it as the model's memory is freed. After a failed load, the error may hold that a moment longer."""
        with self.lock:
            self.accounts.remove(account)
            refunded = self.cache_budget + int(account.fixed_bytes * _SHARE_FOR_CACHES)
            self.cache_budget = max(refunded, self._left_for_caches())

    def _free(self) -> int:
        with self.lock:
            # The system counts mapped weights as free, since it could drop them. But each step would read them again.
            mapped = sum(account.mapped_bytes for account in self.accounts)
            free = machine.free_memory(mapped)
            if self.process_limit is not None:
                own = machine.own_memory() - mapped + mapped // self.num_processes
                free = min(free, self.process_limit - own)
            return free - sum(account.fixed_bytes for account in self.accounts if account.is_loading)

    def _left_for_caches(self) -> int:
        in_caches = sum(account.cache_bytes for account in self.accounts)
        return int((self._free() + in_caches - _RESERVE) * _SHARE_FOR_CACHES)


class MemoryAccount:
    """One model's entry. Its engine writes `cache_bytes`, and gives up what it can spare while `is_wanted`."""

    def __init__(self, ledger: MemoryLedger, weight_bytes: int) -> None:
        self.ledger = ledger
        self.fixed_bytes = weight_bytes
        self.mapped_bytes = 0
        self.cache_bytes = 0
        self.least_cache_bytes = 0
        self.is_loading = True  # the system does not yet count its weights as taken
        self.wake_engine: Callable[[], object] = lambda: None
        self._is_short = False

    @property
    def total_bytes(self) -> int:
        """Of its weights, and of all that its cache has taken."""
        return self.fixed_bytes + self.cache_bytes

    def note_loaded(self, mapped_bytes: int) -> None:
        """All that there is to say of a model without a cache."""
        with self.ledger.lock:
            self.is_loading = False
            self.mapped_bytes = mapped_bytes

    def finish_loading(self, traits: Traits) -> None:
        with self.ledger.lock:
            self.note_loaded(traits.mapped_bytes)
            self.least_cache_bytes = traits.cache.bytes_for(min(traits.context, _ORDINARY_REQUEST))
            self.fixed_bytes += traits.reserved_bytes
            self.ledger.cache_budget -= traits.reserved_bytes

    @property
    def allowance(self) -> int:
        """The most that this model's cache may hold now."""
        return self.ledger.cache_budget - sum(other.cache_bytes for other in self._others())

    @property
    def is_wanted(self) -> bool:
        """Whether another model is short of memory."""
        return any(other._is_short for other in self._others())

    def report_shortage(self, is_short: bool) -> None:
        self._is_short = is_short
        if is_short:
            for other in self._others():
                if other.cache_bytes and not other._is_short:  # one that is short looks again soon by itself
                    other.wake_engine()

    def close(self) -> None:
        self.ledger.close(self)

    def _others(self) -> list["MemoryAccount"]:
        with self.ledger.lock:
            return [account for account in self.ledger.accounts if account is not self]


def _check(name: str, weight_bytes: int, free: int, advise: Callable[[int], str] = lambda room: "") -> None:
    needed = weight_bytes + _RESERVE
    if needed > free:
        problem = f"{name} needs {needed / 1e9:.1f} GB of memory, and {max(free, 0) / 1e9:.1f} GB is free"
        raise TooLargeError("; ".join(filter(None, (problem, advise(free - _RESERVE)))), free - _RESERVE)
