"""The user's own modules, as a part of a payload: each global goes by value, as those of a cell do.

Now and then a module holds something that cannot be copied, such as a tokenizer from compiled code. If no code in a
worker seems to use it, a worker gets an `Absent` in its place. If some does, the worker runs the module's text apart
from its copy, and takes that one object from there. The cell then says so. That is refused if the notebook has
replaced the object, or if anything shows that the module writes.
"""

from __future__ import annotations

import ast
import importlib
import itertools
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from nbsafe.base import introspect, origins, receiver
from nbsafe.base.introspect import MISSING, code_names, instance_dict, is_a, is_function, is_module, name_of_module
from nbsafe.base.origins import notebook
from nbsafe.base.reductions import PER_WORKER, Call, Dispensable, Reduction, Refusal, nothing
from nbsafe.graph import edges, walk
from nbsafe.graph.walk import Node, Reach
from nbsafe.state import own_modules, places
from nbsafe.state.importlib_bootstrap import this_thread
from nbsafe.state.places import Item, Place
from nbsafe.syntax import harm
from nbsafe.transport import obstacles, references, stand_ins
from nbsafe.transport.reach import reach_of

# Python puts these into every module.
_OF_THE_IMPORT = frozenset({*dir(types.ModuleType("")), "__file__", "__path__", "__cached__", "__builtins__"})
_DEEPEST = 4


class OwnCopies:
    """The copies of the modules in `imports.copied`."""

    def __init__(self, imports: references.Imports, is_made_again: Callable[[Node], object | None]) -> None:
        self._imports, self._is_made_again = imports, is_made_again
        # What to send in place of a whole global.
        self._replaced: dict[Place, Call] = {}
        # The modules whose text workers run, each with the object that they take from there.
        self.run_again: dict[str, Place] = {}

    def add(self, names: list[str]) -> None:
        """Have these modules copied too."""
        for name in set(names) - self._imports.copied:
            self._imports.copied.add(name)
            self._imports.copied_globals.update(id(value) for _, value in self._globals_of(name))
            self._imports.stand_ins.update(_taken_from_libraries(name))

    def preamble(self) -> list[object]:
        """Return what fills a worker's modules as it is loaded.

        Loading an object may run a function of any module. So all that needs nothing else comes first.
        """
        first: list[object] = []
        rest: list[object] = []
        for name in self._in_order():
            module = sys.modules[name]
            namespace, later = Call(vars, module), []
            first.append(Call(_fill, namespace, {"__doc__": instance_dict(module).get("__doc__")}))
            simple = {}
            for place, value in self._globals_of(name):
                if _needs_nothing(value):
                    simple[place.steps[0]] = value
                else:
                    later.append((place, self._replaced.get(place, value)))
            first.append(Call(_fill, namespace, simple))
            later.sort(key=lambda pair: not introspect.is_definition(pair[1]) or origins.is_notebook_code(pair[1]))
            rest += [Dispensable(place, Call(_fill, namespace, {place.steps[0]: value})) for place, value in later]
            if type(module) is not types.ModuleType:
                rest.append(Call(setattr, module, "__class__", type(module)))
        return [*first, *rest]

    def _in_order(self) -> list[str]:
        return [name for name in list(sys.modules) if name in self._imports.copied]

    def _globals_of(self, name: str) -> Iterator[tuple[Place, Any]]:
        for key, value in list(instance_dict(sys.modules[name]).items()):
            # A package holds all of its parts that the kernel has imported, and a worker may need only some.
            part = name_of_module(value) if is_module(value) else ""
            is_unwanted = part == f"{name}.{key}" and origins.is_own_module(part) and part not in self._imports.copied
            if not (is_unwanted or key in _OF_THE_IMPORT or key.startswith(("__annotat", "__warningregistry"))):
                yield Place(name, (key,)), value

    def make_way(self, refused: list[tuple[object, Refusal, Place]], reach: Reach) -> None:
        """Deal with objects that cannot be copied, each with the global in which it was met. Raises `Blocked`."""
        parts: dict[Place, object] = {}
        for name in self._in_order():
            for place, value in self._globals_of(name):
                parts.update(pair for pair in _parts(place, value) if id(pair[1]) not in self._imports.stand_ins)
        by_label = {str(number): pair for number, pair in enumerate(parts.items())}
        wanted = {id(obj) for obj, _, _ in refused}
        inside = reach_of({label: part for label, (_, part) in by_label.items()}, follow_code=False)
        holders, in_reach = walk.find(inside, wanted), walk.find(reach, wanted)
        live = {id(node.obj) for node in reach.nodes if not node.is_dormant}
        for obj, refusal, met_in in refused:
            holder = holders.get(id(obj))
            place, part = by_label[[*holder.lineage()][-1].label] if holder else (met_in, met_in.value())
            if id(part) not in live and str(place) not in reach.module_globals:
                advice = (
                    f"If it is safe for each worker to run that file again: {own_modules.how_to_import(place.module)}"
                )
                other: Reduction = stand_ins.Absent, (str(place), advice)
            elif id(obj) in in_reach and self._is_made_again(in_reach[id(obj)]) is not None:
                other = nothing, ()
            else:
                other = self._from_a_new_run(place, part, refusal, parts)
            self._imports.stand_ins[id(part)] = other
            if not holder:
                self._replaced[place] = Call(other[0], *other[1])

    def _from_a_new_run(self, place: Place, part: object, refusal: Refusal, parts: dict[Place, object]) -> Reduction:
        beside = (obstacles.foreseen(each) for at, each in parts.items() if at.module == place.module)
        if refusal.holds_writes or introspect.short_name(part) == "_lru_cache_wrapper" or _is_assigned_later(place):
            raise obstacles.Blocked([(Node(part, None, "root", str(place)), refusal)])
        writes = harm.in_module(place.module) or next(
            (f"it holds {r.what}" for r in beside if r and r.holds_writes), ""
        )
        if writes or (known := origins.module_text(place.module)) is None:
            reason = f"{refusal.reason} Workers do not run {place.module} to make their own, since {writes}."
            fix = f"Move what writes into a function, and call that from the notebook. Or: {PER_WORKER}"
            raise obstacles.Blocked([(Node(part, None, "root", str(place)), Refusal(refusal.what, reason, fix))])
        self.run_again.setdefault(place.module, place)
        return _made_anew, (place, introspect.short_name(part), known.path, known.text)


def _needs_nothing(value: Any) -> bool:
    if is_function(value):
        has_data = value.__closure__ or value.__dict__ or value.__kwdefaults__ or not edges.is_flat(value.__defaults__)
        return not has_data and not value.__annotations__ and not origins.is_notebook_code(value)
    return edges.is_flat(value) or (is_module(value) and not references.is_made_up(value))


def _taken_from_libraries(name: str) -> Iterator[tuple[int, Reduction]]:
    """Yield a reference for each object that the module imported from a library, which may know it by identity."""
    known, held = origins.module_text(name), instance_dict(sys.modules[name])
    for node in known.tree.body if known else ():
        if (
            isinstance(node, ast.ImportFrom)
            and not node.level
            and not origins.is_own_module(library := str(node.module))
        ):
            for alias in node.names:
                value = held.get(alias.asname or alias.name)
                is_data = not (edges.is_flat(value) or introspect.is_definition(value) or is_module(value))
                if is_data and instance_dict(sys.modules.get(library)).get(alias.name) is value:
                    yield id(value), (getattr, (sys.modules[library], alias.name))


def _parts(place: Place, value: Any) -> Iterator[tuple[Place, object]]:
    """Yield the smallest parts of a global that have a place of their own, and so can be taken from another run."""
    inner: Any
    if edges.is_flat(value) or is_module(value):
        return
    if is_a(value, type):
        inner = introspect.members(value).items() if introspect.module_name(value) == place.module else ()
    elif introspect.is_exactly(value, dict, list, tuple):
        items = itertools.islice(value.items() if type(value) is dict else enumerate(value), walk.SAMPLE)
        inner = [(Item(key), item) for key, item in items if introspect.is_scalar(key)]
    elif origins.is_users_code(type(value)) and instance_dict(value):
        inner = instance_dict(value).items()
    else:
        if not _needs_nothing(value):
            yield place, value
        return
    for step, held in list(inner) if len(place.steps) < _DEEPEST else ():
        yield from _parts(place / step, held)


def _is_assigned_later(place: Place) -> bool:
    """Whether a cell, or one of the module's functions, assigns it. Running the module would give an earlier value."""
    names = {step for step in place.steps if type(step) is str}
    in_cells = (node for cell in notebook.cells for node in ast.walk(cell.tree) if isinstance(node, ast.Attribute))
    if any(isinstance(node.ctx, ast.Store) and node.attr in names and not _is_self(node.value) for node in in_cells):
        return True
    functions = (f for value in list(vars(sys.modules[place.module]).values()) for f in introspect.functions_in(value))
    return any(place.steps[0] in code_names(function.__code__).global_writes for function in functions)


def _is_self(node: ast.expr) -> bool:
    return isinstance(node, ast.Name) and node.id == "self"


def _fill(namespace: dict[str, Any], values: dict[str, Any]) -> None:
    namespace.update(values)


def _made_anew(place: Place, kind: str, file: str, text: bytes) -> object:
    """In a worker: run a module's text, once and apart from the module's copy, and return what stands at this place."""
    runs, copy = receiver.current.modules_run, vars(importlib.import_module(place.module))
    if (run := runs.get(place.module)) is None:
        run = runs[place.module] = types.ModuleType(place.module)
        vars(run).update({name: copy[name] for name in _OF_THE_IMPORT & copy.keys()})
        this_thread.is_repeating = True
        try:
            exec(compile(text, file, "exec", dont_inherit=True), vars(run))
        finally:
            this_thread.is_repeating = False
    found: Any = run
    for step in place.steps:
        found = places.follow(found, step)
    if found is MISSING or introspect.short_name(found) != kind:
        raise LookupError(
            f"{place} cannot be copied, and running {os.path.basename(file)} does not make it.\nFix: {PER_WORKER}"
        )
    # The functions of that run are to see the notebook's values too.
    receiver.current.afterwards.append(lambda: vars(run).update(copy))
    return found
