"""Works out which of a repository's files make up a model, and gets those that the cache lacks."""

import glob
import logging
import shutil
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils.tqdm import disable_progress_bars, tqdm

from tokenloom.errors import SetupError, TooLargeError
from tokenloom.files import read_json
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.file_names import PART, all_parts, choose_gguf, gguf_models, projectors_for
from tokenloom.models.folder import INDEX, SMALL_FILES, list_tensors, read_folder, weight_names
from tokenloom.models.hub.errors import NotOnHubError, hub_errors, other_branches
from tokenloom.models.hub.names import HubName
from tokenloom.models.hub.progress import DownloadProgress, watched
from tokenloom.models.hub.remote_file import RemoteFile
from tokenloom.models.weight_file import WeightFile

log = logging.getLogger(__name__)

Listing = Mapping[str, int]  # each file's size
Check = Callable[[Checkpoint], None]  # it raises for a model that cannot be run, and reads no weights

_HEADERS_READ_AT_ONCE = 8
_TIMEOUT_SECONDS = 15


class HubModel:
    """Its methods return a folder, or the first of a model's GGUF files. `shown` is the name as the user gave it."""

    def __init__(
        self, shown: str, name: HubName, accepts_mtp: bool = False, progress: DownloadProgress | None = None
    ) -> None:
        self._progress = progress  # in place of the client's own bars
        self._shown = shown
        self._name = name
        self._accepts_mtp = accepts_mtp

    def cached(self) -> Path | None:
        """The model, if the cache is known to have all of it. It never goes to the network."""
        snapshot = self._snapshot()
        if snapshot is None:
            return None
        try:
            tree = hub.get_cached_repo_tree(self._name.repository, revision=snapshot.name)
        except errors.CachedRepoTreeNotFoundError:
            # Some libraries fetch files one by one, and leave no list of them.
            path = self._usable(snapshot, _files_in(snapshot))
            return path if path and (path.is_file() or _has_optional_files(path)) else None
        names = [file.path for file in tree]
        path = self._usable(snapshot, names)
        return path if path and (path.is_file() or _are_in(snapshot, self._small_files(names))) else None

    def check_exists(self) -> None:
        """Asks the hub about the repository, and downloads nothing."""
        with hub_errors(self._shown, self._name):
            self._listing()

    def update(self, check: Check) -> Path:
        """Gets the newest commit, with the mmproj file of a GGUF model."""
        with hub_errors(self._shown, self._name):
            path = self._download(check)
        if path.is_file():
            self.projectors(path)
        return path

    def download(self, check: Check) -> Path:
        """Completes what the cache has. If the hub is out of reach, a model that can run without it does."""
        snapshot = self._snapshot()
        usable = self._usable(snapshot, _files_in(snapshot)) if snapshot else None
        if snapshot and usable and usable.is_dir():  # its weights are not worth fetching again for a newer commit
            self._name = replace(self._name, revision=snapshot.name)
        try:
            with hub_errors(self._shown, self._name):
                return self._download(check)
        except SetupError as error:
            if snapshot and usable is None and isinstance(error, NotOnHubError):
                usable = self._from_earlier_commit(snapshot)
            if usable is None or not (usable.is_dir() or isinstance(error, NotOnHubError)):
                raise
            log.warning("Using %s, which may not be all that the hub has. %s", usable, error)
            return usable

    def projectors(self, model: Path) -> list[Path]:
        """The mmproj files of this GGUF file's commit that the cache has. If it has none, the likeliest is fetched."""
        snapshot = next(folder for folder in model.parents if folder.parent.name == "snapshots")
        if present := projectors_for(model.name, _files_in(snapshot)):
            return [snapshot / name for name in present]
        try:
            tree = hub.get_cached_repo_tree(self._name.repository, revision=snapshot.name)
        except errors.CachedRepoTreeNotFoundError:
            return []
        listing = {file.path: file.size for file in tree}
        self._name = replace(self._name, revision=snapshot.name)
        with hub_errors(self._shown, self._name):
            return [self._fetch([name], listing) / name for name in projectors_for(model.name, listing)[:1]]

    def some_files(self, wanted: list[str]) -> Path:
        """The folder, with the files that fit these patterns. It is the cache's as it is if the hub is out of reach."""
        with hub_errors(self._shown, self._name), disable_progress_bars():
            patterns = [glob.escape(self._name.folder) + pattern for pattern in wanted]
            snapshot = hub.snapshot_download(
                self._name.repository, revision=self._name.revision, allow_patterns=patterns
            )
        return Path(snapshot, self._name.folder)

    def _listing(self) -> Listing:
        # This request fails at once where there is no network. The next would try again for half a minute.
        info = hub.model_info(self._name.repository, revision=self._name.revision, timeout=_TIMEOUT_SECONDS)
        entries = hub.list_repo_tree(self._name.repository, recursive=True, revision=info.sha)
        return {entry.path: entry.size for entry in entries if isinstance(entry, hub.RepoFile)}

    def _download(self, check: Check) -> Path:
        listing = self._listing()
        return (self._download_gguf if self._is_gguf(listing) else self._download_folder)(listing, check)

    def _snapshot(self) -> Path | None:
        name = self._name
        try:
            # No pattern, since it is the files themselves that say which others are needed.
            with hub_errors(self._shown, name):
                return Path(
                    hub.snapshot_download(
                        name.repository, revision=name.revision, allow_patterns=[], local_files_only=True
                    )
                )
        except NotOnHubError:
            return None

    def _from_earlier_commit(self, snapshot: Path) -> Path | None:
        """Fetching any file moves the cache on to the newest commit, which leaves what it had behind."""
        refs = {ref.read_text() for ref in (snapshot.parents[1] / "refs").rglob("*") if ref.is_file()}
        if self._name.revision or len(refs) > 1:  # it could be of another branch
            return None
        earlier = sorted(snapshot.parent.iterdir(), key=lambda folder: -folder.stat().st_mtime)
        return next(filter(None, (self._usable(folder, _files_in(folder)) for folder in earlier)), None)

    def _inside(self, names: Iterable[str]) -> list[str]:
        return [name.removeprefix(self._name.folder) for name in names if name.startswith(self._name.folder)]

    def _is_gguf(self, names: Iterable[str]) -> bool:
        inside = self._inside(names)
        has_folder = "config.json" in inside and weight_names(inside, {})
        return bool(
            self._name.quant or self._name.file or (not has_folder and any(n.endswith(".gguf") for n in inside))
        )

    def _gguf_copies(self, names: Iterable[str]) -> list[list[str]]:
        """The files of each copy of the model."""
        if self._name.file:
            return [all_parts(self._name.file)] if self._name.file in names else []
        firsts = choose_gguf(self._inside(names), self._name.quant, self._accepts_mtp)
        return [all_parts(self._name.folder + first) for first in firsts]

    def _small_files(self, names: Iterable[str]) -> list[str]:
        wanted = (name for name in self._inside(names) if any(fnmatchcase(name, each) for each in SMALL_FILES))
        return [self._name.folder + name for name in wanted]

    def _weights(self, snapshot: Path, names: Iterable[str]) -> list[str]:
        index = read_json(snapshot / self._name.folder / INDEX)
        return [self._name.folder + name for name in weight_names(self._inside(names), index)]

    def _usable(self, snapshot: Path, names: list[str]) -> Path | None:
        """The model among these files, if the snapshot has those without which it cannot run."""
        if self._is_gguf(names):
            return next((snapshot / parts[0] for parts in self._gguf_copies(names) if _are_in(snapshot, parts)), None)
        folder, weights = snapshot / self._name.folder, self._weights(snapshot, names)
        is_there = weights and _are_in(snapshot, weights) and _are_in(folder, ["config.json", "tokenizer.json"])
        return folder if is_there else None

    def _download_gguf(self, listing: Listing, check: Check) -> Path:
        from tokenloom.models.gguf import read_gguf

        copies = [parts for parts in self._gguf_copies(listing) if listing.keys() >= set(parts)]
        if not copies:
            wanted = self._name.file or self._name.quant or "a model"
            offered = ", ".join(dict.fromkeys(PART.sub("", name) for name in gguf_models(listing)))
            hint = f"; it has: {offered[:600]}" if offered else other_branches(self._name)
            raise SetupError(f"{self._name.repository} has no GGUF file for {wanted}{hint}")
        parts = copies[0]
        try:
            self._check(check, lambda: read_gguf(self._shown, self._remote(parts, listing)))
        except TooLargeError as error:
            raise SetupError(f"{error}{_smaller_gguf(listing, parts, error.room)}") from None
        return self._fetch(parts, listing) / parts[0]

    def _download_folder(self, listing: Listing, check: Check) -> Path:
        inside = self._inside(listing)
        if "config.json" not in inside or not weight_names(inside, {}):
            folders = [name.removesuffix("/config.json") for name in listing if name.endswith("/config.json")]
            page = f"hf.co/{self._name.repository}/tree/{self._name.revision or 'main'}"
            hint = f"; it has one in {page}/{min(folders)}" if folders else other_branches(self._name)
            raise SetupError(f"{self._shown} has no model in safetensors or GGUF, and pickles are never opened{hint}")
        snapshot = self._fetch(self._small_files(listing), listing)
        weights = self._weights(snapshot, listing)
        if missing := [name for name in weights if name not in listing]:
            raise SetupError(f"{self._shown} is incomplete: it has no {missing[0]}")

        def read_headers() -> Checkpoint:
            files = self._remote(weights, listing)
            with ThreadPoolExecutor(_HEADERS_READ_AT_ONCE) as threads:
                listed = dict(zip(files, threads.map(list_tensors, files), strict=True))
            return read_folder(self._shown, snapshot / self._name.folder, listed)

        if not _are_in(snapshot, weights):
            self._check(check, read_headers)
        return self._fetch(self._small_files(listing) + weights, listing) / self._name.folder

    def _remote(self, names: list[str], listing: Listing) -> list[WeightFile]:
        return [RemoteFile(self._name, name, listing[name]) for name in names]

    def _check(self, check: Check, read_headers: Callable[[], Checkpoint]) -> None:
        try:
            checkpoint = read_headers()
        except (SetupError, errors.GatedRepoError):
            raise
        except Exception as error:  # a mirror may not serve ranges. If it is worse, the download is going to say.
            log.info("%s cannot be checked before it is downloaded: %s", self._shown, error)
        else:
            check(checkpoint)

    def _fetch(self, names: list[str], listing: Listing) -> Path:
        name = self._name
        snapshot = self._snapshot()
        size = sum(listing[file] for file in names if snapshot is None or not (snapshot / file).exists())
        cache = Path(constants.HF_HUB_CACHE).expanduser()
        free = shutil.disk_usage(next(folder for folder in (cache, *cache.parents) if folder.exists())).free
        if size > free:
            raise SetupError(
                f"{self._shown} is {size / 1e9:.1f} GB, and {cache} has {free / 1e9:.1f} GB free; HF_HOME moves it"
            )
        is_long = size > 0 and any(file.endswith((".gguf", ".safetensors")) for file in names)
        title = PART.sub("", names[-1])
        patterns = [glob.escape(file) for file in names]

        def download(bars: type[tqdm] | None = None) -> str:
            return hub.snapshot_download(
                name.repository, revision=name.revision, allow_patterns=patterns, tqdm_class=bars
            )

        if not is_long:
            with disable_progress_bars():
                return Path(download())
        log.info("Downloading %s from %s, %.1f GB", title, name.repository, size / 1e9)
        return Path(watched(download, title, size, self._progress))


def _files_in(snapshot: Path) -> list[str]:
    return [file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*") if file.is_file()]


def _are_in(folder: Path, names: Iterable[str]) -> bool:
    return all((folder / name).exists() for name in names)


def _has_optional_files(folder: Path) -> bool:
    if (folder / "modules.json").exists():  # sentence-transformers has fetched it, and needs the same files
        return any(folder.glob("*Pooling/config.json")) and _are_in(folder, ["tokenizer_config.json"])
    if "vision_config" in read_json(folder / "config.json") and not any(folder.glob("*processor_config.json")):
        return False
    has_template = any(folder.glob("chat_template.*")) or "chat_template" in read_json(folder / "tokenizer_config.json")
    return has_template and _are_in(folder, ["generation_config.json", "tokenizer_config.json"])


def _smaller_gguf(listing: Listing, refused: list[str], room: int) -> str:
    """The end of a sentence that names the largest file that would fit."""
    sizes = {first: sum(listing.get(part, 0) for part in all_parts(first)) for first in gguf_models(listing)}
    bound = min(room, sum(listing[part] for part in refused) - 1)
    fitting = [first for first, size in sizes.items() if size <= bound]
    if not fitting:
        return ""
    best = max(fitting, key=sizes.__getitem__)
    return f"; --hf-file {best} is {sizes[best] / 1e9:.1f} GB"
