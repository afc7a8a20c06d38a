"""Copies of a logits processor's state."""

import io
import pickle
from collections.abc import Sequence
from typing import Any

_MOST_BYTES = 1 << 24  # more is a model of its own, and copying that would cost more than it saves


class _BoundedBuffer(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _MOST_BYTES:
            raise OverflowError
        return super().write(data)


def copy_of(value: Any, shared: Sequence[object]) -> Any:
    """A copy that has nothing in common with `value` but what is `shared`. It raises if there can be none.

    It goes through pickle, in memory. `copy.deepcopy` would pass closures on as they are, and with them their state.
    """
    places = {id(part): place for place, part in enumerate(shared)}

    class Pickler(pickle.Pickler):
        def persistent_id(self, obj: Any) -> int | None:
            return places.get(id(obj))

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, pid: Any) -> object:
            return shared[pid]

    buffer = _BoundedBuffer()
    Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(value)
    buffer.seek(0)
    return Unpickler(buffer).load()
