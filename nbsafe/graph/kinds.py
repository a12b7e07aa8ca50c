"""Tell kinds of object apart by the names of their classes, so that no library has to be imported."""

from __future__ import annotations

import sys

from nbsafe import introspect
from nbsafe.introspect import instance_dict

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
    return (
        any(
            module.partition(".")[0] in ("multiprocessing", "multiprocess")
            and module.rpartition(".")[2] in ("synchronize", "queues", "connection", "sharedctypes", "heap", "managers")
            for module, _ in lineage(cls)
        )
        or introspect.short_name(cls) == "AuthenticationString"
    )
