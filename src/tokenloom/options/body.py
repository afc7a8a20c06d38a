"""A request's fields, with a record of which ones nobody read."""

from collections.abc import Iterable, Mapping, Sized
from typing import Any, TypeVar

from tokenloom import cancellation
from tokenloom.errors import RequestError

T = TypeVar("T")

_KINDS: dict[type, str] = {str: "a string", bool: "true or false", int: "an integer", list: "a list", dict: "an object"}


def is_unset(value: object) -> bool:
    return value is None or (isinstance(value, str | list | tuple) and not value)


def expect(value: object, kind: type[T], path: str) -> T:
    if not isinstance(value, kind):
        raise RequestError(f"{path} must be {_KINDS[kind]}", path)
    return value


class Body:
    """Reading a field marks it as used, so that the rest can be named as ignored."""

    __slots__ = ("_dropped", "_fields", "_inner", "_path", "_used")

    def __init__(self, fields: Mapping[str, Any], path: str = "") -> None:
        self._fields = fields
        self._path = path
        self._used: set[str] = set()
        self._inner: list[Body] = []
        self._dropped: list[str] = []

    @property
    def own_path(self) -> str:
        return self._path

    @property
    def names_asked_for(self) -> set[str]:
        """Whether or not the request has them."""
        return set(self._used)

    def path(self, name: str) -> str:
        return f"{self._path}.{name}" if self._path else name

    def raw(self, name: str) -> Any:
        self._used.add(name)
        return self._fields.get(name)

    def count(self, name: str, *kinds: type[Sized]) -> int:
        """The items in a field, or 0 if it is of another kind. This does not count as reading it."""
        value = self._fields.get(name)
        return len(value) if isinstance(value, kinds) else 0

    def has(self, name: str) -> bool:
        """Whether the field is there and not null, even if it is empty."""
        return self._fields.get(name) is not None

    def take(self, name: str) -> Any:
        """The field's value, or None if it is absent, null, "" or []."""
        value = self.raw(name)
        return None if is_unset(value) else value

    def optional(self, name: str, kind: type[T]) -> T | None:
        value = self.take(name)
        return None if value is None else expect(value, kind, self.path(name))

    def required(self, name: str, kind: type[T]) -> T:
        value = self.optional(name, kind)
        if value is None:
            raise RequestError(f"{self.path(name)} is required, and cannot be empty", self.path(name))
        return value

    def inner(self, name: str) -> "Body":
        """An object inside this one; an empty one if the field is unset."""
        return self._adopt(self.take(name) or {}, self.path(name))

    def each(self, name: str, lenient: bool = False) -> list["Body"]:
        """The objects in a list. If `lenient`, an item of another kind counts as an empty one."""
        items: list[Any] = [
            {} if lenient and not isinstance(item, dict) else item for item in self.optional(name, list) or []
        ]
        return [self._adopt(item, f"{self.path(name)}[{index}]") for index, item in enumerate(items)]

    def accept(self, names: Iterable[str]) -> None:
        """Passes over bookkeeping fields in silence."""
        self._used.update(names)

    def refuse(self, name: str, reason: str) -> None:
        if self.take(name):
            raise RequestError(f"{self.path(name)} is not supported: {reason}", self.path(name))

    def drop(self, name: str = "") -> None:
        """Names a field, or this whole object, as ignored."""
        self._dropped.append(self.path(name) if name else self._path)
        self._used.update([name] if name else self._fields)
        if not name:
            self._inner = []

    def ignored(self) -> list[str]:
        unread = [name for name, value in self._fields.items() if name not in self._used and not is_unset(value)]
        return [*map(self.path, unread), *self._dropped, *(name for body in self._inner for name in body.ignored())]

    def __bool__(self) -> bool:
        return bool(self._fields)

    def _adopt(self, value: object, path: str) -> "Body":
        cancellation.check()
        self._inner.append(Body(expect(value, dict, path), path))
        return self._inner[-1]
