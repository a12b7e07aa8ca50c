"""The pickler, which decides class by class how objects cross, and the unpickler for what it writes."""

from __future__ import annotations

import enum
import importlib
import io
import pickle
import socket
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import cloudpickle

from nbsafe import handles
from nbsafe.base import introspect, modules, origins, receiver
from nbsafe.base.introspect import class_attribute, is_a
from nbsafe.base.origins import notebook
from nbsafe.base.reductions import Call, Dispensable, Later, Reduction, Refusal, nothing
from nbsafe.graph import kinds
from nbsafe.graph.walk import Node
from nbsafe.handles import maps
from nbsafe.sidecar import registry
from nbsafe.transport import (
    arrays,
    caches,
    definitions,
    finalizers,
    identities,
    instances,
    logs,
    losses,
    objects,
    obstacles,
    reach,
    references,
    shared_values,
    stand_ins,
    tables,
    tokens,
    type_hints,
)
from nbsafe.transport.cell_globals import CellGlobals

Way = Callable[["Pickler", Any], Any]
_NEVER_REDUCED = frozenset({list, dict, float, str})


class NeedsByValue(Exception):
    """The payload holds notebook code for which no sidecar can stand."""


@dataclass
class Options:
    """What one pickle may use, and what it is to hold."""

    use_sidecars: bool = False
    # Without a segment, arrays go into the stream, and locks and queues go only by `reducers`.
    has_segment: bool = True
    reducers: dict[type, Any] = field(default_factory=dict)
    with_globals: bool = True
    with_stamps: bool = False
    # multiprocessing can hand a socket to one child, and a program that starts its own may count on that.
    passes_sockets: bool = False
    # For warm workers, which keep long tables from one job to the next.
    keeps_tables: bool = False
    # For a message to the process that sent the definitions, and to no other.
    tokens_suffice: bool = False
    # Off for `nbsafe.check`: an object whose pickling the user wrote is then passed over.
    runs_users_code: bool = True
    # Given what cannot cross, the object around it that a worker makes for itself, if there is one.
    is_made_again: Callable[[Node], object | None] = lambda _: None
    # Given any object, a reduction to send in its place, if there is one.
    in_place_of: Callable[[object], Reduction | None] | None = None
    # For code that asks a class for its subclasses, which nothing else may lead to.
    with_subclasses: bool = False
    absent_globals: set[str] = field(default_factory=set)
    imports: references.Imports = field(default_factory=references.Imports)


class Unpickler(pickle.Unpickler):
    """Loads what `Pickler` made. A persistent id is itself the object that it stands for."""

    def persistent_load(self, stand_in: Any) -> Any:
        return stand_in

    def find_class(self, module: str, name: str) -> Any:
        finalizers.pause(found := super().find_class(module, name))
        return found


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Makes one pickle, and notes what it met. It goes on past what cannot cross, so that every cause is found."""

    def __init__(self, options: Options) -> None:
        self.options, self.output, self.regions = options, io.BytesIO(), arrays.Regions()
        # cloudpickle's is a ChainMap, which costs a call in Python for each object.
        self.dispatch_table = {**cloudpickle.Pickler.dispatch_table, **options.reducers}
        super().__init__(self.output, 5, self.regions.offer if options.has_segment else None)
        self.inherited: list[object] = []
        # Each with the keys of the `Dispensable`s around it, the innermost last.
        self.refused: list[tuple[object, Refusal, list[Any]]] = []
        # Lambdas and handles that crossed, definitions that a batch may bring home, and what they came from.
        self.repaired: list[object] = []
        self.definitions: list[object] = []
        self.files: set[str] = set()
        self.modules: set[str] = set()
        self.losses = losses.Watch()
        self._globals, self._stand_ins = CellGlobals(options), options.imports.stand_ins
        self._dispensable: list[Any] = []
        self._sidecars: set[str] = set()
        # The owners of arrays' memory that turned out to be no mapped files.
        self._unmapped: set[int] = set()
        # For each class: how to reduce it, and the names of those instances that a worker must have its own of.
        self._ways: dict[type, tuple[Way | None, dict[int, tuple[str, str]]]] = {}

    def write(self, obj: object, substitutes: dict[int, Call] | None = None) -> Pickler:
        """Pickle an object. `substitutes` has, by their ids, what to send for lists, dicts, floats and strings."""
        if substitutes:
            # pickle asks no reducer about those. It asks this about every object, which is why it is not always on.
            self.persistent_id = lambda part: substitutes.get(id(part)) if type(part) in _NEVER_REDUCED else None
        try:
            self.dump(obj)
        except pickle.PicklingError as error:
            self.refused.append((None, obstacles.of_a_whole_pickle(error), self._dispensable))
        return self

    def reducer_override(self, obj: Any) -> Any:
        # This runs for each object, so the class itself is the key. pickle hashes classes too.
        try:
            way, by_name = self._ways[type(obj)]
        except KeyError:
            way, by_name = self._ways[type(obj)] = self._way_for(type(obj)), self.options.imports.sentinels(type(obj))
        if by_name and id(obj) in by_name:
            return references.original, by_name[id(obj)]
        if self._stand_ins and id(obj) in self._stand_ins:
            return self._stand_ins[id(obj)]
        if self.options.in_place_of and (other := self.options.in_place_of(obj)):
            return other
        try:
            return way(self, obj) if way else NotImplemented
        except (NeedsByValue, RecursionError, MemoryError):
            raise
        except Exception as error:
            refusal = error.with_traceback(None) if isinstance(error, Refusal) else obstacles.unpicklable(obj, error)
            self.refused.append((obj, refusal, self._dispensable.copy()))
            return nothing, ()

    def _way_for(self, cls: type) -> Way | None:
        """Choose the method that reduces the instances of a class. None leaves them to pickle, which is quickest."""
        if cls is Call or cls is Later or kinds.is_stand_in(cls):
            return None
        reopener = handles.reopener_for(cls)
        if reopener is maps.plan_array:
            return Pickler._array if arrays.pickles_like_an_array(cls) else Pickler._other
        if reopener:
            return Pickler._handle
        if way := kinds.look_up(cls, _WAYS):
            return way
        if reducer := objects.reducer_for(cls):
            return lambda _, obj: reducer(obj)
        if kinds.belongs_to_multiprocessing(cls):
            return Pickler._inherit
        if obstacles.known_obstacle(cls) and not origins.is_users_code(class_attribute(cls, "__getstate__")):
            return Pickler._obstacle
        if not self.options.runs_users_code and objects.has_users_pickling(cls):
            return lambda *_: (nothing, ())
        if identities.has_cached_methods(cls) and cls.__weakrefoffset__:
            return lambda self, obj: identities.carried_by(obj, self._other(obj))
        return None if instances.is_ordinary(cls) and cls not in self.dispatch_table else Pickler._other

    def _as_it_says(self, obj: Any) -> Any:
        reducer = self.dispatch_table.get(type(obj))
        return reducer(obj) if reducer else obj.__reduce_ex__(5)

    def _other(self, obj: Any) -> Any:
        if refusal := obstacles.reopens_for_writing(obj):
            raise refusal
        if prompt := stand_ins.for_a_prompt(obj):
            return prompt
        if id(obj) in self.options.imports.copied_globals and (plain := instances.reduce_global(obj)):
            return plain
        reduced = self._as_it_says(obj) if type(obj) in self.dispatch_table else instances.reduce(obj, 5)
        self.losses.consider(obj)
        if type(reduced) is str:
            return self.options.imports.reduce_named(obj, reduced)
        return reduced

    def _obstacle(self, obj: object) -> None:
        raise obstacles.known_obstacle(type(obj))  # type: ignore[misc]

    def _dispensable_part(self, part: Dispensable) -> Reduction:
        self._dispensable.append(part.key)
        return nothing, (part.content, Later(self._dispensable.pop))

    def _function(self, function: types.FunctionType) -> Any:
        if stand_in := stand_ins.for_code(function):
            return stand_in
        if origins.is_notebook_code(function) or registry.owner_of(function):
            if settled := self._notebook_definition(function):
                return settled
        elif self._is_imported(function):
            return NotImplemented
        if objects.is_single_dispatch(function):
            return objects.reduce_single_dispatch(function)
        if function.__name__ == "<lambda>":
            self.repaired.append(function)
        self.files.add(function.__code__.co_filename)
        scope = function.__globals__
        module = modules.loaded(str(scope.get("__name__")))
        needs: list[object] = [*references.submodules_used_by(function)]
        if module and vars(module) is scope and scope["__name__"] != "__main__" and not references.is_made_up(module):
            namespace = Call(vars, module)
        else:
            namespace = self._globals.namespace_for(scope)
            needs += self._globals.add_function(function)
        return definitions.reduce_function(function, namespace, [needs, self._globals.end_of(function)])

    def _is_imported(self, obj: Any) -> bool:
        """Whether a worker's import gives this very object. If so, its module is noted."""
        if not self.options.imports.has(obj) or self.options.imports.is_edited(obj):
            return False
        self.modules.add(obj.__module__)
        return True

    def _class(self, cls: type) -> Any:
        if derived := definitions.reduce_derived_ctype(cls):
            return derived
        if origins.is_notebook_code(cls):
            if settled := self._notebook_definition(cls):
                return settled
            self._globals.add_class(cls)
        elif stand_in := stand_ins.for_code(cls):
            return stand_in
        elif not self.options.imports.lacks_class(cls):
            self.modules.add(introspect.module_name(cls))
            return self.options.imports.reduce_class(cls) or super().reducer_override(cls)
        self.definitions.append(cls)
        stamp = reach.stamp(introspect.members(cls)) if self.options.with_stamps else None
        subclasses: list[type] = type.__subclasses__(cls) if self.options.with_subclasses else []
        last = Call(objects.kept_alive, list(filter(origins.is_users_code, subclasses))), self._globals.end_of(cls)
        return definitions.reduce_class(cls, stamp, last)

    def _notebook_definition(self, definition: Any) -> Reduction | None:
        """Reduce a definition that need not go by value: home by its token, or by import from its sidecar."""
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
            Call(setattr, Call(importlib.import_module, each.name), constant, notebook.namespace[constant])
            for each in new
            for constant in each.constants
            if not introspect.is_scalar(notebook.namespace[constant])
        ]
        return references.from_sidecar, (sidecar.name, name, tokens.token_for(definition), shared)

    def _module(self, module: types.ModuleType) -> Reduction:
        if stand_in := stand_ins.for_code(module):
            return stand_in
        if vars(module) is notebook.namespace:
            return importlib.import_module, ("__main__",)
        if references.is_made_up(module):
            return references.reduce_made_up_module(module)
        self.modules.add(module.__name__)
        return importlib.import_module, (module.__name__,)

    def _enum_member(self, member: enum.Enum) -> Any:
        is_in_a_sidecar = self.options.use_sidecars and origins.is_notebook_code(type(member))
        if is_in_a_sidecar or not self.options.imports.lacks_class(type(member)):
            return self._as_it_says(member)
        return definitions.reduce_enum_member(member)

    def _cache(self, wrapper: Any) -> Any:
        if not origins.is_notebook_code(wrapper.__wrapped__) and self._is_imported(wrapper):
            return NotImplemented
        return caches.reduce_cache(wrapper)

    def _type_hint(self, hint: Any) -> Any:
        return hint.__name__ if self._is_imported(hint) else type_hints.reduce_named(hint)

    def _handle(self, handle: Any) -> Any:
        if self.options.passes_sockets and is_a(handle, socket.socket):
            return self._inherit(handle) if self.options.has_segment else NotImplemented
        reopening = handles.reopener_for(type(handle))(handle)  # type: ignore[misc]
        if not self.options.runs_users_code and handles.is_registered(type(handle)):
            return nothing, ()
        if reopening and reopening.what:
            self.repaired.append(handle)
        if not reopening or not reopening.reduce:
            return self._as_it_says(handle)
        function, arguments, *state = reopening.reduce()
        # The `__del__` of a user's subclass may do more than close what was opened.
        if origins.is_users_code(class_attribute(type(handle), "__del__")) and not handles.is_registered(type(handle)):
            return function, arguments, *state
        return finalizers.opened_here, (function, *arguments), *state

    def _array(self, array: Any) -> Any:
        if array.base is not None and id(array.base) not in self._unmapped:
            if mapped := maps.plan_array(array):
                self.repaired.append(array)
                if mapped.reduce:
                    return mapped.reduce()
            else:
                self._unmapped.add(id(array.base))
        if self.options.has_segment and array.nbytes and not array.dtype.hasobject:
            return self.regions.reduce_array(array)
        return (self.options.keeps_tables and tables.reduce_column(array, self.regions)) or self._as_it_says(array)

    def _tensor(self, tensor: Any) -> Any:
        if self.options.has_segment and (reduced := self.regions.reduce_tensor(tensor)):
            return reduced
        if not (device := obstacles.on_a_device(tensor)):
            return self._as_it_says(tensor)
        if refusal := obstacles.device_refusal(device):
            raise refusal
        return self._inherit(tensor)

    def _storage(self, storage: Any) -> Any:
        if storage.device.type != "cpu" or not self.options.has_segment:
            return self._as_it_says(storage)
        return self._inherit(storage) if storage.is_shared() else self.regions.reduce_storage(storage)

    def _typed_storage(self, storage: Any) -> Any:
        return arrays.reduce_typed_storage(storage) if self.options.has_segment else self._as_it_says(storage)

    def _shared(self, holder: Any) -> Any:
        """Reduce frozen data or a cached function. Only a process that is being started can be given their memory."""
        return holder.reduce_for_workers() if self.options.has_segment else holder.reduce_for_a_message()

    def _c_data(self, obj: object) -> Any:
        return self._inherit(obj) if shared_values.is_shared_ctype(obj) else self._other(obj)

    def _inherit(self, obj: object) -> Any:
        """Leave an object to multiprocessing, which pickles it for each child as that is started."""
        if not self.options.has_segment:
            return self._as_it_says(obj)
        if refusal := obstacles.made_for_fork(obj):
            raise refusal
        self.inherited.append(obj)
        return receiver.inherited, (len(self.inherited) - 1,)


# By the module and name of a class or of one of its bases, so that no library has to be imported.
_WAYS: dict[str, Way] = {
    "nbsafe.base.reductions.Dispensable": Pickler._dispensable_part,
    "nbsafe.tools.frozen.Frozen": Pickler._shared,
    "nbsafe.tools.cache.CachedFunction": Pickler._shared,
    "builtins.function": Pickler._function,
    "builtins.type": Pickler._class,
    "builtins.module": Pickler._module,
    "functools._lru_cache_wrapper": Pickler._cache,
    "logging.Logger": lambda _, logger: logs.reduce_logger(logger),
    "logging.Handler": lambda _, handler: logs.reduce_handler(handler),
    "enum.Enum": Pickler._enum_member,
    "_ctypes._CData": Pickler._c_data,
    "torch.Tensor": Pickler._tensor,
    "torch.storage.UntypedStorage": Pickler._storage,
    "torch.storage.TypedStorage": Pickler._typed_storage,
    **{f"typing.{name}": Pickler._type_hint for name in type_hints.NAMED},
}
