"""Pickle some objects together with the state that they need, or say exactly why that cannot be done."""

from __future__ import annotations

import gc
import pickle
import sys
import types
from collections.abc import Mapping
from dataclasses import dataclass

from nbsafe import introspect, modules, origins
from nbsafe.graph.walk import Node, Reach
from nbsafe.handles import descriptors
from nbsafe.introspect import is_a
from nbsafe.reductions import Call, Refusal
from nbsafe.sidecar import registry
from nbsafe.state import own_modules, scope
from nbsafe.transport import module_state, nans, obstacles, tables
from nbsafe.transport.module_state import ModuleState
from nbsafe.transport.pickler import NanKeepingPickler, NeedsByValue, Options, Pickler
from nbsafe.transport.reach import reach_of

_DEEP_SEARCH_LIMIT = 200_000


class Blocked(Exception):
    """Objects that workers need cannot cross. Each comes with where it was found."""

    def __init__(self, causes: list[tuple[Node, Refusal]]) -> None:
        super().__init__("; ".join(f"{node.path}: {refusal}" for node, refusal in causes))
        self.causes = causes


@dataclass
class Packed:
    pickler: Pickler
    state: ModuleState | None


@descriptors.one_look()
def pack(roots: Mapping[str, object], options: Options, reach: Reach | None = None, *, with_state: bool) -> Packed:
    """Pickling again is rare: only when the walk, which samples, could not foresee what the pickler met."""
    reach = reach or reach_of(roots)
    options.use_sidecars &= bool(registry.sidecars)
    options.absent_globals |= _idle_globals([n for n in reach.nodes if n.is_dormant and _must_stay(n)], reach)
    state = ModuleState(modules_in(reach), reach) if with_state else None
    while True:
        options.edited = state.edited if state else set()
        preamble = [Call(module_state.apply, edit) for edit in state.in_the_payload] if state else []
        pickler = (NanKeepingPickler if options.keeps_nans else Pickler)(options)
        if options.keeps_tables:
            pickler.substitute(tables.stand_ins(tables.in_reach(reach), pickler.regions))
        try:
            _dump(pickler, preamble, roots)
            if pickler.refused:
                _make_way(pickler, roots, state)
                continue
        except NeedsByValue:
            options.use_sidecars = False
            continue
        except Blocked:
            # What was done to a module is no reason to stop a dataset that can cross.
            if state and state.lose_what_holds({id(obj) for obj, _ in pickler.refused}):
                continue
            raise
        if state and _has_unforeseen(pickler.modules, state):
            state = ModuleState(state.used | pickler.modules, reach)
        elif not options.keeps_nans and nans.may_be_in(pickler.output.getbuffer()):
            options.keeps_nans = True
        else:
            return Packed(pickler, state)


def _has_unforeseen(met: set[str], state: ModuleState) -> bool:
    """Whether the pickler met one of the user's modules, or a library, that the walk did not."""
    known = {name.partition(".")[0] for name in state.used}
    packages = {name.partition(".")[0] for name in met} - known
    is_new_library = any(scope.is_watched(package) and not scope.is_foundation(package) for package in packages)
    return is_new_library or not set(own_modules.needed_with(met)) <= set(state.own)


def _dump(pickler: Pickler, preamble: list[Call], roots: Mapping[str, object]) -> None:
    try:
        pickler.dump(Call(_roots, preamble, list(roots.values()), pickler.losses))
    except pickle.PicklingError as error:
        is_deep = isinstance(error.__cause__, RecursionError)
        refusal = Refusal(
            "deeply nested data" if is_deep else "an object",
            "It is nested too deeply to be pickled." if is_deep else f"It cannot be pickled ({error}).",
            "Store it flat, such as a list of nodes that refer to each other by position."
            if is_deep
            else "Create that object in the worker: in worker_init_fn, or on first use in __getitem__.",
        )
        raise Blocked([(Node(None, None, "root", next(iter(roots))), refusal)]) from None


def _roots(preamble: object, roots: list[object], afterwards: object) -> list[object]:
    return roots


def modules_in(reach: Reach) -> set[str]:
    found = own_modules.imported_by(reach.live_functions)
    for node in reach.nodes:
        if is_a(node.obj, types.ModuleType):
            name = str(introspect.instance_dict(node.obj).get("__name__"))
            found.update([name, *modules.submodules_named(name, frozenset(reach.live_words))])
            if origins.is_own_module(name):
                found.update(other for other in own_modules.files() if other.startswith(name + "."))
        elif type(node.obj) is types.BuiltinFunctionType:
            found.add(str(node.obj.__module__))
        else:
            found.add(introspect.module_name(node.obj))
    return {name for name in found if name in sys.modules}


def _must_stay(node: Node) -> bool:
    return not node.is_guarded and bool(obstacles.foreseen(node.obj) or obstacles.on_a_device(node.obj))


def _idle_globals(nodes: list[Node], reach: Reach) -> set[str]:
    """The notebook's globals that lead to these nodes, and that no code in a worker seems to use."""
    names = (
        next((link.label for link in node.lineage() if link.step == "global" and not link.is_guarded), None)
        for node in nodes
    )
    return {name for name in names if name is not None and name not in reach.live_globals}


def _make_way(pickler: Pickler, roots: Mapping[str, object], state: ModuleState | None) -> None:
    """Leave out the refused objects that workers can do without, or raise for those that they cannot."""
    refused = {id(obj): refusal for obj, refusal in pickler.refused}
    reach = reach_of(roots, exhaustive=True)
    located = _locate(reach, set(refused))
    spare: dict[int, str] = {}
    for name in pickler.globals.sent - reach.live_globals - pickler.options.absent_globals:
        spare |= dict.fromkeys(
            _locate(
                reach_of({name: origins.notebook.namespace[name]}, exhaustive=True, follow_code=False), set(refused)
            ),
            name,
        )
    needed = {key: node for key, node in located.items() if not node.is_dormant and not _is_module_state(node)}
    if (
        made_again := {
            id(whole) for node in needed.values() if (whole := pickler.options.is_made_again(node)) is not None
        }
        - pickler.options.sent_as_none
    ):
        pickler.options.sent_as_none |= made_again
        return
    absent = {name for key, name in spare.items() if key not in needed}
    pickler.options.absent_globals |= absent
    has_lost = False
    for edit in list(state.in_the_payload) if state else ():
        inside = reach_of({"": edit.value}, exhaustive=True)
        if state and (found := _locate(inside, refused.keys() - needed.keys() - spare.keys())):
            state.lose(edit, refused[next(iter(found))])
            has_lost = True
    if needed or not (absent or has_lost):
        # What a `__getstate__` made on the spot is on no path, so it goes under the first root.
        unplaced = Node(None, None, "root", f"inside {next(iter(roots))}")
        order = {id(node): position for position, node in enumerate(reach.nodes)}
        causes = [
            (node, refused[key]) for key, node in sorted(needed.items(), key=lambda item: order.get(id(item[1]), 0))
        ]
        raise Blocked(causes or [(located.get(key, unplaced), refusal) for key, refusal in refused.items()])


def _is_module_state(node: Node) -> bool:
    """Whether the path runs through the globals or classes of a module, which a worker imports for itself."""
    return any(
        link.step in ("global", "member")
        and not (link.parent and origins.is_notebook_code(link.parent.obj) and "." not in link.label)
        for link in node.lineage()
    )


def _locate(reach: Reach, wanted: set[int]) -> dict[int, Node]:
    """Where each object is. One that hides inside a handle or an iterator is reported at that holder."""
    found: dict[int, Node] = {}
    for node in reach.nodes:
        if id(node.obj) in wanted:
            found.setdefault(id(node.obj), node)
    seen = {id(node.obj) for node in reach.nodes}
    frontier = [(node.obj, node) for node in reach.nodes if id(node.obj) not in wanted]
    while frontier and len(found) < len(wanted) and len(seen) < len(reach.nodes) + _DEEP_SEARCH_LIMIT:
        holders, frontier = frontier, []
        for holder, node in holders:
            if introspect.is_definition(holder) or is_a(holder, (types.ModuleType, types.FrameType)):
                continue
            for inner in gc.get_referents(holder):
                if id(inner) not in seen and inner is not sys.modules:
                    seen.add(id(inner))
                    found.setdefault(id(inner), node) if id(inner) in wanted else frontier.append((inner, node))
    return found
