"""Tell kinds of object apart by the names of their classes, so that no library has to be imported."""

from __future__ import annotations

import re
import sys
import types
import zlib
from collections.abc import Mapping
from typing import Any, TypeVar

from nbsafe.base import introspect, origins
from nbsafe.base.introspect import is_a
from nbsafe.graph import memory

_Entry = TypeVar("_Entry")
# `multiprocess` is the copy of multiprocessing that Hugging Face's datasets uses.
_MULTIPROCESSING = re.compile(
    r"multiprocess(ing)?\.(.*\.)?((synchronize|queues|connection|sharedctypes|heap|managers)\.|AuthenticationString)"
    r"|nbsafe\.(transport\.blocks|tools\.cache_store)\."
)
# Their objects stand for a value that their `repr` spells out.
_VALUE_PACKAGES = frozenset({"datetime", "decimal", "fractions", "pathlib", "re", "uuid"})
_GENERATORS = frozenset(
    {"numpy.random._generator.Generator", "numpy.random.mtrand.RandomState", "random.Random", "torch._C.Generator"}
)
# Copying one of these would cut it off from the process that it belongs to. A copy of the generator
# behind `from random import random`, for one, is not seeded for each worker.
_OF_THE_PROCESS = (
    ("sys", "stdout"),
    ("sys", "stderr"),
    ("sys", "__stdout__"),
    ("sys", "__stderr__"),
    ("sys", "modules"),
    ("os", "environ"),
    ("random", "_inst"),
    ("numpy.random.mtrand", "_rand"),
    ("torch", "default_generator"),
)


def of_the_process(cls: type = object) -> dict[int, tuple[str, str]]:
    """Return the module and name of each such object that every process has one of, by its id."""
    found = ((getattr(sys.modules.get(module), name, None), module, name) for module, name in _OF_THE_PROCESS)
    return {id(value): (module, name) for value, module, name in found if cls is object or cls is type(value)}


@introspect.once_for_each_class
def lineage(cls: type) -> list[str]:
    """Return the full names of a class and of its bases, such as "numpy.ndarray"."""
    return [f"{introspect.module_name(base)}.{introspect.short_name(base)}" for base in introspect.mro(cls)]


def is_from(cls: type, *prefixes: str) -> bool:
    """Whether the full name of a class, or of one of its bases, begins in one of these ways."""
    return any(name.startswith(prefixes) for name in lineage(cls))


def look_up(cls: type, table: Mapping[str, _Entry]) -> _Entry | None:
    """Return a table's entry for the class, or for the nearest of its bases that has one."""
    return next(filter(None, map(table.get, lineage(cls))), None)


def belongs_to_multiprocessing(cls: type) -> bool:
    """Whether it is a lock, queue, connection or shared value, which pickles only while a child is started."""
    names = lineage(cls)
    # Of a manager, only the proxies pickle.
    return any(map(_MULTIPROCESSING.match, names)) and not any(name.endswith(".BaseManager") for name in names)


def is_from_a_script(function: types.FunctionType) -> bool:
    """Whether a file that ran as `__main__` defined it. IPython takes that name away when `%run` ends."""
    is_generated = function.__code__.co_filename.startswith("<")
    return function.__globals__.get("__name__", "__main__") == "__main__" and not is_generated


def is_a_value(obj: object) -> bool:
    """Whether its `repr` tells all about it."""
    if introspect.is_definition(obj):
        return False
    package = introspect.package_name(obj)
    if package == "numpy":
        np = sys.modules["numpy"]
        return is_a(obj, (np.number, np.bool_, np.character, np.datetime64, np.dtype, np.ufunc))
    is_torchs = package == "torch" and introspect.short_name(obj) in ("dtype", "device")
    return is_torchs or package in _VALUE_PACKAGES or type(obj) is slice


def is_private_cache(owner: object, name: object) -> bool:
    """Whether an attribute is one that a library fills as the notebook merely reads its objects."""
    return type(name) is str and "cache" in name and name[0] == "_" and not origins.is_users_code(type(owner))


def is_stand_in(cls: type) -> bool:
    """Whether it is the class of what `per_worker` returns, whose every attribute would make the real object."""
    return "nbsafe.tools.per_worker.StandIn" in lineage(cls)


def views_a_mapping(array: Any) -> bool:
    """Whether an array's memory is that of an `mmap`."""
    return memory.mapping_under(array)[0] is not None


def is_generator(obj: object) -> bool:
    """Whether it is a random generator that has a state."""
    names = lineage(type(obj))
    return not _GENERATORS.isdisjoint(names) and "random.SystemRandom" not in names


def generator_state(generator: Any) -> int:
    """Return a number that changes with every draw, and is the same in every process."""
    if "random.Random" in (names := lineage(type(generator))):
        return hash(sys.modules["random"].Random.getstate(generator)[1])
    if "torch._C.Generator" in names:
        return zlib.crc32(generator.get_state().numpy())
    is_legacy = "numpy.random.mtrand.RandomState" in names
    state = generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state
    # `spawn` draws nothing, and only counts.
    spawned = 0 if is_legacy else getattr(generator.bit_generator._seed_seq, "n_children_spawned", 0)
    numbers: list[Any] = [*state.pop("state").values(), *state.values(), spawned]
    return hash(
        tuple(zlib.crc32(each) if hasattr(each, "tobytes") else each for each in numbers if type(each) is not str)
    )
