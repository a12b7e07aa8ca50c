"""Pickle some objects together with the state that they need, or say exactly why that cannot be done."""

from __future__ import annotations

import functools
import pickle
import sys
import types
from collections.abc import Mapping

from nbsafe import introspect, modules, origins
from nbsafe.graph import walk
from nbsafe.graph.walk import Node, Reach
from nbsafe.handles import descriptors
from nbsafe.introspect import is_a
from nbsafe.reductions import Call, Later, Refusal, nothing
from nbsafe.sidecar import registry
from nbsafe.state import own_modules
from nbsafe.transport import obstacles, tables
from nbsafe.transport.module_state import ModuleState
from nbsafe.transport.obstacles import Blocked
from nbsafe.transport.pickler import NeedsByValue, Options, Pickler
from nbsafe.transport.reach import reach_of

__all__ = ["Blocked", "modules_in", "pack"]

# What pickle writes for `math.nan` and `np.nan`.
_PICKLED_NAN = pickle.BINFLOAT + bytes.fromhex("7ff8000000000000")


@descriptors.one_look()
def pack(
    roots: Mapping[str, object], options: Options, reach: Reach | None = None, *, with_state: bool
) -> tuple[Pickler, ModuleState]:
    """Pickle the roots, so that they load as a list. Raises `Blocked`.

    `with_state` adds what the notebook changed in libraries. The user's own modules go with any pickle that has a
    segment. Pickling again is rare: only when the walk, which samples, could not foresee what the pickler met.
    """
    reach = reach or reach_of(roots)
    options.use_sidecars &= bool(registry.sidecars)
    options.absent_globals |= _idle_globals(reach)
    state = ModuleState(reach, options, with_libraries=with_state)
    if options.has_segment:
        state.cover(modules_in(reach))
    whole_reach = functools.cache(lambda: reach_of(roots, exhaustive=True))
    nans: dict[int, Call] = {}
    while True:
        pickler = Pickler(options)
        stand_ins = tables.stand_ins(tables.in_reach(reach), pickler.regions) if options.keeps_tables else {}
        try:
            contents = Call(_roots, state.preamble(), list(roots.values()), Later(pickler.losses.comparison))
            pickler.write(contents, stand_ins | nans)
        except NeedsByValue:
            options.use_sidecars = False
            continue
        if pickler.refused:
            _make_way(pickler, whole_reach(), state, next(iter(roots)))
        elif options.has_segment and state.lacks(pickler.modules):
            state.cover(pickler.modules)
        elif not nans and _PICKLED_NAN in pickler.output.getvalue():
            nans = tables.nans()
        else:
            return pickler, state


def _roots(preamble: object, roots: list[object], afterwards: object) -> list[object]:
    return roots


def modules_in(reach: Reach) -> set[str]:
    """Return the imported modules that the objects in reach come from, or that their code may import."""
    found = own_modules.imported_by(reach.live_functions)
    for node in reach.nodes:
        if is_a(node.obj, types.ModuleType):
            name = str(introspect.instance_dict(node.obj).get("__name__"))
            found.update([name, *modules.submodules_named(name, frozenset(reach.live_words))])
            if origins.is_own_module(name):
                found.update(other for other in origins.editable_module_texts() if other.startswith(name + "."))
        elif type(node.obj) is types.BuiltinFunctionType:
            found.add(str(node.obj.__module__))
        else:
            found.add(introspect.module_name(node.obj))
    return found & sys.modules.keys()


def _idle_globals(reach: Reach) -> set[str]:
    """Return the notebook's globals that no code in a worker seems to use, and that lead to what must stay here."""
    found: set[str] = set()
    for node in reach.nodes:
        if (
            node.is_dormant
            and not node.is_guarded
            and (obstacles.foreseen(node.obj) or obstacles.on_a_device(node.obj))
        ):
            found.update([link.label for link in node.lineage() if link.step == "global"][:1])
    return found - reach.live_globals


def _make_way(pickler: Pickler, reach: Reach, state: ModuleState, first_root: str) -> None:
    """Leave out the refused objects that workers can do without, or raise for those that they cannot."""
    options, has_left_out = pickler.options, False
    for _, refusal, around in pickler.refused:
        # Each is the name of a global, or an edit of a module.
        if spare := [key for key in around if key not in reach.live_globals]:
            has_left_out = True
            if type(spare[-1]) is str:
                options.absent_globals.add(spare[-1])
            else:
                state.lose(spare[-1], refusal)
    if has_left_out:
        return
    refusals: dict[int, Refusal] = {id(obj): refusal for obj, refusal, _ in pickler.refused}
    located = walk.find(reach, refusals.keys())
    made_again = {id(options.is_made_again(node)) for node in located.values()} - {id(None)}
    if made_again and options.in_place_of is None:
        options.in_place_of = lambda obj: (nothing, ()) if id(obj) in made_again else None
        return
    # What a `__getstate__` made on the spot is on no path, so it goes under the first root.
    unplaced = Node(None, None, "root", f"inside {first_root}")
    causes = [(node, refusals[key]) for key, node in located.items()]
    raise Blocked(causes or [(unplaced, refusal) for refusal in refusals.values()])
