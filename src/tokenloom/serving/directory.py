"""From names to the listed models, as the catalog and the disk change."""

import asyncio
import contextvars
import logging
from collections.abc import Callable, Sequence

from tokenloom.errors import SetupError
from tokenloom.models import inventory
from tokenloom.serving.catalog import Catalog, Listing, plain_name
from tokenloom.serving.residence import Residence

log = logging.getLogger(__name__)


class ModelDirectory:
    """It is used on the registry's event loop. `on_change` is called there after the list may have changed.

    A model whose settings stay the same is left as it is, loaded or not. Any other is retired: new requests no longer
    find it, and the open ones end in peace.
    """

    def __init__(self, catalog: Catalog, on_change: Callable[[], None]) -> None:
        self.catalog = catalog
        self.entries: list[Residence] = []  # the listed ones in order, then those retired ones that are still in use
        self._on_change = on_change
        self._by_name: dict[str, Residence] = {}
        self._spellings: dict[str, str] = {}  # from a plain name or an alias to a name
        self._admitted: set[str] = set()
        self._scanning = asyncio.Lock()
        self._next_scan: asyncio.Task[None] | None = None  # one that has yet to begin, which any caller may share
        self._adopt(catalog.scan())

    def __getitem__(self, name: str) -> Residence:
        return self._by_name[name]

    @property
    def names(self) -> list[str]:
        """Of the models and their adapters. The named ones come first."""
        return list(self._by_name)

    @property
    def listed(self) -> list[Residence]:
        return [entry for entry in self.entries if not entry.is_retired]

    def find(self, name: str) -> str | None:
        """The listed name that a client's stands for."""
        return name if name in self._by_name else self._spellings.get(plain_name(name))

    async def refresh(self) -> None:
        """Looks at the disk again. However many ask at once, one scan runs and one waits."""
        if self._next_scan is None:
            self._next_scan = asyncio.create_task(self._scan(), context=contextvars.Context())
        await asyncio.shield(self._next_scan)

    async def replace_catalog(self, catalog: Catalog) -> None:
        self.catalog = catalog
        await self.refresh()

    async def admit(self, name: str) -> str | None:
        """Lists a model of the caches until the server stops, though the catalog does not. Returns its listed name."""
        await self.refresh()
        if self.find(name) is None:
            for stored in await asyncio.to_thread(inventory.in_caches):
                if plain_name(name) in map(plain_name, (stored.name, *stored.aliases)):
                    self._admitted.add(stored.name)
            await self.refresh()
        return self.find(name)

    def keep(self, entry: Residence) -> None:
        """Call it before a load: the entry may have been retired and dropped while its request waited."""
        if entry not in self.entries:
            self.entries.append(entry)

    async def _scan(self) -> None:
        async with self._scanning:
            self._next_scan = None
            try:
                listings = await asyncio.to_thread(self.catalog.scan, set(self._admitted))
            except (SetupError, OSError, ValueError) as error:  # as when a drive is away for a moment
                log.warning("The list of models stays as it was: %s", error)
                return
            self._adopt(listings)
            self._on_change()

    def _adopt(self, listings: Sequence[Listing]) -> None:
        earlier = {entry.name: entry for entry in self.listed}
        listed = []
        for listing in listings:
            entry = earlier.get(listing.settings.name)
            if entry is None or _how_it_loads(entry.listing) != _how_it_loads(listing):
                entry = Residence(listing, listing.task)
            entry.listing = listing
            listed.append(entry)
        retired = [entry for entry in self.entries if entry not in listed and (entry.model or entry.loading)]
        for entry in set(self.entries) - set(listed):
            entry.is_retired = True
        self.entries = listed + retired
        self._by_name = {name: entry for entry in listed for name in entry.listing.settings.served_names}
        aliases = [
            (alias, entry.name) for entry in listed if (stored := entry.listing.stored) for alias in stored.aliases
        ]
        self._spellings = {}
        for spelling, name in (*((name, name) for name in self._by_name), *aliases):
            self._spellings.setdefault(plain_name(spelling), name)


def _how_it_loads(listing: Listing) -> object:
    return listing.settings.model_dump(exclude={"keep_alive"})
