"""A payload: everything that a new process needs in order to stand where the kernel stands."""

from __future__ import annotations

import builtins
import functools
import gc
import io
import linecache
import pickle
import sys
import time
import types
import warnings
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from nbsafe.base import introspect, modules, receiver
from nbsafe.base.origins import Cell, notebook
from nbsafe.base.patching import Patches
from nbsafe.base.reductions import Call
from nbsafe.base.settings import settings
from nbsafe.graph import memory
from nbsafe.graph.walk import Node, Reach
from nbsafe.state import own_modules
from nbsafe.state.process_settings import ProcessState
from nbsafe.state.witness import witness
from nbsafe.transport import (
    arrays,
    finalizers,
    library_edits,
    losses,
    packing,
    segments,
    shared_values,
    stand_ins,
    tables,
)
from nbsafe.transport.pickler import Options, Pickler, Unpickler
from nbsafe.transport.reach import reach_of


class _Header:
    """Plain data about the sender, which a child takes on before it imports anything."""

    def __init__(self, pickler: Pickler, imports: list[str], places: receiver.Places, *, for_tasks: bool) -> None:
        self.places, self.buffers, self._imports = places, pickler.regions.buffers, imports
        self.state = ProcessState.capture()
        self._own_files = own_modules.files(pickler.options.imports.copied)
        self._libraries = own_modules.libraries_off_the_path([*witness.snapshots, *witness.unseen])
        self._imported_modules = modules.imported_by_workers()
        self._cell_numbers = {
            file: notebook.cell_numbers[file] for file in pickler.files & notebook.cell_numbers.keys()
        }
        self._sources = {file: linecache.getlines(file) for file in self._cell_numbers}
        self._cells = [(cell.number, cell.filename, cell.source) for cell in notebook.cells if for_tasks]
        self._sidecar_modules = set() if pickler.options.use_sidecars else set(map(str, notebook.sidecar_modules))

    def apply(self, patches: Patches) -> None:
        self.state.apply(patches)
        main = types.ModuleType("__main__")
        vars(main).update(stand_ins.IN_PLACE_OF_IPYTHON, __builtins__=builtins)
        patches.on_undo(vars(main).clear)
        patches.on_undo(sys.modules.update, dict.fromkeys(("__main__", "__mp_main__"), sys.modules["__main__"]))
        sys.modules["__main__"] = sys.modules["__mp_main__"] = main
        notebook.reset(vars(main))
        notebook.sidecar_modules, notebook.cell_numbers = self._sidecar_modules, self._cell_numbers
        for cell in self._cells:
            notebook.add_cell(Cell(*cell))
        for file, lines in self._sources.items():
            linecache.cache[file] = sum(map(len, lines)), None, lines, file
            patches.on_undo(linecache.cache.pop, file, None)
        patches.add_to(sys.meta_path, own_modules.Finder(self._libraries | self._own_files), first=True)
        settings.import_modules = self._imported_modules
        for name in self._imports:
            library_edits.import_if_possible(name)


class Payload:
    """Made once for all the workers of an epoch. Its maker holds its segments, and releases them."""

    def __init__(
        self,
        roots: Mapping[str, object],
        reach: Reach | None = None,
        *,
        for_tasks: bool = False,
        is_made_again: Callable[[Node], object | None] = lambda _: None,
    ) -> None:
        """Pack the roots. `for_tasks`: the child may be sent more code later, and may start workers of its own."""
        if for_tasks:
            options = Options(with_stamps=True, passes_sockets=True)
        else:
            options = Options(use_sidecars=True, keeps_tables=True, is_made_again=is_made_again)
        reach = reach or reach_of(roots)
        packed = packing.pack(roots, options, reach, with_state=True)
        pickler, libraries, copies, self.seconds_for_modules, self.seconds_for_data = packed
        started = time.thread_time()
        self.repaired, self.modules = pickler.repaired, {*pickler.modules, *libraries.to_import}
        self.uncarried = libraries.missed | dict(losses.frozen_globals(reach))
        self.copied_modules, self.modules_run_again = options.imports.copied, copies.run_again
        # A batch may bring these home after their cell has been run again.
        self.definitions = pickler.definitions
        self.measured = [obj for obj, _ in pickler.losses.measured]
        self._inherited, self._tables, self._imports = pickler.inherited, pickler.regions.tables, options.imports
        self.segments: list[segments.Segment] = []
        # It may be collected along with an iterator, with nobody left to release it.
        self._release = introspect.Forgetting(self, _release_all, self.segments)
        try:
            places, pieces, arrays_end = pickler.regions.lay_out(self.segments)
            head = pickle.dumps(_Header(pickler, libraries.to_import, places, for_tasks=for_tasks), 5)
            body = pickler.output.getvalue()
            self.segments.insert(0, own := segments.acquire(arrays_end + len(head) + len(body)))
            own.fill(pieces, arrays_end, head, body)
            self._pickles = slice(arrays_end, arrays_end + len(head) + len(body))
            self.seconds_for_data += time.thread_time() - started
        except BaseException:
            self.release()
            raise

    def keep_for(self, owner: weakref.ref[Any]) -> None:
        """Keep the tables and the segment for later epochs, for as long as this dataset lives."""
        self.segments[0].owner = owner
        tables.keep(self._tables, owner)

    def release(self) -> None:
        self._release()

    def position_of(self, inherited: object) -> int:
        """Return where a child finds this lock or queue, even if the rest of the payload fails to load."""
        return list(map(id, self._inherited)).index(id(inherited))

    def for_child(self, reduction: Any) -> Call:
        """Return what loads as a `Parcel` in the child that `reduction`'s package is starting."""
        reducers = dict(reduction.ForkingPickler._extra_reducers)
        if heap := sys.modules.get("multiprocessing.heap"):
            reducers[heap.Arena] = functools.partial(shared_values.reduce_arena, reduction)
        # A shared value names its class, which may be a cell's.
        options = Options(
            has_segment=False, with_stamps=True, passes_sockets=True, reducers=reducers, imports=self._imports
        )
        pickler = packing.pack({"a shared object": self._inherited}, options, with_state=False).pickler
        sources = [segment.for_child(reduction) for segment in self.segments]
        return Call(Parcel, sources, self._pickles, pickler.output.getvalue())


def _release_all(held: list[segments.Segment]) -> None:
    for segment in held:
        segment.release()


@dataclass
class Parcel:
    """A payload in a child. It holds bytes, so that a failure to load them comes where it can be reported."""

    sources: list[segments.Source]
    # Where the header and then the body lie in the first segment.
    pickles: slice
    inherited: bytes

    def open(self) -> list[Any]:
        """Take on the sender's state, and return the payload's roots."""
        here = receiver.current
        here.memories = [source.map() for source in self.sources]
        here.memory_spans = [range(start := memory.address_of(each), start + len(each)) for each in here.memories]
        here.is_read_only = any(memoryview(each).readonly for each in here.memories)
        stream = io.BytesIO(here.memories[0][self.pickles])
        header: _Header = pickle.load(stream)
        here.places = header.places
        header.apply(here.patches)
        # torch warns of memory that is read-only, which the user has not asked for. The filters are set anew below.
        warnings.filterwarnings("ignore", "The given (buffer|NumPy array) is not writable")
        # Collecting while a million new objects arrive would double the time, and find nothing.
        gc.disable()
        try:
            (here.inherited,) = Unpickler(io.BytesIO(self.inherited)).load()
            # If loading fails, the unpickler holds what it has made until that is disarmed.
            unpickler = Unpickler(stream, buffers=[arrays.region(*each) for each in header.buffers])
            with finalizers.disarmed():
                roots: list[Any] = unpickler.load()
        finally:
            gc.enable()
        header.state.apply_after_imports(has_own_modules=bool(here.modules_run or settings.import_modules))
        receiver.finish_loading()
        return roots
