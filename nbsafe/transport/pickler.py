"""The pickler: it decides, object by object, how each crosses."""

from __future__ import annotations

import enum
import functools
import importlib
import io
import pickle
import socket
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import cloudpickle

from nbsafe import handles, introspect, modules, origins, receiver
from nbsafe.graph import kinds
from nbsafe.graph.walk import Node
from nbsafe.handles import maps
from nbsafe.introspect import MISSING, code_names, instance_dict, is_a
from nbsafe.origins import notebook
from nbsafe.reductions import PER_WORKER, Call, Reduction, Refusal, nothing
from nbsafe.sidecar import registry
from nbsafe.transport import (
    arrays,
    c_structures,
    caches,
    definitions,
    fingerprint,
    losses,
    nans,
    objects,
    obstacles,
    references,
    shared_values,
    tables,
    tokens,
)
from nbsafe.transport.cell_globals import CellGlobals


class NeedsByValue(Exception):
    """The payload holds notebook code for which no sidecar can stand."""


@dataclass
class Options:
    use_sidecars: bool = False
    # Without a segment, arrays go into the stream, and locks and queues cannot go at all.
    has_segment: bool = True
    with_globals: bool = True
    with_stamps: bool = False
    # multiprocessing can hand a socket to one child, and a program that starts its own may count on that.
    passes_sockets: bool = False
    # For warm workers, which keep long tables from one job to the next.
    keeps_tables: bool = False
    keeps_nans: bool = False
    # For a message to the process that sent the definitions, and to no other.
    tokens_suffice: bool = False
    # Off for `nbsafe.check`: an object whose pickling the user wrote is then passed over.
    runs_users_code: bool = True
    # Given what cannot cross, the object around it that a worker makes for itself, if there is one.
    is_made_again: Callable[[Node], object | None] = lambda _: None
    sent_as_none: set[int] = field(default_factory=set)
    absent_globals: set[str] = field(default_factory=set)
    # (id of a module or class, attribute) for each place where the kernel may differ from a fresh import.
    edited: set[tuple[int, str]] = field(default_factory=set)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, options: Options) -> None:
        self.output = io.BytesIO()
        self.regions, self.buffers = arrays.Regions(), list[tuple[int, int]]()
        keep = functools.partial(_keep_buffer, self.regions, self.buffers) if options.has_segment else None
        super().__init__(self.output, protocol=5, buffer_callback=keep)
        self.options = options
        self.inherited: list[object] = []
        self.refused: list[tuple[object, Refusal]] = []
        # Lambdas and handles that crossed, definitions that a batch may bring home, and what they came from.
        self.repaired: list[object] = []
        self.definitions: list[object] = []
        self.files: set[str] = set()
        self.modules: set[str] = set()
        self.globals = CellGlobals(
            options.absent_globals,
            is_on=options.with_globals,
            with_stamps=options.with_stamps,
            is_a_message=not options.has_segment,
        )
        self.losses = losses.Watch()
        self._sidecars: set[str] = set()
        # No count: pickle asks twice for a function that its own closure leads to, and finishes only one answer.
        self._open_definitions: set[int] = set()
        self._private_globals: dict[int, dict[str, Any]] = {}
        self._ways: dict[int, tuple[type, Callable[[Pickler, Any], Any], dict[int, tuple[str, str]]]] = {}
        self._of_the_process = kinds.of_the_process()

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if cls is Call or cls is losses.Watch:
            return NotImplemented
        if id(cls) not in self._ways:
            self._ways[id(cls)] = cls, _way_for(cls), objects.sentinels(cls) | self._of_the_process
        _, way, by_name = self._ways[id(cls)]
        if self.options.sent_as_none and id(obj) in self.options.sent_as_none:
            return nothing, ()
        if id(obj) in by_name:
            return references.imported, by_name[id(obj)]
        try:
            return way(self, obj)
        except Refusal as refusal:
            self.refused.append((obj, refusal.with_traceback(None)))
        except (NeedsByValue, RecursionError, MemoryError):
            raise
        except Exception as error:
            self.refused.append((obj, obstacles.unpicklable(obj, error)))
        # Going on finds every other cause too. The bytes are thrown away.
        return nothing, ()

    def substitute(self, pairs: list[tuple[object, Call]]) -> None:
        """Have each object load as its `Call`. For an exact list or dict, pickle asks no reducer.

        It does look in its memo. So the calls are pickled first, and each object is entered in its call's place.
        """
        if pairs:
            self.dump([call for _, call in pairs])
            memo: dict[int, tuple[int, object]] = self.memo.copy()  # type: ignore[has-type]
            for obj, call in pairs:
                memo[id(obj)] = memo.pop(id(call))[0], obj
            self.memo = memo
            # What is dumped next continues this pickle, and so shares its memo when it is loaded.
            self.output.seek(-len(pickle.STOP), io.SEEK_END)
            self.output.write(pickle.POP)

    def _as_it_says(self, obj: Any) -> Any:
        reducer = self.dispatch_table.get(type(obj))
        return reducer(obj) if reducer else obj.__reduce_ex__(5)

    def _function(self, function: types.FunctionType) -> Any:
        if stand_in := objects.in_place_of_ipython(function):
            return stand_in.__reduce__()
        if origins.is_notebook_code(function) or registry.owner_of(function):
            if settled := self._notebook_definition(function):
                return settled
        elif references.is_importable(function) and not references.is_edited(function, self.options.edited):
            self.modules.add(function.__module__)
            return NotImplemented
        if objects.is_single_dispatch(function):
            return objects.reduce_single_dispatch(function)
        if function.__name__ == "<lambda>":
            self.repaired.append(function)
        self.files.add(function.__code__.co_filename)
        namespace, needs = self._globals_of(function)
        return definitions.reduce_function(function, namespace, [needs, self._open_definition(function)])

    def _class(self, cls: type) -> Any:
        if derived := c_structures.reduce_derived_type(cls):
            return derived
        if origins.is_notebook_code(cls):
            if settled := self._notebook_definition(cls):
                return settled
        elif stand_in := objects.in_place_of_ipython(cls):
            return stand_in.__reduce__()
        elif not references.must_go_by_value(cls, self.options.edited):
            self.modules.add(module := introspect.module_name(cls))
            if reduced := references.reduce_imported_class(cls, self.options.edited):
                return reduced
            if not references.is_importable(cls) and (found := references.find_native_class(cls)):
                return found
            if module != "builtins" and not references.is_importable(cls):
                raise Refusal(
                    f"the class {introspect.short_name(cls)}",
                    "It is written in C, and has no name to import it by.",
                    PER_WORKER,
                )
            return super().reducer_override(cls)
        self.definitions.append(cls)
        members = {k: v for k, v in introspect.class_dict(cls).items() if not k.startswith("__") or callable(v)}
        stamp = fingerprint.stamp(members) if self.options.with_stamps else None
        if origins.is_notebook_code(cls):
            self.globals.add_class(cls)
        return definitions.reduce_class(cls, stamp, [self._open_definition(cls)])

    def _notebook_definition(self, definition: Any) -> Reduction | None:
        """How a definition crosses if not by value: home by its token, or by import from its sidecar."""
        self.definitions.append(definition)
        token = tokens.known(definition)
        if self.options.tokens_suffice and token and not tokens.is_ours(token):
            return tokens.home, (token, introspect.short_name(definition))
        if not self.options.use_sidecars:
            return None
        sidecar, name = registry.locate(definition) or (None, "")
        if sidecar is None or (sidecar.name not in self._sidecars and not sidecar.is_faithful()):
            raise NeedsByValue
        # The dataset may hold the same list as a constant names, and two sidecars may each spell it out.
        new = [each for each in sidecar.with_lenders() if each.name not in self._sidecars]
        self._sidecars.update(each.name for each in new)
        self.modules.update(entry.module for each in new for entry in each.plan.imports)
        shared = [
            Call(references.set_in_module, each.name, constant, notebook.namespace[constant])
            for each in new
            for constant in each.constants
            if not introspect.is_scalar(notebook.namespace[constant])
        ]
        return references.from_sidecar, (sidecar.name, name, tokens.token_for(definition), shared)

    def _globals_of(self, function: types.FunctionType) -> tuple[object, list[object]]:
        """What loads as the function's globals, and what to load along with it."""
        scope, names = function.__globals__, code_names(function.__code__)
        module = modules.loaded(str(scope.get("__name__")))
        if scope is not notebook.namespace and module and vars(module) is scope and not references.is_made_up(module):
            self.modules.add(module.__name__)
            return Call(vars, module), []
        used = {name: scope[name] for name in (*names.global_reads, *names.global_writes) if name in scope}
        held = [*used.values(), *(value for _, value in introspect.closure(function))]
        packages = [instance_dict(value).get("__name__", "") for value in held if is_a(value, types.ModuleType)]
        needs: list[object] = [sys.modules[n] for p in packages for n in modules.submodules_named(p, names.words)]
        if scope is not notebook.namespace:
            private = self._private_globals.setdefault(id(scope), {"__name__": scope.get("__name__")})
            return private, [needs, Call(dict.update, private, used)]
        return Call(definitions.notebook_namespace), [needs, self.globals.add_function(names, used)]

    def _open_definition(self, definition: object) -> _EndOfDefinition:
        self._open_definitions.add(id(definition))
        return _EndOfDefinition(id(definition))

    def _close_definition(self, end: _EndOfDefinition) -> Reduction:
        self._open_definitions.discard(end.definition_id)
        return nothing, () if self._open_definitions else self.globals.send_waiting()

    def _module(self, module: types.ModuleType) -> Reduction:
        name = str(instance_dict(module).get("__name__"))
        if stand_in := objects.in_place_of_ipython(module):
            return stand_in.__reduce__()
        if vars(module) is notebook.namespace:
            return importlib.import_module, ("__main__",)
        if references.is_made_up(module):
            return references.reduce_made_up_module(module)
        self.modules.add(name)
        return importlib.import_module, (name,)

    def _handle(self, handle: Any) -> Any:
        if self.options.passes_sockets and is_a(handle, socket.socket):
            return self._inherit(handle)
        reopener = handles.reopener_for(type(handle))
        assert reopener is not None
        reopening = reopener(handle)
        if not self.options.runs_users_code and handles.is_registered(type(handle)):
            return nothing, ()
        if reopening and reopening.what:
            self.repaired.append(handle)
        return reopening.reduce() if reopening and reopening.reduce else self._as_it_says(handle)

    def _array(self, array: Any) -> Any:
        if array.base is not None and self.options.has_segment and (shared := shared_values.reduce_array(array)):
            return shared
        if array.base is not None and (mapped := maps.plan_array(array)):
            self.repaired.append(array)
            if mapped.reduce:
                return mapped.reduce()
        if self.options.keeps_tables and (column := tables.reduce_column(array, self.regions)):
            return column
        return (self.options.has_segment and arrays.reduce_array(array, self.regions)) or self._as_it_says(array)

    def _tensor(self, tensor: Any) -> Any:
        if device := obstacles.on_a_device(tensor):
            if refusal := obstacles.device_refusal(device):
                raise refusal
            return self._inherit(tensor) if self.options.has_segment else self._as_it_says(tensor)
        return self._as_it_says(tensor)

    def _storage(self, storage: Any) -> Any:
        if storage.device.type != "cpu" or not self.options.has_segment:
            return self._as_it_says(storage)
        if storage.is_shared():
            return self._inherit(storage)
        in_place = shared_values.reduce_storage(storage) or maps.reduce_mapped_storage(storage)
        return in_place or arrays.reduce_storage(storage, self.regions)

    def _inherit(self, obj: object) -> Any:
        if not self.options.has_segment:
            return self._as_it_says(obj)
        if refusal := obstacles.made_for_fork(obj):
            raise refusal
        self.inherited.append(obj)
        return receiver.inherited, (len(self.inherited) - 1,)

    def _enum_member(self, member: enum.Enum) -> Any:
        cls = type(member)
        by_value = (
            not self.options.use_sidecars
            if origins.is_notebook_code(cls)
            else references.must_go_by_value(cls, self.options.edited)
        )
        return definitions.reduce_enum_member(member) if by_value else self._as_it_says(member)

    def _cache(self, wrapper: Any) -> Any:
        is_library = not origins.is_notebook_code(wrapper.__wrapped__) and references.is_importable(wrapper)
        if is_library and not references.is_edited(wrapper, self.options.edited):
            self.modules.add(wrapper.__module__)
            return self._as_it_says(wrapper)
        return caches.reduce_cache(wrapper)

    def _other(self, obj: Any) -> Any:
        if not self.options.runs_users_code and _has_users_pickling(type(obj)):
            return nothing, ()
        reduced = self._as_it_says(obj)
        self.losses.consider(obj)
        if type(reduced) is str and (reduced := references.reduce_named(obj, reduced, self.options.edited)) is MISSING:
            return NotImplemented
        if type(reduced) is not tuple:
            return reduced
        return objects.with_safe_state(obj, objects.without_own_new(obj, reduced))


class NanKeepingPickler(Pickler):
    def __init__(self, options: Options) -> None:
        self._homes = nans.homes()
        super().__init__(options)

    def persistent_id(self, obj: object) -> str | None:
        return self._homes.get(id(obj))


@dataclass
class _EndOfDefinition:
    """Comes last in a definition's state, so that its turn to be pickled tells that the rest is written."""

    definition_id: int


def _keep_buffer(regions: arrays.Regions, kept: list[tuple[int, int]], buffer: pickle.PickleBuffer) -> bool:
    """Arrow's columns, among others, offer their memory this way. True means "write it into the stream"."""
    if buffer.raw().nbytes < 4096:
        return True
    kept.append(regions.add_buffer(buffer))
    return False


def _has_users_pickling(cls: type) -> bool:
    hooks = ("__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs__", "__getnewargs_ex__", "__getattribute__")
    return any(origins.is_users_code(introspect.class_attribute(cls, name)) for name in hooks)


def _raise(refusal: Refusal) -> None:
    raise Refusal(refusal.what, refusal.reason, refusal.fix)


def _way_for(cls: type) -> Callable[[Pickler, Any], Any]:
    names = kinds.lineage(cls)
    fixed: dict[tuple[str, str], Callable[[Pickler, Any], Any]] = {
        (__name__, "_EndOfDefinition"): Pickler._close_definition,
        ("builtins", "function"): Pickler._function,
        ("builtins", "type"): Pickler._class,
        ("builtins", "module"): Pickler._module,
        ("functools", "_lru_cache_wrapper"): Pickler._cache,
        ("enum", "Enum"): Pickler._enum_member,
        ("torch", "Tensor"): Pickler._tensor,
        ("torch.storage", "UntypedStorage"): Pickler._storage,
        ("torch.storage", "TypedStorage"): lambda p, s: (
            arrays.reduce_typed_storage(s) if p.options.has_segment else p._other(s)
        ),
    }
    if kinds.is_stand_in(cls):
        return Pickler._as_it_says
    reopener = handles.reopener_for(cls)
    if reopener is maps.plan_array:
        return Pickler._array if arrays.pickles_like_an_array(cls) else Pickler._other
    if reopener:
        return Pickler._handle
    if way := next((fixed[name] for name in names if name in fixed), None):
        return way
    if reducer := objects.reducer_for(cls):
        return lambda _, obj: reducer(obj)
    if kinds.belongs_to_multiprocessing(cls):
        return Pickler._inherit
    if ("_ctypes", "_CData") in names:
        return lambda p, obj: p._inherit(obj) if objects.is_shared_ctype(obj) else p._other(obj)
    if (refusal := obstacles.known_obstacle(cls)) and not origins.is_users_code(
        introspect.class_attribute(cls, "__getstate__")
    ):
        return lambda *_: _raise(refusal)
    return Pickler._other
