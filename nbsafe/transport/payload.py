"""A payload: everything that a new process needs in order to stand where the kernel stands."""

from __future__ import annotations

import builtins
import gc
import linecache
import pickle
import sys
import types
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from nbsafe import introspect, modules, origins, receiver
from nbsafe.graph import kinds
from nbsafe.graph.walk import Node, Reach
from nbsafe.origins import Cell, notebook
from nbsafe.reductions import Call
from nbsafe.state import own_modules
from nbsafe.state.process_settings import ProcessState
from nbsafe.state.witness import witness
from nbsafe.transport import arrays, c_structures, messages, module_state, nans, packing, segments, shared_blocks
from nbsafe.transport.pickler import Options, Pickler


@dataclass
class _Header:
    """Plain data, applied before anything is imported."""

    state: ProcessState
    own_files: dict[str, own_modules.Found]
    libraries: dict[str, own_modules.Found]
    edited_packages: set[str]
    # The modules to import for their effects, the user's own, and the edits that wait for each library.
    module_state: tuple[list[str], list[str], dict[str, bytes]]
    sources: dict[str, list[str]]
    cells: list[tuple[int, str, str]]
    cell_numbers: dict[str, int]
    sidecar_modules: set[str]
    places: list[tuple[int, int]]
    buffers: list[tuple[int, int]]
    body: tuple[int, int]
    keeps_nans: bool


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
        """`for_tasks`: the child may be sent more code later, and may start workers of its own."""
        options = (
            Options(with_stamps=True, passes_sockets=True)
            if for_tasks
            else Options(use_sidecars=True, keeps_tables=True, is_made_again=is_made_again)
        )
        packed = packing.pack(roots, options, reach, with_state=True)
        pickler, state = packed.pickler, packed.state
        assert state is not None
        self.repaired, self.uncarried, self.modules = pickler.repaired, state.missed, {*pickler.modules, *state.imports}
        # A batch may bring these home after their cell has been run again.
        self.definitions = pickler.definitions
        self._inherited = pickler.inherited
        self.measured = [obj for obj, _ in pickler.losses.measured]
        self._tables = pickler.regions.tables
        self.segments: list[segments.Segment] = []
        try:
            self._write(pickler, state, for_tasks=for_tasks)
        except BaseException:
            self.release()
            raise

    def _write(self, pickler: Pickler, state: module_state.ModuleState, *, for_tasks: bool) -> None:
        body = pickler.output.getbuffer()
        places, pieces, arrays_end = pickler.regions.lay_out(self.segments)
        header = _Header(
            ProcessState.capture(),
            own_modules.files(),
            own_modules.libraries_off_the_path([*witness.snapshots, *witness.unseen]),
            modules.edited,
            (state.imports, state.own, state.waiting),
            {file: linecache.getlines(file) for file in pickler.files if file in notebook.cell_numbers},
            [(cell.number, cell.filename, cell.source) for cell in notebook.cells] if for_tasks else [],
            {file: notebook.cell_numbers[file] for file in pickler.files if file in notebook.cell_numbers},
            set() if pickler.options.use_sidecars else {str(name) for name in notebook.sidecar_modules},
            places,
            pickler.buffers,
            (arrays_end, arrays_end + len(body)),
            pickler.options.keeps_nans,
        )
        head = pickle.dumps(header, 5)
        self._head = header.body[1], header.body[1] + len(head)
        self.segments.insert(0, own := segments.acquire(self._head[1]))
        own.fill(pieces)
        own.write(arrays_end, body)
        own.write(self._head[0], head)

    def keep_for(self, owner: weakref.ref[Any]) -> None:
        """Keep the tables and the segment for later epochs, for as long as this dataset lives."""
        self.segments[0].owner = owner
        for table in self._tables:
            if not any(other is owner for other in table.owners):
                table.owners.append(owner)

    def release(self) -> None:
        for segment in self.segments:
            segment.release()

    def position_of(self, inherited: object) -> int:
        """Where a child finds this lock or queue, even if the rest of the payload fails to load."""
        return list(map(id, self._inherited)).index(id(inherited))

    def for_child(self, reduction: Any) -> Call:
        """While `reduction`'s package is starting a child: what loads there as a `Parcel`."""

        # As bytes, so that a failure to load them comes where it can be reported.
        class Pickler(reduction.ForkingPickler):  # type: ignore[misc]
            def reducer_override(self, obj: object) -> Any:
                if ("multiprocessing.heap", "Arena") in kinds.lineage(type(obj)):
                    return shared_blocks.reduce_arena(obj, reduction)
                # A shared value names its class, which may be a cell's.
                is_a_cells = origins.is_notebook_code(obj) or (
                    introspect.is_a(obj, type) and c_structures.reduce_derived_type(obj)
                )
                return messages.reduce_for_child(obj) if is_a_cells else NotImplemented

        inherited = bytes(Pickler.dumps(self._inherited))
        return Call(Parcel, [segment.for_child(reduction) for segment in self.segments], self._head, inherited)


class Parcel:
    def __init__(self, sources: list[segments.Source], head: tuple[int, int], inherited: bytes) -> None:
        self._sources, self._head, self._inherited = sources, head, inherited

    def open(self) -> list[Any]:
        """Take on the sender's state, and return the payload's roots."""
        here = receiver.current
        here.memories = [source.map() for source in self._sources]
        here.memory_spans = [range(start := arrays.address_of(each), start + len(each)) for each in here.memories]
        here.is_read_only = any(memoryview(each).readonly for each in here.memories)
        memory = here.memories[0]
        header: _Header = pickle.loads(memory[slice(*self._head)])
        here.places = header.places
        header.state.apply(here.patches)
        _begin_notebook(header)
        here.patches.add_to(sys.meta_path, own_modules.Finder(header.libraries | header.own_files), first=True)
        modules.edited.update(header.edited_packages)
        module_state.take_on(*header.module_state)
        # Collecting while a million new objects arrive would double the time, and find nothing.
        gc.disable()
        try:
            here.inherited = pickle.loads(self._inherited)
            buffers = [arrays.region(*buffer) for buffer in header.buffers]
            loads = nans.loads if header.keeps_nans else pickle.loads
            roots: list[Any] = loads(memoryview(memory)[slice(*header.body)], buffers=buffers)
        finally:
            gc.enable()
        header.state.apply_after_imports(has_own_modules=not sys.modules.keys().isdisjoint(header.own_files))
        receiver.finish_loading()
        return roots


def _begin_notebook(header: _Header) -> None:
    main = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, display=print, get_ipython=type(None))
    patches = receiver.current.patches
    patches.on_undo(vars(main).clear)
    patches.on_undo(sys.modules.update, dict.fromkeys(("__main__", "__mp_main__"), sys.modules["__main__"]))
    sys.modules["__main__"] = sys.modules["__mp_main__"] = main
    notebook.reset(vars(main))
    notebook.sidecar_modules = header.sidecar_modules
    notebook.cell_numbers = header.cell_numbers
    for cell in header.cells:
        notebook.add_cell(Cell(*cell))
    for file, lines in header.sources.items():
        linecache.cache[file] = sum(map(len, lines)), None, lines, file
        patches.on_undo(linecache.cache.pop, file, None)
