"""The state of imported modules, as a part of a payload.

An edit with the user's code in it goes into the payload's own pickle, so that a worker gets one copy of each
class. All others are pickled apart, module by module. They can then wait until a worker imports that module,
and one that fails to load cannot take the dataset with it.
"""

from __future__ import annotations

import contextlib
import importlib
import pickle
import sys
from collections.abc import Iterable
from typing import Any

from nbsafe import introspect, origins, receiver, reporting
from nbsafe.graph import edges
from nbsafe.graph.walk import Reach
from nbsafe.introspect import MISSING
from nbsafe.reductions import Refusal
from nbsafe.state import carrying, own_modules, spared_files
from nbsafe.state.places import Edit, Place
from nbsafe.state.snapshot import Change
from nbsafe.state.witness import witness
from nbsafe.transport import obstacles
from nbsafe.transport.pickler import Options, Pickler


class ModuleState:
    """For a payload that uses these modules."""

    def __init__(self, used_modules: set[str], reach: Reach) -> None:
        self.own = own_modules.needed_with(used_modules)
        self.used = set(own_modules.with_their_imports(used_modules))
        self._reach = reach
        carried = carrying.Carried()
        with reporting.own_faults_skipped("giving workers what the notebook changed in libraries"):
            carried = carrying.needed_by(self.used)
        self.imports, self._changes = carried.imports, carried.edits
        # What is lost and would be missed, by its label.
        self.missed = {
            package: Refusal(
                "",
                "It was imported before nbsafe was loaded, and a new interpreter could not show what has changed "
                f"in it since ({error}).",
                "",
            )
            for package, error in carried.unknown.items()
        }
        self._is_new = {edit: is_new for name in self.own for edit, is_new in own_modules.state_of(name)}
        # (id of a module or class, attribute) for each place where the kernel may differ from a fresh import.
        self.edited = {
            (id(edit.place.value()), key)
            for edit in (*self._changes, *self._is_new)
            for key in (edit.value if edit.action in ("put", "drop") else ())
            if type(key) is str and (edit in self._changes or self._is_new[edit])
        }
        # Settings come first, since loading an object may read them.
        self.in_the_payload = sorted(self._is_new, key=lambda edit: not edges.is_plain(edit.value))
        self.waiting: dict[str, bytes] = {}
        self._pickle_apart(list(self._changes))

    def lose(self, edit: Edit, refusal: Refusal) -> None:
        self.in_the_payload = [other for other in self.in_the_payload if other is not edit]
        if change := self._changes.pop(edit, None):
            change.notes["refusal"] = refusal
            for flag in carrying.flags_that_go_with(change, self._changes):
                del self._changes[flag]
        if self._is_missed(edit, change):
            self.missed[edit.label] = refusal

    def lose_what_holds(self, refused: set[int]) -> bool:
        """For edits in which no walk finds the fault: only pickling each one alone shows it. False if none has one."""
        failures = [
            (edit, refusal)
            for edit in self.in_the_payload
            for obj, refusal in self._pickled([edit]).refused
            if obj is None or id(obj) in refused
        ]
        for edit, refusal in failures:
            self.lose(edit, refusal)
        return bool(failures)

    def _is_missed(self, edit: Edit, change: Change | None) -> bool:
        if change is None:
            return self._is_new.get(edit, False) and not self._reach.live_words.isdisjoint(edit.value)
        names = {introspect.short_name(node.obj) for node in self._reach.nodes if not node.is_dormant}
        words = frozenset(self._reach.live_words | names)
        if words not in change.notes:
            change.notes[words] = carrying.is_missed(change, self.used, words)
        return bool(change.notes[words])

    def _pickle_apart(self, edits: list[Edit]) -> None:
        by_module: dict[str, list[Edit]] = {}
        for edit in edits:
            if (change := self._changes.get(edit)) and (refusal := change.notes.get("refusal")):
                self.lose(edit, refusal)
        for edit in filter(self._changes.__contains__, edits):
            by_module.setdefault(edit.place.module, []).append(edit)
        for module, group in by_module.items():
            pickler = self._pickled(group)
            if pickler.refused or pickler.has_users_code():
                tried = {edit: self._pickled([edit]) for edit in group}
                for edit in (edit for edit in group if tried[edit].refused and not tried[edit].has_users_code()):
                    self.lose(edit, tried[edit].refused[0][1])
                group = [edit for edit in group if edit in self._changes]
                self.in_the_payload[:0] = [edit for edit in group if tried[edit].has_users_code()]
                pickler = self._pickled([edit for edit in group if not tried[edit].has_users_code()])
            self.waiting[module] = pickler.output.getvalue()

    def _pickled(self, edits: list[Edit]) -> _StatePickler:
        pickler = _StatePickler(Options(has_segment=False, with_globals=False, edited=self.edited))
        try:
            pickler.dump(edits)
        except (pickle.PicklingError, RuntimeError) as error:
            pickler.refused.append((None, obstacles.unpicklable(edits[0].value, error)))
        return pickler


class _StatePickler(Pickler):
    def reducer_override(self, obj: Any) -> Any:
        """An object that a library's import made is there in the worker too, and code may know it by its identity."""
        holder = None if introspect.is_definition(obj) else witness.holders.get(id(obj))
        if (
            holder is not None
            and holder.place.steps
            and holder.place.value() is obj
            and not _is_replaced(holder.place, self.options)
        ):
            return _found_at, (holder.place,)
        return super().reducer_override(obj)

    def has_users_code(self) -> bool:
        return any(map(origins.is_notebook_code, self.definitions)) or any(map(origins.is_own_module, self.modules))


def _is_replaced(place: Place, options: Options) -> bool:
    return (id(Place(place.module, place.steps[:-1]).value()), place.steps[-1]) in options.edited


def _found_at(place: Place) -> Any:
    importlib.import_module(place.module)
    if (found := place.value()) is MISSING:
        raise LookupError(f"{place} is not there")
    return found


def take_on(imports: list[str], own: list[str], waiting: dict[str, bytes]) -> None:
    """In a child. The user's modules come now even if a function imports them later, since one may set a seed
    as it runs.
    """
    _import_all(imports)
    with spared_files.files_spared() if own else contextlib.nullcontext():
        _import_all(own)

    def apply_for_what_is_imported() -> None:
        for module in [module for module in waiting if module in sys.modules]:
            if pickled := waiting.pop(module, None):
                try:
                    for edit in pickle.loads(pickled):
                        apply(edit)
                except Exception as error:
                    print(
                        f"nbsafe: what the notebook changed in {module} could not be given to a worker ({error!r}).",
                        file=sys.stderr,
                    )

    receiver.current.patches.add_to(witness.after_import, apply_for_what_is_imported)
    apply_for_what_is_imported()


def _import_all(names: Iterable[str]) -> None:
    for name in names:
        # If the payload needs it, loading that imports it again, where the failure can be reported.
        with contextlib.suppress(Exception):
            importlib.import_module(name)


def apply(edit: Edit) -> None:
    edit.apply(receiver.current.patches, receiver.current.originals)
