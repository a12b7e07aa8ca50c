"""The random generators that a dataset can draw from: find them, seed them, and put them back."""

from __future__ import annotations

import functools
import hashlib
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from nbsafe.base import introspect, libraries
from nbsafe.base.introspect import instance_dict, is_a, name_of_module, package_of
from nbsafe.graph import kinds
from nbsafe.graph.walk import Reach

# numpy's older generator takes no larger seed, and OpenCV's only half of it.
_SEEDS = 1 << 32
# While a loader's worker runs, this is told of each object that `per_worker` makes, and of its place.
watch_inside: Callable[[object, str], None] | None = None


def in_reach(reach: Reach) -> dict[str, Any]:
    """Return the generator objects that a walk met, and those of the libraries that it met, by their paths.

    The three that torch seeds for each worker are not among them.
    """
    found = dict(_of_libraries(reach))
    for node in reach.nodes:
        if kinds.is_generator(node.obj):
            found[node.path + "'" * len(found) if node.path in found else node.path] = node.obj
    shared = kinds.of_the_process()
    return {path: generator for path, generator in found.items() if id(generator) not in shared}


def _of_libraries(reach: Reach) -> Iterator[tuple[str, Any]]:
    """Look in the modules that the objects come from, and in those of their packages that are named for chance."""
    homes = {name.rpartition(".")[0] for cls in _classes_in(reach) for name in kinds.lineage(cls)}
    homes.update(name_of_module(n.obj) for n in reach.nodes if is_a(n.obj, types.ModuleType))
    homes.update(introspect.module_name(n.obj) for n in reach.nodes if type(n.obj) is types.FunctionType)
    packages = {package_of(home) for home in homes} - libraries.FOUNDATIONS - libraries.NOT_WATCHED
    if not packages:
        return
    for home in sorted(homes | _named_for_chance(len(sys.modules))):
        if package_of(home) not in packages:
            continue
        for name, value in list(instance_dict(sys.modules.get(home)).items()):
            # It may be wrapped, or be a class's attribute.
            is_wrapper = "rng" in name.lower() or "rand" in name.lower() or is_a(value, type)
            inner = (introspect.class_dict(value) if is_a(value, type) else instance_dict(value)) if is_wrapper else {}
            for path, held in ((name, value), *((f"{name}.{key}", each) for key, each in list(inner.items()))):
                if type(held) is not types.FunctionType and kinds.is_generator(held):
                    yield f"{home}.{path}", held


def _classes_in(reach: Reach) -> Iterable[type]:
    classes = (node.obj if is_a(node.obj, type) else type(node.obj) for node in reach.nodes)
    return {id(cls): cls for cls in classes}.values()


@functools.lru_cache(maxsize=1)
def _named_for_chance(module_count: int) -> set[str]:
    return {name for name in list(sys.modules) if type(name) is str and name.endswith((".random", ".rng"))}


def shared() -> dict[str, Any]:
    """Return the generators behind `random.random`, `np.random.rand` and `torch.rand`."""
    import numpy as np

    return {"random": random, "numpy": np.random, "torch": sys.modules["torch"].default_generator}


def seed(generators: dict[str, Any], number: int) -> None:
    """Seed each generator in place. Its path makes its seed its own."""
    for path, generator in generators.items():
        seed_one(generator, mixed(number, path))
    seed_opencv(number)


def mixed(*parts: object) -> int:
    """Return a seed that follows from these numbers and strings, and is the same in every process."""
    return int.from_bytes(hashlib.blake2b(ascii(parts).encode(), digest_size=8).digest())


def seed_one(generator: Any, number: int) -> None:
    """Seed a generator in place, so that all who hold it see that."""
    if hasattr(generator, "manual_seed"):
        generator.manual_seed(number)
    elif hasattr(generator, "bit_generator") and not hasattr(generator, "seed"):
        # From numpy 2 on this includes the seed sequence, from which `spawn` makes further generators.
        generator.bit_generator.__setstate__(type(generator.bit_generator)(number).__getstate__())
    else:
        generator.seed(number % _SEEDS)


def seed_opencv(number: int) -> None:
    """Seed OpenCV's generator, whose state cannot be read."""
    if set_opencvs := instance_dict(sys.modules.get("cv2")).get("setRNGSeed"):
        set_opencvs(number % (_SEEDS // 2))


def keep(generators: Iterable[Any]) -> Callable[[], None]:
    """Return a function that puts these generators back as they are now."""
    saved: list[tuple[Callable[[Any], object], Any]] = []
    for generator in generators:
        if hasattr(generator, "getstate"):
            saved.append((generator.setstate, generator.getstate()))
        elif hasattr(generator, "get_state"):
            if type(state := generator.get_state()) is tuple:  # numpy takes a list back far sooner than its own array.
                state = state[0], state[1].tolist(), *state[2:]
            saved.append((generator.set_state, state))
        else:
            saved.append((generator.bit_generator.__setstate__, generator.bit_generator.__getstate__()))

    def put_back() -> None:
        for restore, state in saved:
            restore(state)

    return put_back
