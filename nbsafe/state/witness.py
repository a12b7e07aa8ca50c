"""The snapshots of this interpreter, each taken as its package is imported. A kernel has them, and so has a worker.

An import changes other modules too, as when a plug-in adds itself to a table. A worker that makes the same
import gets the same change, and would get it twice if it were also carried. So whatever happens during a
library's import counts as a part of the fresh state, and only the name of that import is kept. The user's own
modules are different: workers do not import them, so what they do to a library counts as a change.
"""

from __future__ import annotations

import contextlib
import gc
import itertools
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator

from nbsafe.base import introspect, libraries, modules, origins, reporting
from nbsafe.base.introspect import instance_dict, package_of
from nbsafe.base.patching import Patches
from nbsafe.state import importlib_bootstrap, scope
from nbsafe.state.holders import Change, Holder
from nbsafe.state.snapshot import Snapshot
from nbsafe.syntax import harm

_FRAMES_OF_AN_IMPORT = 16


class Witness:
    """Takes the snapshots and keeps them."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.snapshots: dict[str, Snapshot] = {}
        self.holders: dict[int, Holder] = {}
        # The packages that were imported unseen, so that their snapshot is not known to be the fresh state.
        self.unseen: set[str] = set()
        # For each import that changed other modules, their names.
        self.import_effects: dict[str, set[str]] = {}
        # The environment variables that imports have set or removed, each with its new value.
        self.variables_set: set[tuple[str, str | None]] = set()
        self.after_import: list[Callable[[], None]] = []
        self._known: set[str] = set()
        self._is_wanted: Callable[[], bool] = bool

    def install(self, patches: Patches, is_wanted: Callable[[], bool]) -> None:
        """Watch imports while `is_wanted` says so. Under fork they go unseen, and cost nothing.

        The snapshots outlive `%unload_ext`, since what was changed before a `%reload_ext` must still be carried.
        """
        self._is_wanted = is_wanted
        self.note_new_modules(were_seen=False)
        if is_wanted():
            self.take([package for package in self.unseen if package in sys.stdlib_module_names])
        importlib_bootstrap.around_library_imports(patches, self._watch)

    def take(self, packages: Iterable[str]) -> None:
        """Take the snapshots of these packages, if they were imported unseen and have none yet."""
        by_package: dict[str, list[str]] = {
            package: [] for package in packages if package in self.unseen and package not in self.snapshots
        }
        if not by_package:
            return
        for name in list(sys.modules):
            if type(name) is str and scope.is_watched(name):
                by_package.get(package_of(name), []).append(name)
        for package, names in by_package.items():
            self.snapshots[package] = Snapshot(package, self.holders)
            self.snapshots[package].add_modules(names)

    def accept_everything(self) -> None:
        """Count all that has happened so far as the fresh state."""
        self.note_new_modules()
        self.take(self.unseen)
        for snapshot in self.snapshots.values():
            snapshot.accept(snapshot.changes())

    def forget(self, names: Iterable[str]) -> None:
        self._known.difference_update(names)

    def start_over(self, packages: set[str]) -> None:
        """Forget these packages, which have become libraries or ceased to be."""
        with self.lock:
            self.forget([name for name in self._known if package_of(name) in packages])
            self.unseen -= packages
            for snapshot in filter(None, [self.snapshots.pop(package, None) for package in packages]):
                for holder in snapshot.holders:
                    self.holders.pop(id(holder.obj), None)

    @contextlib.contextmanager
    def _watch(self, name: str) -> Iterator[None]:
        """Run around the import of a library, and add what it does to other modules to their fresh state."""
        before: dict[Snapshot, dict[Holder, object]] = {}
        with self.lock, reporting.own_faults_skipped("watching an import"):
            for snapshot in self._changeable_by(package_of(name)):
                before[snapshot] = {holder: holder.contents() for holder in snapshot.suspects()}
        # A module that a lazy package loads for a name is wanted for that name, and a worker will do the same.
        frames = itertools.islice(traceback.walk_stack(sys._getframe()), _FRAMES_OF_AN_IMPORT)
        is_for_effect = all(frame.f_code.co_name != "__getattr__" for frame, _ in frames)
        environment = dict(vars(os.environ).get("_data", {}))
        # Collecting takes an eighth of torch's import and finds next to nothing. Saving that pays for its snapshot.
        keeps_all = name in libraries.IMPORTED_AHEAD and self._is_wanted()
        try:
            with _collector_paused(keeps_all=True) if keeps_all else contextlib.nullcontext():
                yield
        finally:
            with self.lock, reporting.own_faults_skipped("watching an import"):
                changed = environment.items() ^ vars(os.environ).get("_data", {}).items()
                self.variables_set |= {(key, os.environ.get(key)) for key in (os.fsdecode(key) for key, _ in changed)}
                for snapshot, seen in before.items():
                    effects = [change for holder in snapshot.suspects() for change in holder.changes(seen.get(holder))]
                    snapshot.accept(effects)
                    if is_for_effect:
                        self._note_effects(name, effects)
                with _collector_paused(keeps_all=keeps_all):
                    self.note_new_modules(were_seen=self._is_wanted())
        for callback in list(self.after_import):
            callback()

    def _changeable_by(self, package: str) -> list[Snapshot]:
        """Return the snapshots to compare around the import of one of a package's modules."""
        # What the main thread does meanwhile could not be told from what another thread's import does.
        is_main = threading.current_thread() is threading.main_thread()
        if not is_main or not self._is_wanted() or not scope.is_watched(package):
            return []
        # Libraries import their own parts on first use, hundreds of times, and those seldom change another library.
        # In the kernel, such a change is then carried needlessly. A worker would undo it for good, so there all count.
        if package in self.snapshots and (origins.notebook.is_kernel or scope.is_foundation(package)):
            return [self.snapshots[package]]
        return [] if package in sys.stdlib_module_names else list(self.snapshots.values())

    def _note_effects(self, name: str, effects: list[Change]) -> None:
        """Remember which import a worker must make to get these changes."""
        effects = [change for change in effects if not change.is_bookkeeping and scope.holds_data(change.place.module)]
        if not effects:
            return
        package = effects[0].place.package
        homes = {
            introspect.module_name(item)
            for change in effects
            for item in change.added
            if introspect.is_definition(item)
        }
        # matplotlib imports a plug-in of Pillow's, and it is the plug-in that a worker needs.
        is_its_own_part = homes and all(package_of(home) == package and home not in self._known for home in homes)
        causes = homes if is_its_own_part else {name}
        for cause in causes:
            self.import_effects.setdefault(cause, set()).update(change.place.module for change in effects)

    def note_new_modules(self, *, were_seen: bool = True) -> None:
        """Add the libraries' modules that have been imported since the last call to their snapshots."""
        new: dict[str, list[str]] = {}
        for name in list(itertools.filterfalse(self._known.__contains__, list(sys.modules))):
            if not _is_being_imported(name):
                self._known.add(name)
                if (
                    type(name) is str
                    and scope.is_watched(name)
                    and not origins.is_own_module(name)
                    and name not in origins.notebook.sidecar_modules
                ):
                    new.setdefault(package_of(name), []).append(name)
        for package, names in new.items():
            if package not in self.snapshots and (not were_seen or package in self.unseen):
                self.unseen.add(package)
            else:
                self.snapshots.setdefault(package, Snapshot(package, self.holders)).add_modules(names)
                # A package of the user's may draw or read something as it is imported, as a library would not.
                if package in names and modules.is_editable(package):
                    self.unseen.add(package)
                if were_seen and origins.notebook.is_kernel:
                    self._note_needed(self.snapshots[package].dependencies)

    def _note_needed(self, packages: set[str]) -> None:
        """Count those of a library's dependencies that were the user's as libraries, unless they seem to write."""
        own = {each for each in packages if origins.is_own_module(each) and not harm.in_module(each)}
        if own:
            modules.needed_by_libraries |= own
            self.start_over(own)


@contextlib.contextmanager
def _collector_paused(*, keeps_all: bool) -> Iterator[None]:
    """Turn the garbage collector off for a block.

    A snapshot makes many objects and no garbage, and the collections that they set off would double its time.
    With `keeps_all` the new objects count as old afterwards, so that the next collection does not go through them.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            if keeps_all and not gc.get_freeze_count():
                gc.freeze()
                gc.unfreeze()
            gc.enable()


def _is_being_imported(name: str) -> bool:
    return bool(getattr(instance_dict(modules.loaded(name)).get("__spec__"), "_initializing", False))


witness = Witness()
