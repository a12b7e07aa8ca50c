"""What the notebook changed in libraries, as a part of a payload.

Most edits are pickled apart, module by module. They can then wait until a worker imports that module, and one that
fails to load cannot take the dataset with it. An edit with the user's code in it goes into the payload's own pickle,
so that a worker gets one copy of each class.
"""

from __future__ import annotations

import contextlib
import importlib
import pickle
import sys
from typing import Any

from nbsafe.base import introspect, origins, receiver, reporting
from nbsafe.base.introspect import MISSING, package_of
from nbsafe.base.reductions import Call, Dispensable, Reduction, Refusal
from nbsafe.graph.walk import Reach
from nbsafe.state import carrying, editing, scope
from nbsafe.state.holders import Change
from nbsafe.state.places import Edit, Place
from nbsafe.state.witness import witness
from nbsafe.transport import references
from nbsafe.transport.pickler import Options, Pickler

_UNSEEN = (
    "It was imported before nbsafe was loaded, and a new interpreter could not show what has changed in it since ({})."
)


class LibraryEdits:
    """The edits of libraries that a worker needs for the objects in `reach`."""

    def __init__(self, reach: Reach, imports: references.Imports) -> None:
        self._reach, self._imports = reach, imports
        self._used: set[str] = set()
        self._changes: dict[Edit, Change | None] = {}
        self._lost: set[Edit] = set()
        # For each module, the edits that are pickled apart.
        self._waiting: dict[str, bytes] = {}
        self._with_users_code: list[Edit] = []
        # The modules to import for what their import does to other libraries.
        self.to_import: list[str] = []
        # What cannot be sent and would be missed, by its label.
        self.missed: dict[str, Refusal] = {}

    def lacks(self, modules: set[str]) -> bool:
        """Whether one of these modules belongs to a library that has not been looked at."""
        packages = {package_of(name) for name in modules if not origins.is_own_module(name)}
        packages -= {package_of(name) for name in self._used}
        return any(scope.is_watched(package) and not scope.is_foundation(package) for package in packages)

    def cover(self, used: set[str]) -> set[str]:
        """Work the edits out anew, with these modules among those in use.

        Return the modules that the edits with the user's code name. Those are then in use too.
        """
        self._used |= used
        carried = carrying.Carried()
        with reporting.own_faults_skipped("giving workers what the notebook changed in libraries"):
            carried = carrying.needed_by(self._used)
        self.to_import, self._changes = carried.imports, carried.edits
        self.missed = {package: Refusal("", _UNSEEN.format(error), "") for package, error in carried.unknown.items()}
        # A library's function that an edit replaces must not be sent by its name, which would find the replacement.
        by_name = [edit for edit in self._changes if edit.action in ("put", "drop")]
        self._imports.edited = {(id(edit.place.value()), key) for edit in by_name for key in edit.value}
        by_module: dict[str, list[Edit]] = {}
        for edit, change in self._changes.items():
            by_module.setdefault(edit.place.module, []).append(edit)
            if change and "refusal" in change.notes:  # An earlier epoch found that it cannot be sent.
                self.lose(edit, change.notes["refusal"])
        self._waiting, self._with_users_code = {}, []
        return {name for module, edits in by_module.items() for name in self._pickle_apart(module, edits)}

    def plain_edits(self) -> Call:
        """Return what makes the edits that hold none of the user's code, each once its module is imported."""
        return Call(_apply_when_imported, self._waiting)

    def edits_with_users_code(self) -> list[Dispensable]:
        return [Dispensable(edit, Call(_apply, edit)) for edit in self._with_users_code if edit not in self._lost]

    def lose(self, edit: Edit, refusal: Refusal) -> None:
        """Do without an edit that cannot be sent, and note if it would be missed."""
        self._lost.add(edit)
        if (change := self._changes.get(edit)) is None:
            return
        change.notes["refusal"] = refusal
        self._lost.update(editing.flags_that_go_with(change, self._changes))
        in_use = (introspect.short_name(node.obj) for node in self._reach.nodes if not node.is_dormant)
        words = frozenset({*self._reach.live_words, *in_use})
        if words not in change.notes:  # Judging it reads the library's source, so the answer is kept.
            change.notes[words] = editing.is_missed(change, self._used, words)
        if change.notes[words]:
            self.missed[edit.label] = refusal

    def _pickle_apart(self, module: str, edits: list[Edit]) -> set[str]:
        """Pickle one module's edits, less those with the user's code. Return the modules that those name."""
        named: set[str] = set()
        # Nearly always they all pickle at once. Only otherwise is each one tried alone.
        together = self._pickled(edits)
        if together.refused or _has_users_code(together):
            for edit in edits:
                alone = self._pickled([edit])
                if _has_users_code(alone):
                    self._with_users_code.append(edit)
                    named |= alone.modules
                elif alone.refused:
                    self.lose(edit, alone.refused[0][1])
            together = self._pickled([edit for edit in edits if edit not in self._with_users_code])
        self._waiting[module] = together.output.getvalue()
        return named

    def _pickled(self, edits: list[Edit]) -> Pickler:
        options = Options(has_segment=False, with_globals=False, in_place_of=self._by_its_place, imports=self._imports)
        return Pickler(options).write([edit for edit in edits if edit not in self._lost])

    def _by_its_place(self, obj: object) -> Reduction | None:
        """Name an object that a library's import made. A worker has it too, and code may know it by its identity."""
        holder = witness.holders.get(id(obj))
        if holder is None or introspect.is_definition(obj) or not holder.place.steps or holder.place.value() is not obj:
            return None
        *above, last = holder.place.steps
        is_replaced = (id(Place(holder.place.module, tuple(above)).value()), last) in self._imports.edited
        return None if is_replaced else (_found_at, (holder.place,))


def _has_users_code(pickler: Pickler) -> bool:
    return any(map(origins.is_users_code, pickler.definitions)) or any(map(origins.is_own_module, pickler.modules))


def _found_at(place: Place) -> Any:
    importlib.import_module(place.module)
    if (found := place.value()) is MISSING:
        raise LookupError(f"{place} is not there")
    return found


def import_if_possible(name: str) -> None:
    # If the payload needs it, loading that imports it again, where the failure can be reported.
    with contextlib.suppress(Exception):
        importlib.import_module(name)


def _apply_when_imported(waiting: dict[str, bytes]) -> None:
    """In a worker: make each module's edits now if the module is there, and otherwise right after its import."""
    # While the payload loads, it finishes these edits' objects along with its own. Later they are finished here.
    has_loaded: list[bool] = []
    receiver.current.afterwards.append(lambda: has_loaded.append(True))

    def apply_for_what_is_imported() -> None:
        for module in [module for module in waiting if module in sys.modules]:
            try:
                # Loading may import, and so come here again.
                if pickled := waiting.pop(module, None):
                    for edit in pickle.loads(pickled):
                        _apply(edit)
                    if has_loaded:
                        receiver.finish_loading()
            except Exception as error:
                reporting.say(f"what the notebook changed in {module} could not be given to a worker ({error!r}).")

    receiver.current.patches.add_to(witness.after_import, apply_for_what_is_imported)
    apply_for_what_is_imported()


def _apply(edit: Edit) -> None:
    edit.apply(receiver.current.patches, receiver.current.originals)
