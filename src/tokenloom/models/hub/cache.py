"""The hub's cache as a whole: the models in it, and deleting one."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors

from tokenloom.models.file_names import PART, choose_gguf, gguf_models, projectors_for, quant_in
from tokenloom.models.hub.names import HubName


@dataclass(frozen=True)
class Candidate:
    """A snapshot or a GGUF file in the cache, which may or may not be a whole model."""

    name: str
    path: Path
    aliases: tuple[str, ...] = ()
    has_projector: bool = False


@dataclass(frozen=True)
class Removal:
    """What deleting a model would do. Nothing is deleted until `strategy.execute` is called."""

    paths: list[Path]
    strategy: hub.DeleteCacheStrategy


def candidates() -> Iterator[Candidate]:
    """Several may have one name. That of the main branch comes first, and then the newest."""
    for repository in _repositories(_scan()):
        for revision in _in_order(repository):
            yield Candidate(repository.repo_id, revision.snapshot_path)
            names = list(_files(revision))
            usual = choose_gguf(names, None)[:1]
            for first in gguf_models(names):
                yield Candidate(
                    f"{repository.repo_id}:{_tag(first, names)}",
                    revision.snapshot_path / first,
                    aliases=(repository.repo_id,) if [first] == usual else (),
                    has_projector=bool(projectors_for(first, names)),
                )


def repository_names() -> list[str]:
    """Of all the models' repositories, whole or not."""
    return [repository.repo_id for repository in _repositories(_scan())]


def plan_removal(name: HubName) -> Removal | None:
    """Of a repository, or of one of its GGUF models. None if the cache does not have that."""
    cache = _scan()
    found = next((each for each in _repositories(cache) if each.repo_id.lower() == name.repository.lower()), None)
    if cache is None or found is None:
        return None
    revisions = [each for each in found.revisions if name.revision in (None, each.commit_hash, *each.refs)]
    if not revisions:
        return None
    if name.quant or name.file:
        chosen = [file for revision in revisions for file in _gguf_files(revision, name)]
        if not chosen:
            return None
        others = [file for each in found.revisions for file in each.files if file not in chosen]
        names = [file.file_name for file in others]
        if gguf_models(names) or any(each.endswith(".safetensors") for each in names):
            return Removal(sorted(file.file_path for file in chosen), cache.delete_files(*chosen))
        revisions = list(found.revisions)  # it is the last model, so its mmproj file has no further use
    is_whole = len(revisions) == len(found.revisions)
    paths = [found.repo_path] if is_whole else sorted(each.snapshot_path for each in revisions)
    # A copy of a repository has the same commits, and must not go with it.
    alone = hub.HFCacheInfo(found.size_on_disk, frozenset([found]), frozenset(), [], cache.cache_dir)
    return Removal(paths, alone.delete_revisions(*(each.commit_hash for each in revisions)))


def _scan() -> hub.HFCacheInfo | None:
    try:
        return hub.scan_cache_dir(constants.HF_HUB_CACHE)
    except errors.CacheNotFound:
        return None


def _repositories(cache: hub.HFCacheInfo | None) -> list[hub.CachedRepoInfo]:
    models = [each for each in (cache.repos if cache else ()) if each.repo_type == "model"]
    return sorted(models, key=lambda each: each.repo_id.lower())


def _in_order(repository: hub.CachedRepoInfo) -> list[hub.CachedRevisionInfo]:
    return sorted(repository.revisions, key=lambda each: ("main" not in each.refs, -each.last_modified))


def _files(revision: hub.CachedRevisionInfo) -> dict[str, hub.CachedFileInfo]:
    return {file.file_path.relative_to(revision.snapshot_path).as_posix(): file for file in revision.files}


def _gguf_files(revision: hub.CachedRevisionInfo, name: HubName) -> list[hub.CachedFileInfo]:
    """Deleting takes an exact tag: F16 must not find BF16, as it may when a model is loaded."""
    files = _files(revision)
    wanted = str(name.quant).lower()
    firsts = [
        first
        for first in gguf_models(files)
        if first == name.file or wanted in (_tag(first, list(files)).lower(), _whole_name(first).lower())
    ]
    return [file for path, file in files.items() if PART.sub("", path) in {PART.sub("", first) for first in firsts}]


def _tag(first: str, names: list[str]) -> str:
    """What follows the colon: the quantization if that picks this file, and otherwise the file's name."""
    quant = quant_in(first)
    return quant if quant and first in choose_gguf(names, quant) else _whole_name(first)


def _whole_name(first: str) -> str:
    return PART.sub("", first.rpartition("/")[2])
