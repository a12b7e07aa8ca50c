"""`nbsafe.frozen`: read-only data that the notebook and all workers share.

Python objects cannot be shared, since even reading one writes to it. So each item is pickled into one block of shared
memory, and is unpickled when it is asked for.
"""

from __future__ import annotations

import array
import bisect
import contextlib
import itertools
import numbers
import operator
import pickle
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np

from nbsafe.base.findings import NbSafeError
from nbsafe.base.introspect import instance_dict
from nbsafe.base.reporting import reporter, without_own_frames
from nbsafe.tools.items import ItemPickler
from nbsafe.transport import blocks
from nbsafe.transport.blocks import Block, SharedFile

# Less than this is simply copied to workers. A block takes open files, of which a process has few.
_SMALLEST_SHARED = 64 << 10
# The memory of larger pieces would stay with the process after packing.
_CHUNK = 64 << 10
_SECONDS_BEFORE_PROGRESS = 4.0


@without_own_frames
def frozen(data: Any) -> Any:
    """Return a read-only version of `data` that the notebook and all workers share, with no copy for each epoch.

    An array gives a read-only array. A list, a tuple or any other iterable gives a `Sequence`, and a dict a `Mapping`.
    Each access to those gives a new copy of the item.
    """
    if isinstance(data, Frozen):
        return data
    try:
        # A subclass's attributes, such as a mask or a unit, would be lost.
        has_attributes = any(type(value) is not bool for value in instance_dict(data).values())
        if (
            isinstance(data, np.ndarray)
            and (isinstance(data, np.memmap) or not has_attributes)
            and not data.dtype.hasobject
        ):
            return _frozen_array(data)
        if isinstance(data, Mapping):
            return FrozenMapping(_packed(data.keys()), _packed(data.values()), _index_of(data))
        if (
            isinstance(data, Iterable)
            and not isinstance(data, (str, bytes, bytearray))
            and not hasattr(data, "__array__")
        ):
            return _packed(data)
    except _NoRoom as error:
        raise NbSafeError(
            f"nbsafe.frozen has no room for this data ({error}).\nFix: free some memory or disk space."
        ) from None
    raise TypeError(
        f"nbsafe.frozen takes an array, a list, a dict or an iterable, not a {type(data).__name__}.{_advice(data)}"
    )


def _advice(data: Any) -> str:
    if hasattr(data, "columns"):
        return ' Pass its rows, as in nbsafe.frozen(df.to_dict("records")), or one column: df["label"].to_numpy().'
    if hasattr(data, "share_memory_"):
        return " Pass tensor.numpy(), or call tensor.share_memory_(), which also shares it."
    if hasattr(data, "mask") and isinstance(data, np.ndarray):
        return " Pass its .data and its .mask, one at a time."
    return " Pass its .tolist(), or an array of numbers." if hasattr(data, "__array__") else ""


class _NoRoom(Exception):
    pass


class _Writer:
    """Collects bytes in a block, or in `bytes` if they turn out to be few."""

    def __init__(self) -> None:
        self._first, self.size = b"", 0
        self._file: SharedFile | None = None

    def write(self, content: Any) -> None:
        self.size += memoryview(content).nbytes
        if self.size < _SMALLEST_SHARED:
            self._first += bytes(content)
            return
        try:
            self._file = self._file or SharedFile()
            with open(self._file.descriptor, "wb", closefd=False) as file:
                file.writelines([self._first, content])
        except OSError as error:
            raise _NoRoom(error.strerror) from None
        self._first = b""

    def write_array(self, rows: Any, dtype: Any) -> None:
        step = max(1, _CHUNK * len(rows) // max(1, rows.nbytes))
        for start in range(0, len(rows) if rows.nbytes else 0, step):
            self.write(np.ascontiguousarray(rows[start : start + step], dtype).reshape(-1).view(np.uint8))

    def finish(self) -> Block | bytes:
        return Block(self._file, self.size) if self._file else self._first


def _frozen_array(source: Any) -> Any:
    if isinstance(getattr(source.base, "base", source.base), Block):
        return source
    writer = _Writer()
    writer.write_array(np.atleast_1d(np.asarray(source)), source.dtype)
    content = writer.finish()
    cls = np.ndarray if isinstance(source, np.memmap) else type(source)
    return np.ndarray.__new__(
        cls, source.shape, source.dtype, np.asarray(content) if isinstance(content, Block) else content
    )


class _Progress(contextlib.ExitStack):
    """Shows a bar once packing has taken a while."""

    def __init__(self, items: object) -> None:
        super().__init__()
        self._total = len(items) if isinstance(items, Sized) else 0
        self._due = time.monotonic() + _SECONDS_BEFORE_PROGRESS
        self._show: Callable[[str, float], None] | None = None

    def note(self, count: int, size: int) -> None:
        if time.monotonic() > self._due:
            self._show = self._show or self.enter_context(reporter.progress())
            self._show(f"packed {count:,} items, {size / 1e6:,.0f} MB", count / self._total if self._total else 0)


def _packed(items: Iterable[Any]) -> FrozenSequence:
    """Pack items as they come, with where each one ends behind them all."""
    definitions: list[Any] = []
    places: dict[int, int] = {}
    # pickle takes this for a buffer, and so asks its loader for it. The loader hands it the list of definitions.
    slot = pickle.PickleBuffer(bytearray(1))

    def reduce_definition(definition: Any) -> Any:
        if id(definition) not in places:
            places[id(definition)] = len(definitions)
            definitions.append(definition)
        return operator.getitem, (slot, places[id(definition)])

    pickler = ItemPickler(reduce_definition, lambda buffer: buffer is not slot)
    writer, all_ends, ends = _Writer(), _Writer(), array.array("Q", [0])

    def hand_over() -> None:
        writer.write(pickler.output.getvalue())
        all_ends.write(ends)
        pickler.output.seek(0)
        pickler.output.truncate()
        del ends[:]

    with _Progress(items) as progress:
        for count, item in enumerate(items):
            try:
                end = pickler.add(item)
            except (TypeError, pickle.PicklingError) as error:
                raise TypeError(
                    f"nbsafe.frozen cannot pack item {count}, since workers could not be sent it: {error}"
                ) from None
            ends.append(writer.size + end)
            if end > _CHUNK:
                hand_over()
            if count < 1000 or not count % 100:
                progress.note(count, writer.size)
    hand_over()
    writer.write(bytes(-writer.size % 8))
    start, code = writer.size, "I" if writer.size < 1 << 32 else "Q"
    writer.write_array(np.frombuffer(_bytes_of(all_ends.finish()), "Q"), code)
    return FrozenSequence(writer.finish(), start, code, definitions)


def _bytes_of(content: Block | bytes) -> memoryview:
    return memoryview(content.buffer if isinstance(content, Block) else content)


class Frozen:
    """What a frozen sequence and a frozen mapping have in common."""

    _parts: tuple[Any, ...]

    def reduce_for_workers(self) -> tuple[Any, ...]:
        return type(self), self._parts

    def reduce_for_a_message(self) -> tuple[Any, ...]:
        """Reduce it to a plain list or dict, which loads without nbsafe."""
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        return self.reduce_for_workers() if blocks.is_starting_a_process() else self.reduce_for_a_message()

    def __copy__(self) -> Frozen:
        return self

    def __setitem__(self, key: object, value: object) -> None:
        raise TypeError("This data is frozen. Change the original, and call nbsafe.frozen again.")


class FrozenSequence(Frozen, Sequence[Any]):
    """A read-only list. A slice of it is a plain list."""

    def __init__(self, content: Block | bytes, start: int, code: Any, definitions: list[Any]) -> None:
        """From `start` on, `content` has where each item ends, as numbers of the type `code`."""
        self._parts = content, start, code, definitions
        self._bytes = _bytes_of(content)
        bounds = self._bytes[start:].cast(code)
        self._starts, self._ends = bounds[:-1], bounds[1:]
        self._definitions = itertools.repeat(definitions) if definitions else None

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: Any) -> Any:
        try:
            pickled = self._bytes[self._starts[index] : self._ends[index]]
        except IndexError:
            raise IndexError(f"index {index} is out of range for {len(self):,} items") from None
        except TypeError:
            if type(index) is not slice:
                raise TypeError(f"an index must be an integer or a slice, not {type(index).__name__}") from None
            return [self[each] for each in range(len(self))[index]]
        if self._definitions is None:
            return pickle.loads(pickled)
        return pickle.loads(pickled, buffers=self._definitions)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, (list, tuple, FrozenSequence)):
            return NotImplemented
        return self is other or (len(self) == len(other) and all(map(operator.eq, self, other)))

    def __repr__(self) -> str:
        return f"<frozen list of {len(self):,} items, {len(self._bytes) / 1e6:,.1f} MB>"

    def reduce_for_a_message(self) -> tuple[Any, ...]:
        return list, (), None, iter(self)


def _stable_hash(key: Any) -> int | None:
    """Return a hash that is the same in every process, or None for a key of another type than these."""
    if isinstance(key, (str, bytes)):
        return zlib.crc32(key.encode(errors="surrogatepass") if isinstance(key, str) else key)
    if isinstance(key, (numbers.Number, np.bool_)):
        return hash(key) & 0xFFFFFFFF
    if isinstance(key, tuple) and None not in (parts := tuple(map(_stable_hash, key))):
        return hash(parts) & 0xFFFFFFFF
    return None


def _index_of(keys: Iterable[Any]) -> Any:
    """Return the keys' hashes in order, above the place of each. It is None if some key has no stable hash."""
    try:
        hashes = np.fromiter(map(_stable_hash, keys), np.uint32)
    except TypeError:
        return None
    order = np.argsort(hashes, kind="stable")
    return _frozen_array(np.stack([hashes[order], order.astype(np.uint32)]))


class FrozenMapping(Frozen, Mapping[Any, Any]):
    """A read-only dict, in the order of the original."""

    def __init__(self, keys: FrozenSequence, values: FrozenSequence, index: Any) -> None:
        self._parts, self._keys, self._values = (keys, values, index), keys, values
        self._index = None if index is None else (memoryview(index[0]), memoryview(index[1]))
        # Without an index, each process makes a table of the keys on first use.
        self._places: dict[Any, int] | None = None

    def _place_of(self, key: Any) -> int | None:
        if self._index is None or (wanted := _stable_hash(key)) is None:
            self._places = self._places or {each: place for place, each in enumerate(self._keys)}
            return self._places.get(key)
        hashes, places = self._index
        at = bisect.bisect_left(hashes, wanted)
        while at < len(hashes) and hashes[at] == wanted:
            if self._keys[places[at]] == key:
                return int(places[at])
            at += 1
        return None

    def __getitem__(self, key: Any) -> Any:
        if (place := self._place_of(key)) is None:
            raise KeyError(key)
        return self._values[place]

    def __contains__(self, key: object) -> bool:
        return self._place_of(key) is not None

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._keys)

    def __repr__(self) -> str:
        return f"<frozen dict of {len(self):,} items>"

    def reduce_for_a_message(self) -> tuple[Any, ...]:
        return dict, (), None, None, zip(self._keys, self._values, strict=True)
