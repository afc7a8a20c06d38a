"""The keys that clients may send, and who each of them makes a caller."""

import hashlib
import hmac
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tokenloom.api.settings import ServerSettings
from tokenloom.errors import SetupError
from tokenloom.files import read_text

_COMMENT = re.compile(r"\s+#")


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
    is_required: bool = False

    def caller_for(self, offered: Iterable[str]) -> Caller | None:
        """None unless one of these is a key."""
        digests = [_digest(key) for key in offered]
        matches = [each for digest in digests for each in self.callers if hmac.compare_digest(digest, each.owner)]
        return matches[0] if matches else None


def read_keys(settings: ServerSettings) -> Keys:
    admins = list(_callers(settings.admin_key, settings.admin_key_file, is_admin=True))
    users = list(_callers(settings.api_key, settings.api_key_file, is_admin=False))
    return Keys((*admins, *users), is_required=bool(users))


def _callers(given: Sequence[str], file: str | None, is_admin: bool) -> Iterator[Caller]:
    """A key with no label of its own goes by its place, since any part of its digest would help to guess it."""
    labelled = [(key.strip(), "") for key in given] + ([] if file is None else _read_file(file))
    for number, (key, label) in enumerate(labelled, 1):
        if not (key and key.isascii() and key.isprintable() and " " not in key):
            raise SetupError("an API key must be printable ASCII with no spaces, and cannot be empty")
        yield Caller(_digest(key), label or f"{'admin' if is_admin else 'key'}-{number}", is_admin)


def _read_file(file: str) -> list[tuple[str, str]]:
    """A key on each line, and after it perhaps `# its label`."""
    lines = [line.strip() for line in read_text(Path(file).expanduser()).split("\n")]
    parts = [_COMMENT.split(line, maxsplit=1) for line in lines if line and not line.startswith("#")]
    if not parts:
        raise SetupError(f"{file} holds no key")
    return [(key, "".join(label).strip()) for key, *label in parts]


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()
