"""The state of imported modules, as a part of a payload.

The user's own modules, and each edit of a library with the user's code in it, go into the payload's own pickle, so
that a worker gets one copy of each class. All other edits are pickled apart, module by module. They can then wait
until a worker imports that module, and one that fails to load cannot take the dataset with it.
"""

from __future__ import annotations

import contextlib
import importlib
import pickle
import sys
from typing import Any

from nbsafe import introspect, origins, receiver, reporting
from nbsafe.graph import edges
from nbsafe.graph.walk import Node, Reach
from nbsafe.introspect import MISSING
from nbsafe.reductions import Call, Dispensable, Reduction, Refusal
from nbsafe.state import carrying, import_harm, own_modules, own_values, scope
from nbsafe.state.places import Edit, Place
from nbsafe.state.witness import witness
from nbsafe.transport import objects, obstacles, references
from nbsafe.transport.pickler import Options, Pickler

_UNSEEN = (
    "It was imported before nbsafe was loaded, and a new interpreter could not show what has changed in it since ({})."
)


class ModuleState:
    """What a worker must import and edit before it loads the objects in `reach`. It keeps `options.imports` true."""

    def __init__(self, reach: Reach, options: Options, *, with_libraries: bool) -> None:
        self._reach, self._options, self._with_libraries = reach, options, with_libraries
        self._used: set[str] = set()
        self._steps: list[Call | Edit] = []
        self._lost: set[Edit] = set()

    def lacks(self, met: set[str]) -> bool:
        """Whether the pickler met one of the user's modules, or a library, that is not covered."""
        known = {name.partition(".")[0] for name in self._used}
        packages = {name.partition(".")[0] for name in met - self._options.imports.copied} - known
        is_new_library = any(scope.is_watched(package) and not scope.is_foundation(package) for package in packages)
        return is_new_library or not set(own_modules.needed_with(met)) <= {*self._own, *self._options.imports.copied}

    def cover(self, used: set[str]) -> None:
        """Work out the state anew, with these modules among those in use."""
        if self._options.with_stamps:
            # A pool's tasks may name any module, and cannot bring its copy.
            used = {*used, *own_modules.harmful()}
        self._used.update(own_modules.with_their_imports(used))
        self._own = own_modules.needed_with(self._used)
        copied = {name for name in self._own if self._harm_under(name)}
        self._is_new = {
            e: new for name in self._own if name not in copied for e, new in own_values.Differences(name).edits.items()
        }
        carried = carrying.Carried()
        if self._with_libraries:
            with reporting.own_faults_skipped("giving workers what the notebook changed in libraries"):
                carried = carrying.needed_by(self._used)
        self.imports, self._changes = carried.imports, carried.edits
        # What is lost and would be missed, by its label.
        self.missed = {package: Refusal("", _UNSEEN.format(error), "") for package, error in carried.unknown.items()}
        news = [*self._changes, *filter(self._is_new.get, self._is_new)]
        edited = {
            (id(edit.place.value()), key) for edit in news if edit.action in ("put", "drop") for key in edit.value
        }
        self._options.imports = references.Imports(edited, copied)
        waiting, with_users_code, met = self._pickle_apart()
        # A module that only patched a library is not imported, since stock spawn would not import it either.
        needed = own_modules.needed_with([*self._own, *met])
        copied.update(set(needed) - set(self._own))
        self._steps = []
        for name in needed:
            self._steps += own_values.whole(name, needed) if name in copied else [Call(import_if_possible, name)]
        # Settings come first, since loading an object may read them.
        own_edits = sorted(self._is_new, key=lambda edit: not edges.is_plain(edit.value))
        self._steps += [Call(_apply_when_imported, waiting), *with_users_code, *own_edits]

    def preamble(self) -> list[object]:
        """Return what gives a worker the state as it is loaded."""
        steps = (step for step in self._steps if step not in self._lost)
        return [Dispensable(step, Call(_apply, step)) if type(step) is Edit else step for step in steps]

    def lose(self, edit: Edit, refusal: Refusal) -> None:
        """Do without an edit that cannot cross, and note if it would be missed. Raises `Blocked`."""
        self._lost.add(edit)
        live = [node.obj for node in self._reach.nodes if not node.is_dormant]
        if change := self._changes.get(edit):
            change.notes["refusal"] = refusal
            self._lost.update(carrying.flags_that_go_with(change, self._changes))
            words = frozenset({*self._reach.live_words, *map(introspect.short_name, live)})
            if words not in change.notes:
                change.notes[words] = carrying.is_missed(change, self._used, words)
            if change.notes[words]:
                self.missed[edit.label] = refusal
        elif edit.place.module in self._options.imports.copied and edit in self._steps:
            self._do_without_copy(edit, refusal, live)
        elif edit in self._is_new and edit.action == "put" and not self._reach.live_words.isdisjoint(edit.value):
            # The worker's own import leaves None there, and its code would then open the file again.
            if obstacles.would_be_emptied(refusal, self._reach.live_words):
                raise obstacles.Blocked([(Node(None, None, "root", edit.label), refusal)])
            if self._is_new[edit]:
                self.missed[edit.label] = refusal

    def _harm_under(self, name: str) -> str:
        """Say why a module in use must be copied: it or one of its parts could do harm.

        A package may import from its part, so it cannot run before the part is filled, which needs the package.
        """
        parts = (part for part in self._own if f"{part}.".startswith(f"{name}."))
        return next(filter(None, map(import_harm.of, parts)), "")

    def _do_without_copy(self, edit: Edit, refusal: Refusal, live: list[object]) -> None:
        """Refuse the epoch if it needs this value, since a copied module makes none of its own to fall back on."""
        ((name, value),), harm = edit.value.items(), self._harm_under(edit.place.module)
        why = f"Workers do not import {edit.place.module} to make their own, since {harm or 'no dataset names it'}."
        if harm and (edit.label in self._reach.module_globals or id(value) in map(id, live)):
            fix = "Move what writes into a function, and call that from the notebook."
            cause = Node(None, None, "root", edit.label), Refusal(refusal.what, f"{refusal.reason} {why}", fix)
            raise obstacles.Blocked([cause])
        self._steps[self._steps.index(edit)] = Edit("put", edit.place, {name: Call(objects.Absent, edit.label, why)})

    def _pickle_apart(self) -> tuple[dict[str, bytes], list[Edit], set[str]]:
        """Return each library's pickled edits, the edits that hold the user's code, and the modules that those name."""
        by_module: dict[str, list[Edit]] = {}
        for edit, change in self._changes.items():
            by_module.setdefault(edit.place.module, []).append(edit)
            if change and "refusal" in change.notes:
                self.lose(edit, change.notes["refusal"])
        waiting, with_users_code, met = {}, [], set()
        for module, group in by_module.items():
            pickler = self._pickled(group)
            if pickler.refused or _has_users_code(pickler):
                for edit in group:
                    alone = self._pickled([edit])
                    if _has_users_code(alone):
                        with_users_code.append(edit)
                        met.update(alone.modules)
                    elif alone.refused:
                        self.lose(edit, alone.refused[0][1])
                pickler = self._pickled([edit for edit in group if edit not in with_users_code])
            waiting[module] = pickler.output.getvalue()
        return waiting, with_users_code, met

    def _pickled(self, edits: list[Edit]) -> Pickler:
        imports = self._options.imports
        options = Options(has_segment=False, with_globals=False, in_place_of=self._by_its_place, imports=imports)
        return Pickler(options).write([edit for edit in edits if edit not in self._lost])

    def _by_its_place(self, obj: object) -> Reduction | None:
        """Name an object that a library's import made. A worker has it too, and code may know it by its identity."""
        holder = witness.holders.get(id(obj))
        if holder is None or introspect.is_definition(obj) or not holder.place.steps or holder.place.value() is not obj:
            return None
        *above, last = holder.place.steps
        is_replaced = (id(Place(holder.place.module, tuple(above)).value()), last) in self._options.imports.edited
        return None if is_replaced else (_found_at, (holder.place,))


def _has_users_code(pickler: Pickler) -> bool:
    return any(map(origins.is_users_code, pickler.definitions)) or any(map(origins.is_own_module, pickler.modules))


def _found_at(place: Place) -> Any:
    importlib.import_module(place.module)
    if (found := place.value()) is MISSING:
        raise LookupError(f"{place} is not there")
    return found


def import_if_possible(name: str) -> None:
    """Import a module now, even if only a function would, since its top level may set a seed."""
    # If the payload needs it, loading that imports it again, where the failure can be reported.
    with contextlib.suppress(Exception):
        importlib.import_module(name)


def _apply_when_imported(waiting: dict[str, bytes]) -> None:
    def apply_for_what_is_imported() -> None:
        for module in [module for module in waiting if module in sys.modules]:
            try:
                # Loading may import, and so come here again.
                if pickled := waiting.pop(module, None):
                    for edit in pickle.loads(pickled):
                        _apply(edit)
            except Exception as error:
                message = f"nbsafe: what the notebook changed in {module} could not be given to a worker ({error!r})."
                print(message, file=sys.stderr)

    receiver.current.patches.add_to(witness.after_import, apply_for_what_is_imported)
    apply_for_what_is_imported()


def _apply(edit: Edit) -> None:
    edit.apply(receiver.current.patches, receiver.current.originals)
