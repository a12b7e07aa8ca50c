"""Pickle some objects together with the state that they need, or say exactly why that cannot be done."""

from __future__ import annotations

import functools
import pickle
import sys
import time
import types
from collections.abc import Mapping
from typing import NamedTuple

from nbsafe.base import introspect, modules, origins
from nbsafe.base.introspect import is_module, name_of_module
from nbsafe.base.reductions import Call, Later, Refusal, nothing
from nbsafe.graph import walk
from nbsafe.graph.walk import Node, Reach
from nbsafe.handles import descriptors
from nbsafe.sidecar import registry
from nbsafe.state import own_modules
from nbsafe.state.places import Place
from nbsafe.transport import obstacles, references, registrations, tables
from nbsafe.transport.cell_globals import UNPICKLES
from nbsafe.transport.library_edits import LibraryEdits
from nbsafe.transport.obstacles import Blocked
from nbsafe.transport.own_copies import OwnCopies
from nbsafe.transport.pickler import NeedsByValue, Options, Pickler
from nbsafe.transport.reach import reach_of

__all__ = ["Blocked", "modules_in", "pack"]

_IMPORTS_BY_NAME = frozenset({"import_module", "__import__", "eval", "exec"})
# What pickle writes for `math.nan` and `np.nan`.
_PICKLED_NAN = pickle.BINFLOAT + bytes.fromhex("7ff8000000000000")


class Packed(NamedTuple):
    """A finished pickle, with the state of modules that went into it."""

    pickler: Pickler
    libraries: LibraryEdits
    own: OwnCopies
    # How long the user's modules took.
    seconds_for_modules: float
    # The processor time that the rest of the pickle took.
    seconds_for_data: float


@descriptors.one_look()
def pack(roots: Mapping[str, object], options: Options, reach: Reach | None = None, *, with_state: bool) -> Packed:
    """Pickle the roots, so that they load as a list. Raises `Blocked`.

    `with_state` adds what the notebook changed in libraries. The user's own modules go with any pickle that has a
    segment. Pickling again is rare: only when the walk, which samples, could not foresee what the pickler met.
    """
    reach = reach or reach_of(roots)
    _refuse_hidden_writers(reach)
    options.with_subclasses = "__subclasses__" in reach.live_words
    options.use_sidecars &= bool(registry.sidecars) and not options.with_subclasses
    options.absent_globals |= _idle_globals(reach)
    literals = references.literals_compared_with_is(reach.live_functions)
    # A kept table is pickled apart from the payload, so its strings would get no stand-ins.
    options.keeps_tables &= not literals
    libraries, own = LibraryEdits(reach, options.imports), OwnCopies(options.imports, options.is_made_again)

    def cover(used: set[str]) -> None:
        own.add(own_modules.needed_with(used))
        if with_state:
            own.add(own_modules.needed_with(libraries.cover(set(own_modules.with_their_imports(used)))))

    if options.has_segment:
        # A pool's tasks may name any module, and cannot bring its copy.
        may_need_any = options.with_stamps or _may_import_unseen(reach)
        cover(modules_in(reach).union(own_modules.every_one() if may_need_any else ()))
    whole_reach = functools.cache(lambda: reach_of(roots, exhaustive=True))
    nans: dict[int, Call] = {}
    while True:
        pickler, times, started = Pickler(options), list[float](), time.thread_time()
        stand_ins = tables.stand_ins(tables.in_reach(reach), pickler.regions) if options.keeps_tables else {}
        preamble = []
        if options.has_segment:
            copies = _timed(own.preamble(), times)
            registered = (
                registrations.entries(reach.live_words, options.absent_globals, is_for_a_loader=not options.with_stamps)
                if with_state
                else []
            )
            preamble = [registered, libraries.plain_edits(), copies, libraries.edits_with_users_code()]
        try:
            contents = Call(_roots, preamble, list(roots.values()), Later(pickler.losses.comparison))
            pickler.write(contents, stand_ins | nans | literals)
        except NeedsByValue:
            options.use_sidecars = False
            continue
        lacks_own = any(map(origins.is_own_module, pickler.modules - options.imports.copied))
        if options.has_segment and (lacks_own or (with_state and libraries.lacks(pickler.modules))):
            cover(pickler.modules)
        elif pickler.refused:
            _make_way(pickler, whole_reach(), libraries, own, next(iter(roots)))
        elif not nans and _PICKLED_NAN in pickler.output.getvalue():
            nans = tables.nans()
        else:
            for_modules = times[1] - times[0] if times else 0.0
            return Packed(pickler, libraries, own, for_modules, time.thread_time() - started - for_modules)


def _timed(part: object, times: list[float]) -> list[object]:
    def note() -> None:
        times.append(time.perf_counter())

    return [Later(note), part, Later(note)]


def _may_import_unseen(reach: Reach) -> bool:
    """Whether workers may import a module that no code names. If this is wrong, such an import is refused."""
    imported = {name for function in reach.live_functions for name in introspect.code_names(function.__code__).imports}
    return not imported <= sys.modules.keys() or not reach.live_words.isdisjoint(_IMPORTS_BY_NAME | UNPICKLES)


def _refuse_hidden_writers(reach: Reach) -> None:
    """Refuse a handle with unsaved or ongoing writes, though its holder's own pickling would leave it out.

    That pickling opens the file again, perhaps in the way that empties it.
    """
    hidden = [node for node in reach.nodes if node.is_guarded and node.is_opaque and not node.is_dormant]
    causes = [(node, obstacles.foreseen(node.obj)) for node in hidden]
    if unsafe := [(node, why) for node, why in causes if why and not obstacles.may_be_opened_again(node.obj, why)]:
        raise Blocked(unsafe)


def _roots(preamble: object, roots: list[object], afterwards: object) -> list[object]:
    return roots


def modules_in(reach: Reach) -> set[str]:
    """Return the imported modules that the objects in reach come from, or that their code may import."""
    found = own_modules.imported_by(reach.live_functions)
    for node in reach.nodes:
        if is_module(node.obj):
            name = name_of_module(node.obj)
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


def _make_way(pickler: Pickler, reach: Reach, libraries: LibraryEdits, own: OwnCopies, first_root: str) -> None:
    """Leave out the refused objects that workers can do without, or raise for those that they cannot."""
    options, has_left_out, in_modules = pickler.options, False, []
    for obj, refusal, around in pickler.refused:
        # Each is the name of a cell's global, the place of a module's, or an edit of a library.
        for key in [key for key in around if key not in reach.live_globals][-1:]:
            has_left_out = True
            if type(key) is str:
                options.absent_globals.add(key)
            elif type(key) is Place:
                in_modules.append((obj, refusal, key))
            else:
                libraries.lose(key, refusal)
    if in_modules:
        own.make_way(in_modules, reach)
    if has_left_out:
        return
    refusals: dict[int, Refusal] = {id(obj): refusal for obj, refusal, _ in pickler.refused}
    located = walk.find(reach, refusals.keys())
    made_again = {id(options.is_made_again(node)) for node in located.values()} - {id(None)}
    if made_again - options.imports.stand_ins.keys():
        options.imports.stand_ins.update(dict.fromkeys(made_again, (nothing, ())))
        return
    # What a `__getstate__` made on the spot is on no path, so it goes under the first root.
    unplaced = [(Node(obj, None, "root", f"something inside {first_root}"), why) for obj, why, _ in pickler.refused]
    raise Blocked([(node, refusals[key]) for key, node in located.items()] or unplaced)
