"""`@nbsafe.cache`: `functools.cache` with one store for the notebook, every worker and every epoch."""

from __future__ import annotations

import dataclasses
import enum
import functools
import hashlib
import multiprocessing
import operator
import os
import pickle
import sys
import types
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np

from nbsafe.base import introspect, origins
from nbsafe.base.introspect import is_function, is_tensor
from nbsafe.base.origins import notebook
from nbsafe.base.reporting import say
from nbsafe.graph import kinds
from nbsafe.tools.cache_store import Store
from nbsafe.tools.items import ItemPickler
from nbsafe.transport import blocks, identities
from nbsafe.workers import memory

_STORES = "nbsafe_caches"


class CacheInfo(NamedTuple):
    """The figures of all processes together. `maxsize` is None, since the limit is in bytes."""

    hits: int
    misses: int
    maxsize: None
    currsize: int
    gb: float
    max_gb: float


def cache(function: Callable[..., Any] | None = None, /, *, max_gb: float | None = None) -> Any:
    """Remember a function's results, for the notebook and all workers. Each caller gets its own copy of a result.

    Write `@nbsafe.cache`, or `@nbsafe.cache(max_gb=4)`. By default it takes at most a quarter of the free memory.
    """
    if max_gb is not None and not max_gb > 0:
        raise ValueError(f"max_gb must be above 0, not {max_gb}.")
    if function is None:
        return functools.partial(cache, max_gb=max_gb)
    if not callable(function):
        raise TypeError("nbsafe.cache goes above a function. For a limit, write @nbsafe.cache(max_gb=4).")
    return CachedFunction(function, int(min(max_gb * 1e9, sys.maxsize)) if max_gb else memory.available() // 4)


class CachedFunction:
    """A function or method with its store."""

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], capacity: int) -> None:
        functools.update_wrapper(self, function, updated=())
        self._store, self._name_in_script = Store(capacity), _name_in_a_script(function)
        if self._name_in_script:
            _stores_of_this_process()[self._name_in_script] = self._store

    def __set_name__(self, owner: type, name: str) -> None:
        identities.owners.add(owner)
        if self._name_in_script and owner.__weakrefoffset__:
            ForkingPickler.register(owner, lambda obj: identities.carried_by(obj, obj.__reduce_ex__(4)))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        identities.owners.add(type(instance))  # A worker's copy of a class is made without `__set_name__`.
        return types.MethodType(self, instance)

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        __tracebackhide__ = True
        store = self._current_store()
        key = hashlib.blake2b(ascii(_spelled((args, sorted(options.items())))).encode(), digest_size=16).digest()
        if (pickled := store.get(key)) is None:
            pickled = self._pickled(self.__wrapped__(*args, **options))
            if store.put(key, pickled):
                _, _, entries, size = store.figures()
                say(
                    f"the cache of {self._name} is full, with {entries:,} results in {size / 1e9:.2g} GB. "
                    "It keeps those, and computes the others each time. For more room: @nbsafe.cache(max_gb=...)"
                )
        return pickle.loads(pickled)

    def cache_info(self) -> CacheInfo:
        hits, misses, entries, size = (store := self._current_store()).figures()
        return CacheInfo(hits, misses, None, entries, size / 1e9, store.capacity / 1e9)

    def cache_clear(self) -> None:
        self._current_store().clear()

    @property
    def _name(self) -> str:
        return str(vars(self).get("__qualname__", "a function"))

    def _current_store(self) -> Store:
        """Return the store. A script's spawned worker has imported the function anew, and takes its parent's."""
        if self._name_in_script:
            self._store = _stores_of_this_process().setdefault(self._name_in_script, self._store)
        return self._store

    def _pickled(self, result: object) -> bytes:
        pickler = ItemPickler(_reduce_by_name)
        try:
            pickler.add(result)
        except (TypeError, AttributeError, pickle.PicklingError) as error:
            raise TypeError(
                f"nbsafe.cache cannot keep what {self._name} returned, since it cannot be pickled: {error}"
            ) from None
        return pickler.output.getvalue()

    def reduce_for_workers(self) -> tuple[Any, ...]:
        return object.__new__, (CachedFunction,), vars(self) | {"_store": self._current_store(), "_name_in_script": ""}

    def reduce_for_a_message(self) -> tuple[Any, ...]:
        """A process that is running already cannot be given the store, and gets an empty one."""
        return _with_a_new_store, (self._store.capacity,), {k: v for k, v in vars(self).items() if k.startswith("__")}

    def __reduce__(self) -> str | tuple[Any, ...]:
        home: Any = sys.modules.get(vars(self).get("__module__", ""))
        if functools.reduce(introspect.attribute, self._name.split("."), home) is self:
            return str(self._name)
        return self.reduce_for_workers() if blocks.is_starting_a_process() else self.reduce_for_a_message()


def _with_a_new_store(capacity: int) -> CachedFunction:
    made = object.__new__(CachedFunction)
    vars(made).update(_store=Store(capacity), _name_in_script="")
    return made


def _name_in_a_script(function: Any) -> str:
    """Return the name by which a script's workers know a function again. In a notebook, nbsafe sends the store."""
    if notebook.namespace or not is_function(function) or "<" in function.__qualname__:
        return ""
    module = "__main__" if function.__module__ == "__mp_main__" else function.__module__
    return f"{module}.{function.__qualname__}:{function.__code__.co_firstlineno}"


def _stores_of_this_process() -> dict[str, Store]:
    """multiprocessing hands a process's `_config` to each process that it starts."""
    process: Any = multiprocessing.current_process()
    return process._config.setdefault(_STORES, {})  # type: ignore[no-any-return]


def _reduce_by_name(definition: Any) -> Any:
    """A marked class claims its sidecar as its module, which a worker with a copy of the class has not imported."""
    name = introspect.qualified_name(definition)
    return (_notebooks_own, (name,)) if notebook.namespace and origins.is_notebook_code(definition) else NotImplemented


def _notebooks_own(name: str) -> Any:
    return operator.attrgetter(name)(sys.modules["__main__"])


def _spelled(value: Any) -> object:
    """Return what stands for an argument, in the same words in every process."""
    if introspect.is_scalar(value):
        return value
    if identities.has_cached_methods(type(value)):
        return _by_identity(value)
    if isinstance(value, enum.Enum):
        return type(value).__qualname__, _spelled(value.value)
    if isinstance(value, np.generic) and value.dtype.kind in "biuUS":  # A sampler may give `np.int64(7)` for 7.
        return value.item()
    if isinstance(value, (tuple, list)):
        return type(value).__qualname__, *map(_spelled, value)
    if isinstance(value, dict):
        return "dict", *map(_spelled, value.items())
    if isinstance(value, (set, frozenset)):
        return "set", *sorted(ascii(_spelled(each)) for each in value)
    if isinstance(value, os.PathLike):
        return "path", os.fspath(value)
    if kinds.is_a_value(value) or type(value) is range:
        return "value", repr(value)
    if is_tensor(value):
        return "tensor", str(value.dtype), _spelled(value.tolist())
    if isinstance(value, np.ndarray):
        content = _spelled(value.tolist()) if value.dtype.hasobject else hashlib.blake2b(value.tobytes()).digest()
        return "array", value.shape, str(value.dtype), content
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
        return type(value).__qualname__, _spelled(fields | introspect.instance_dict(value))
    return _by_identity(value)


def _by_identity(value: object) -> object:
    try:
        return "object", identities.of(value)
    except TypeError:
        raise TypeError(
            f"nbsafe.cache cannot tell one {type(value).__name__} from another. Pass an index, a name or a path."
        ) from None
