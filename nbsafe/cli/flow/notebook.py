"""Follow a whole notebook: its cells in order, then the code that no cell was seen to call."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Iterator, Sequence

from nbsafe.cli.cells import ParsedCell
from nbsafe.cli.flow.calls import LOADER_HOOKS
from nbsafe.cli.flow.expressions import TooLong
from nbsafe.cli.flow.interpreter import Interpreter
from nbsafe.cli.flow.values import Arguments, Class, Definition, Function, Instance, Scope, options
from nbsafe.cli.results import Place, StaticFinding
from nbsafe.history.statements import bound_names, kind_of, last_name

_MOST_STEPS = 200_000


def follow(cells: Sequence[ParsedCell]) -> tuple[list[StaticFinding], list[str]]:
    """The findings, and a note for each statement that could not be followed to its end."""
    run = _Run()
    for cell in cells:
        run.cell(cell)
    # First, since code that never ran must not change what these hold.
    run.flow.loaders.judge_the_unused()
    nodes = (node for cell in cells for node in ast.walk(cell.tree))
    run.uncalled_code(
        {last_name(node.func) for node in nodes if isinstance(node, ast.Call) and not isinstance(node.func, ast.Call)}
    )
    run.flow.loaders.judge_the_unused()
    return run.flow.loaders.findings, run.notes


class _Run:
    def __init__(self) -> None:
        self.flow = Interpreter()
        self.notes: list[str] = []

    def cell(self, cell: ParsedCell) -> None:
        # The mark is read before the cell runs, so a `%load_ext` inside the cell comes too late.
        gets_sidecar = cell.is_marked and self.flow.loaders.extension.is_loaded
        scope = Scope(cell.number, names=self.flow.globals)
        for statement in cell.tree.body:
            with self._within_bounds(scope.place(statement)):
                self.flow.run([statement], scope)
                if gets_sidecar and kind_of(statement) == "definition":
                    self._give_sidecars(list(bound_names(statement)))

    def _give_sidecars(self, names: list[str]) -> None:
        """To these definitions, and to those of plain cells that they lean on."""
        while names:
            held = self.flow.globals.get(names.pop())
            for value in options(held) if held else ():
                if isinstance(value, Definition) and not value.has_sidecar and not value.is_local:
                    for definition in _with_members(value):
                        definition.has_sidecar = True
                    names += [node.id for node in ast.walk(value.node) if isinstance(node, ast.Name)]

    def uncalled_code(self, called_names: set[str]) -> None:
        """A library or the reader will call it. What the notebook does call was followed with its real arguments."""
        definitions = [value for value in self.flow.globals.values() if isinstance(value, Definition)]
        for definition in definitions:
            if definition.name in called_names or definition.node in self.flow.entered:
                continue
            with self._within_bounds(definition.place):
                if isinstance(definition, Function) or self._is_never_made(definition, definitions):
                    self.flow.call(definition, Arguments(definition.place))
        for instance in list(self.flow.instances):
            assert isinstance(instance.cls, Class)
            with self._within_bounds(instance.cls.place):
                self._uncalled_methods(instance, instance.cls, called_names)

    def _is_never_made(self, cls: Definition, definitions: list[Definition]) -> bool:
        is_base = any(isinstance(other, Class) and cls in other.lineage[1:] for other in definitions)
        return not is_base and all(instance.cls is not cls for instance in self.flow.instances)

    def _uncalled_methods(self, instance: Instance, cls: Class, called_names: set[str]) -> None:
        names = dict.fromkeys(name for base in cls.lineage if isinstance(base, Class) for name in base.members)
        methods = [m for m in map(cls.member, names) if isinstance(m, Function) and m.node not in self.flow.entered]
        if any(method.name in LOADER_HOOKS for method in methods):
            self.flow.run_loader_hooks(instance, cls.place)
        for method in methods:
            if method.name not in called_names and method.name not in LOADER_HOOKS and _asks_for_workers(method):
                self.flow.call(self.flow.attribute(instance, method.name, cls.place), Arguments(cls.place))

    @contextlib.contextmanager
    def _within_bounds(self, place: Place) -> Iterator[None]:
        self.flow.steps_left = _MOST_STEPS
        try:
            yield
        except (RecursionError, TooLong):
            self.notes.append(f"{place} checked only in part: it is nested too deeply or takes too many steps")


def _with_members(definition: Definition) -> Iterator[Definition]:
    yield definition
    if isinstance(definition, Class):
        for member in definition.members.values():
            if isinstance(member, Definition) and member.node in getattr(definition.node, "body", ()):
                yield from _with_members(member)


def _asks_for_workers(function: Function) -> bool:
    return any(isinstance(node, ast.keyword) and node.arg in ("num_workers", None) for node in ast.walk(function.node))
