"""The keys that clients may send, and who each of them makes a caller."""

import hashlib
import hmac
import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tokenloom.api.settings import ServerSettings
from tokenloom.errors import SetupError
from tokenloom.files import read_text

log = logging.getLogger(__name__)

_COMMENT = re.compile(r"\s+#")
_Entry = tuple[str, str, str]  # a key, its label, and where it was given


@dataclass(frozen=True)
class Caller:
    """Who has sent a request. The key itself goes no further than its digest."""

    owner: str = ""  # that digest; empty for whoever comes without a key
    label: str = ""  # for the log
    is_admin: bool = False


@dataclass(frozen=True)
class Keys:
    """All of a server's keys. With admin keys alone, everyone else may still do all but administer."""

    callers: tuple[Caller, ...] = ()

    @property
    def is_required(self) -> bool:
        return any(not each.is_admin for each in self.callers)

    def caller_for(self, offered: Iterable[str]) -> Caller | None:
        """None unless one of these is a key."""
        digests = [_digest(key) for key in offered]
        matches = [each for digest in digests for each in self.callers if hmac.compare_digest(digest, each.owner)]
        return matches[0] if matches else None


def read_keys(settings: ServerSettings) -> Keys:
    return Keys((*_admins(settings), *_users(settings)))


def reread_keys(settings: ServerSettings, earlier: Keys) -> Keys:
    """Users and admins go apart, so that a slip in one file keeps no key of the other alive. It is logged."""
    callers: list[Caller] = []
    for read, are_admins in ((_admins, True), (_users, False)):
        try:
            found = read(settings)
            if earlier.is_required and not are_admins and not found:
                raise SetupError("only a restart opens the server to everyone")
        except SetupError as error:
            log.error("The %s keys stay as they were: %s", "admins'" if are_admins else "API", error)
            found = [each for each in earlier.callers if each.is_admin == are_admins]
        callers += found
    return Keys(tuple(callers))


def _admins(settings: ServerSettings) -> list[Caller]:
    return _callers(
        [(key, "", "--admin-key") for key in settings.admin_key] + _read_file(settings.admin_key_file), True
    )


def _users(settings: ServerSettings) -> list[Caller]:
    filed = _read_file(settings.api_key_file)
    if settings.api_key_file is not None and not filed:
        raise SetupError(f"{settings.api_key_file} holds no key")
    return _callers([(key, "", "--api-key") for key in settings.api_key] + filed, False)


def _callers(entries: Sequence[_Entry], is_admin: bool) -> list[Caller]:
    """A key with no label of its own goes by its place, since any part of its digest would help to guess it."""
    callers = []
    for number, (key, label, source) in enumerate(entries, 1):
        if not re.fullmatch("[!-~]+", key.strip()):
            raise SetupError(f"{source}: an API key must be printable ASCII with no spaces, and cannot be empty")
        callers.append(Caller(_digest(key.strip()), label or f"{'admin' if is_admin else 'key'}-{number}", is_admin))
    return callers


def _read_file(file: str | None) -> list[_Entry]:
    """A key on each line, and after it perhaps `# its label`."""
    entries = []
    for number, line in enumerate([] if file is None else read_text(Path(file).expanduser()).split("\n"), 1):
        key, *label = _COMMENT.split(line.strip(), maxsplit=1)
        if key and not key.startswith("#"):
            entries.append((key, "".join(label).strip(), f"{file}, line {number}"))
    return entries


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()
