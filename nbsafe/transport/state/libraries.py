"""What cells, and the user's own modules, did to installed libraries."""

from __future__ import annotations

import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from nbsafe import introspect, origins
from nbsafe.introspect import MISSING, instance_dict, is_a, is_scalar
from nbsafe.origins import notebook
from nbsafe.transport.state import own_modules, places, registries
from nbsafe.transport.state.places import CONTAINERS, Edit, Place
from nbsafe.transport.state.sites import Item, Site, Sites

# These hold what belongs to one process, or is carried as a setting of the process.
_NEVER_CARRIED = (
    *("sys", "logging", "warnings", "threading", "asyncio", "atexit", "signal", "multiprocessing", "multiprocess"),
    *("concurrent", "typing", "dataclasses", "abc", "enum", "IPython", "ipykernel", "ipywidgets", "nbsafe", "__main__"),
)
_SETTERS_NOT_FOLLOWED = (
    *("torch.cuda", "torch.distributed", "torch.multiprocessing", "torch._dynamo", "torch.random", "torch.backends"),
    *("numpy", "pandas", "sklearn", "os", "random", "unittest", "matplotlib", "seaborn", "tqdm", "wandb", "mlflow"),
)
# These are carried as settings of the process, or change no sample.
_HARMLESS_NATIVE_SETTERS = ("setNumThreads", "setdefaulttimeout", "setrlimit", "setUseOpenCL", "setLogLevel")


@dataclass
class Watched:
    """The places that the notebook's text may have changed."""

    stores: dict[tuple[Place, Any], None] = field(default_factory=dict)
    mutated: dict[Place, None] = field(default_factory=dict)
    handed: dict[Place, None] = field(default_factory=dict)
    switches: dict[tuple[Place, str], None] = field(default_factory=dict)
    # Whether the callee is a setter, and the containers behind it.
    registries: dict[Place, tuple[bool, list[Place]]] = field(default_factory=dict)
    dispatchers: dict[Place, None] = field(default_factory=dict)
    plugin_calls: dict[Place, None] = field(default_factory=dict)
    # Setters written in C, whose effect cannot be seen from Python.
    native_setters: dict[Place, None] = field(default_factory=dict)
    in_own_modules: set[Place] = field(default_factory=set)
    imports_for_effect: list[str] = field(default_factory=list)
    _scans: dict[object, tuple[object, list[Edit]]] = field(default_factory=dict)

    def add_sites(self, sites: Sites, *, from_cells: bool) -> None:
        for root, root_sites in sites.by_root.items():
            meanings = sites.meanings(root) | (_live_meaning(root) if from_cells else set())
            for start in meanings:
                for site in root_sites:
                    place = places.resolve((*start, *site.chain[1:]))
                    if place is None or _is_under(place.module, _NEVER_CARRIED) or place[:2] == ("os", ("environ",)):
                        continue
                    if origins.is_own_module(place.module):
                        self._add_own(site, place) if from_cells else None
                    elif from_cells or site.action in ("store", "mutate", "register"):
                        self._add(site, place)

    def _add_own(self, site: Site, place: Place) -> None:
        if site.action == "store" and type(site.detail) is str:
            place /= site.detail
        elif site.action == "register" and place.steps[-1:] == ("register",):
            self.dispatchers[Place(place.module, place.steps[:-1])] = None
        if site.action in ("store", "mutate", "set") and not (site.action == "set" and len(place.steps) == 1):
            self.in_own_modules.update(Place(place.module, place.steps[:length]) for length in (1, 2))

    def _add(self, site: Site, place: Place) -> None:
        if place.steps[-1:] == ("__dict__",):
            site, place = Site("hand", ()), Place(place.module, place.steps[:-1])
        value = place.value()
        if site.action == "store":
            self.stores[place, site.detail] = None
        elif site.action == "mutate":
            self.mutated[place] = None
        elif site.action == "hand":
            if is_a(value, (type, types.ModuleType)):
                self.handed[place] = None
        else:
            is_setter = site.action == "set" and not _is_under(place.module, _SETTERS_NOT_FOLLOWED)
            if is_setter:
                self._add_setter(site, place, value)
            if is_setter or site.action == "register":
                self.dispatchers[Place(place.module, place.steps[:-1])] = None
                self.handed |= dict.fromkeys(registries.accessor_owners(place))
                was_setter = self.registries.get(place, (False, []))[0]
                self.registries[place] = is_setter or was_setter, registries.containers_behind(place)

    def _add_setter(self, site: Site, place: Place, value: object) -> None:
        name = str(place.steps[-1]) if place.steps else ""
        self.switches |= dict.fromkeys(registries.switches_behind(place))
        if len(place.steps) == 1 and _is_plugin_call(site, name, value):
            self.plugin_calls[place] = None
        is_native = type(value) is types.BuiltinFunctionType and name.startswith("set") and name != "setattr"
        if is_native and name not in _HARMLESS_NATIVE_SETTERS and not _is_under(place.module, ("torch",)):
            self.native_setters[place] = None

    def edits(self) -> Iterator[Edit]:
        """In the order to apply them: the broad first, and what a cell wrote in so many words last."""
        yield from (Edit("call", place) for place in self.plugin_calls)
        for callee, (is_setter, containers) in self.registries.items():
            sizes = [len(held) if is_a(held := place.value(), CONTAINERS) else 0 for place in containers]
            # A setter changes values and leaves sizes as they are, so its containers are read every time.
            yield from self._scan(
                callee, object() if is_setter else sizes, registries.registered_entries(containers, is_setter=is_setter)
            )
        for place in self.dispatchers:
            yield from registries.dispatch_entries(place)
        for place in self.handed:
            entries = introspect.own_entries(place.value())
            yield from self._scan((place,), list(map(id, entries.values())), _visible_state(place, entries))
        for place, name in self.switches:
            if (value := places.follow(place.value(), name)) is not MISSING and (
                places.is_plain(value) or introspect.is_definition(value)
            ):
                yield Edit("put", place, name, value)
        for place in self.mutated:
            yield from _contents(place)
        for place, key in sorted(self.stores, key=lambda store: len(store[0].steps)):
            yield from _stored(place, key)

    def _scan(self, key: object, signature: object, scan: Iterator[Edit]) -> list[Edit]:
        if key not in self._scans or self._scans[key][0] != signature:
            self._scans[key] = signature, list(scan)
        return self._scans[key][1]


def _is_under(module: str, packages: tuple[str, ...]) -> bool:
    return any(module == package or module.startswith(package + ".") for package in packages)


def _is_plugin_call(site: Site, name: str, function: object) -> bool:
    """As `register_heif_opener()`: it has no arguments to carry, and calling it again does no harm."""
    if not name.startswith("register") or site.detail or type(function) is not types.FunctionType:
        return False
    return function.__code__.co_argcount == len(function.__defaults__ or ())


def _live_meaning(name: str) -> set[tuple[Any, ...]]:
    """For a module or class that a name got in some way that the text does not show."""
    value = notebook.namespace.get(name)
    if is_a(value, types.ModuleType):
        return {(instance_dict(value).get("__name__", ""),)}
    if is_a(value, type) and not origins.is_notebook_code(value):
        return {(introspect.module_name(value), *introspect.qualified_name(value).split("."))}
    return set()


def _visible_state(place: Place, entries: Any) -> Iterator[Edit]:
    """For an object that was changed in some way that the text does not show: its switches, and the user's code."""
    for name, value in list(entries.items()):
        if type(name) is not str:
            continue
        if is_scalar(value):
            if not name.startswith("_"):
                yield Edit("put", place, name, value)
        elif places.holds(value, origins.is_users_code, 2) and not is_a(value, CONTAINERS):
            yield Edit("put", place, name, value, is_explicit=True)


def _contents(place: Place) -> Iterator[Edit]:
    value = place.value()
    if is_a(value, CONTAINERS):
        contents = dict(dict.items(value)) if is_a(value, dict) else list(value)
        yield Edit("refill", place, None, contents, is_explicit=True)
    elif place.steps and not is_a(value, (type, types.ModuleType)) and not is_scalar(value) and value is not MISSING:
        if introspect.package_name(value) in ("numpy", "torch"):
            yield Edit("put", Place(place.module, place.steps[:-1]), place.steps[-1], value, is_explicit=True)
        for name, held in instance_dict(value).items():
            if is_a(held, CONTAINERS):
                yield from _contents(place / name)
            elif is_scalar(held):
                yield Edit("put", place, name, held)


def _stored(place: Place, key: Any) -> Iterator[Edit]:
    owner = place.value()
    if owner is MISSING or is_scalar(owner):
        return
    if type(key) is Item and is_a(owner, list):
        yield from _contents(place)
        return
    try:
        value = places.read(owner, key)
    except Exception:  # a library's descriptor that cannot be read
        return
    yield Edit("drop", place, key) if value is MISSING else Edit("put", place, key, value, is_explicit=True)


class _Index:
    """Reads each cell once, and resolves the sites again when a cell has run or a module was imported."""

    def __init__(self) -> None:
        self._cells: list[origins.Cell] = []
        self._count = 0
        self._sites = Sites()
        self._key: object = None
        self.latest = Watched()

    def watched(self, own: list[str]) -> Watched:
        if self._cells is not notebook.cells:
            self._cells, self._count, self._sites = notebook.cells, 0, Sites()
        for cell in self._cells[self._count :]:
            self._sites.read(cell.tree)
        self._count = len(self._cells)
        imported = {chain[0] for chains in self._sites.imports.values() for chain in chains}
        sources = [own_modules.source_of(name) for name in sorted({*own, *filter(origins.is_own_module, imported)})]
        key = id(self._sites), self._count, len(sys.modules), list(map(id, sources))
        if key != self._key:
            watched = Watched()
            watched.add_sites(self._sites, from_cells=True)
            for source in sources:
                watched.add_sites(source.sites, from_cells=False)
            watched.imports_for_effect = [
                name
                for name in self._sites.bare_imports
                if (top := name.partition(".")[0]) not in self._sites.names_read
                and name in sys.modules
                and top not in (*sys.stdlib_module_names, *_NEVER_CARRIED, *notebook.sidecar_modules)
            ]
            self._key, self.latest = key, watched
        return self.latest


_index = _Index()
watched = _index.watched


def native_setters() -> list[Place]:
    """As of the latest payload."""
    return list(_index.latest.native_setters)
