"""Tell kinds of object apart by the names of their classes, so that no library has to be imported."""

from __future__ import annotations

import itertools
import mmap
import pickle
import sys
from typing import Any

from nbsafe import introspect, origins
from nbsafe.introspect import instance_dict, is_a

# Their objects stand for a value that their `repr` spells out.
_VALUE_PACKAGES = frozenset({"datetime", "decimal", "fractions", "pathlib", "re", "uuid"})
# Each with the code that seeds one in place, so that all who hold it see that.
GENERATORS = {
    ("numpy.random._generator", "Generator"): "{it}.bit_generator.state = type({it}.bit_generator)({seed}).state",
    ("numpy.random.mtrand", "RandomState"): "{it}.seed({seed} % 2**32)",
    ("random", "Random"): "{it}.seed({seed})",
    ("torch._C", "Generator"): "{it}.manual_seed({seed})",
}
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


def of_the_process() -> dict[int, tuple[str, str]]:
    found = ((instance_dict(sys.modules.get(module)).get(name), module, name) for module, name in _OF_THE_PROCESS)
    return {id(value): (module, name) for value, module, name in found if value is not None}


def lineage(cls: type) -> list[tuple[str, str]]:
    return [(str(introspect.module_name(base)), introspect.short_name(base)) for base in introspect.mro(cls)]


def belongs_to_multiprocessing(cls: type) -> bool:
    """Locks, queues, connections and shared values: they pickle only while a child is started, and for it alone."""
    if any(name == "BaseManager" for _, name in lineage(cls)):  # only its proxies pickle
        return False
    return (
        any(
            module.partition(".")[0] in ("multiprocessing", "multiprocess")
            and module.rpartition(".")[2] in ("synchronize", "queues", "connection", "sharedctypes", "heap", "managers")
            for module, _ in lineage(cls)
        )
        or introspect.short_name(cls) == "AuthenticationString"
    )


def is_a_value(obj: object) -> bool:
    if introspect.is_definition(obj):
        return False
    package = introspect.package_name(obj)
    if package == "numpy":
        np = sys.modules["numpy"]
        return is_a(obj, (np.number, np.bool_, np.character, np.datetime64, np.dtype, np.ufunc))
    is_torchs = package == "torch" and introspect.short_name(obj) in ("dtype", "device")
    return is_torchs or package in _VALUE_PACKAGES or type(obj) is slice


def is_private_cache(owner: object, name: object) -> bool:
    """Libraries fill these as the notebook merely reads their objects."""
    return str(name).startswith("_") and "cache" in str(name) and not origins.is_users_code(type(owner))


def is_stand_in(cls: type) -> bool:
    """For what `per_worker` returns, whose every attribute would make the real object."""
    return ("nbsafe.tools.per_worker", "StandIn") in lineage(cls)


def views_a_mapping(array: Any) -> bool:
    """Whether an array's memory is that of an `mmap`."""
    plain = sys.modules["numpy"].ndarray
    while is_a(array, plain) or type(array) is memoryview:
        array = array.obj if type(array) is memoryview else plain.base.__get__(array)
    return is_a(array, mmap.mmap)


def seeding_code(obj: object) -> str | None:
    """None unless it is a random generator with a state."""
    if not any(introspect.package_name(base) in ("numpy", "random", "torch") for base in introspect.mro(type(obj))):
        return None
    names = lineage(type(obj))
    return None if ("random", "SystemRandom") in names else next(filter(None, map(GENERATORS.get, names)), None)


def is_generator(obj: object) -> bool:
    return seeding_code(obj) is not None


def generator_state(generator: Any) -> int:
    """A number that changes with every draw."""
    if ("random", "Random") in (names := lineage(type(generator))):
        return hash(sys.modules["random"].Random.getstate(generator))
    if ("torch._C", "Generator") in names:
        return hash(generator.get_state().numpy().tobytes())
    is_legacy = ("numpy.random.mtrand", "RandomState") in names
    return hash(pickle.dumps(generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state))


def starts_with_text(value: Any) -> bool:
    """Whether a value is a string, or a builtin container with one among its first items."""
    if not is_a(value, dict) and not introspect.is_exactly(value, list, tuple, set, frozenset):
        return type(value) is str
    first = list(itertools.islice(dict.items(value) if is_a(value, dict) else value, 2))
    return any(type(part) is str for item in first for part in (item if type(item) is tuple else (item,)))
