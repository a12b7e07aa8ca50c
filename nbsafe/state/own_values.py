"""What the user's own modules hold in the kernel, as edits of the modules that a worker has imported."""

from __future__ import annotations

import enum
import functools
import io
import sys
import types
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from nbsafe import introspect, modules, origins
from nbsafe.graph import edges
from nbsafe.introspect import MISSING, class_attribute, class_dict, instance_dict, is_a
from nbsafe.state import own_modules, scope
from nbsafe.state.places import Edit, Item, Place, entries_of

# Python puts these into every module.
_OF_THE_IMPORT = frozenset({*dir(types.ModuleType("")), "__file__", "__path__", "__cached__", "__builtins__"})
_MADE_WITH_A_CLASS = ("_abc_impl", "_field_defaults")


def whole(name: str, wanted: Collection[str]) -> list[Edit]:
    """Return an edit for each name of a module that is copied.

    Plain values and modules come first, then definitions from files, and then the rest, whose loading may need those.
    A package holds all of its parts that the kernel imported. Only the `wanted` ones come along.
    """
    module = sys.modules[name]

    def is_sent(key: str, value: object) -> bool:
        if is_a(value, types.ModuleType) and origins.is_own_module(other := str(instance_dict(value).get("__name__"))):
            return other in wanted
        return key not in _OF_THE_IMPORT and not key.startswith(("__annotat", "__warningregistry"))

    def load_order(edit: Edit) -> int:
        (value,) = edit.value.values()
        if edges.is_plain(value) or is_a(value, types.ModuleType):
            return 0
        return 1 if introspect.is_definition(value) and not origins.is_notebook_code(value) else 2

    entries = list(vars(module).items())
    return sorted(
        (Edit("put", Place(name), {key: value}) for key, value in entries if is_sent(key, value)), key=load_order
    )


class Differences:
    """The edits that turn a fresh import of a module into the module as the kernel has it."""

    def __init__(self, name: str) -> None:
        self._module, self._source = sys.modules[name], own_modules.source_of(name)
        libraries = [modules.loaded(other) for other in self._source.imported if not origins.is_own_module(other)]
        self._library_globals = {id(value) for library in libraries for value in list(instance_dict(library).values())}
        # Each edit, with True if a fresh import would lack its value.
        self.edits: dict[Edit, bool] = {}
        self._add_all(Place(name), vars(self._module))
        if deleted := self._source.always_bound - vars(self._module).keys() - {"*"}:
            self.edits[Edit("drop", Place(name), sorted(deleted))] = False

    def _add_all(self, place: Place, entries: Mapping[str, Any]) -> None:
        for key, value in list(entries.items()):
            if is_a(value, type) and introspect.module_name(value) == place.module and value.__name__ == key:
                if not issubclass(value, enum.Enum):
                    self._add_all(place / key, class_dict(value))
            else:
                self._add(place, key, value)

    def _add(self, place: Place, key: str, value: Any) -> None:
        """Add what a worker needs for one global, or for one member of a class."""
        is_global = not place.steps
        # A `singledispatch` function keeps what was registered in a mapping proxy.
        registry = instance_dict(value).get("registry") if type(value) is types.FunctionType else None
        held = [value, *registry.values()] if type(registry) is types.MappingProxyType else [value]
        is_new = edges.holds(held, self._is_new_code) or (is_global and key not in self._source.bound)
        functions = introspect.functions_in(instance_dict(value).get("__wrapped__", value))
        if functions and (is_new or _is_a_filled_cache(value)):
            self.edits[Edit("put", place, {key: value})] = True
        # A function under another name than its own, as in `loader = read_png`, is a choice, and so counts as data.
        elif functions and (not is_global or functions[0].__name__ == key):
            self._add_old_function(place, key, value)
        elif (
            not key.startswith("__") and self._is_data(value) and (is_global or is_new or not _is_machinery(key, value))
        ):
            self.edits[Edit("put", place, {key: value})] = is_new

    def _add_old_function(self, place: Place, key: str, function: Any) -> None:
        """Add what is needed for a function that the import also makes. Of the file's own, that is only its data."""
        if self._is_from_the_file(function):
            self.edits |= dict.fromkeys(_held_by(function, place / key), False)
        # A decorator's wrapper around the file's code is made again by the import, and a class keeps its methods.
        elif not place.steps and not edges.holds(function, self._is_from_the_file, depth=2):
            self.edits[Edit("put", place, {key: function})] = False

    def _is_from_the_file(self, code: Any) -> bool:
        is_here = type(code) is types.FunctionType and code.__globals__ is vars(self._module)
        return is_here and self._source.contains(code.__code__)

    def _is_new_code(self, code: Any) -> bool:
        """Whether a cell defined it, or an earlier or later text of the file did."""
        is_here = type(code) is types.FunctionType and code.__code__.co_filename == modules.file_of(self._module)
        return origins.is_notebook_code(code) or (is_here and not self._is_from_the_file(code))

    def _is_data(self, value: Any) -> bool:
        """Whether a value must be sent.

        A worker's own import makes those that belong to a process, and those that are known by identity, such as
        a sentinel `object()` or a library's global.
        """
        is_closed_file = is_a(value, (io.FileIO, io.BufferedWriter, io.TextIOWrapper)) and value.closed
        is_a_librarys = id(value) in self._library_globals and not introspect.is_scalar(value) and not callable(value)
        return not (
            is_closed_file
            or is_a_librarys
            or scope.is_resource(value)
            or scope.is_the_kernels(value)
            or introspect.package_name(value) in ("typing", "__future__")
            or is_a(value, types.ModuleType)
            or type(value) is object
        )


def _is_machinery(key: str, member: object) -> bool:
    return key in _MADE_WITH_A_CLASS or class_attribute(type(member), "__get__") is not MISSING


def _held_by(function: types.FunctionType, place: Place) -> Iterator[Edit]:
    """Yield edits for a function's defaults, and for the data in its attributes and its closure."""
    values = {part: getattr(function, part) for part in ("__defaults__", "__kwdefaults__") if getattr(function, part)}
    values |= {key: value for key, value in vars(function).items() if not callable(value) and not key.startswith("__")}
    if values:
        yield Edit("put", place, values)
    for position, cell in enumerate(function.__closure__ or ()):
        held = entries_of(cell)
        if held and not callable(held["cell_contents"]):
            yield Edit("put", place / "__closure__" / Item(position), held)


def _is_a_filled_cache(value: Any) -> bool:
    is_cache = type(value) is functools._lru_cache_wrapper and origins.is_users_code(value.__wrapped__)
    return is_cache and bool(value.cache_info().currsize)
