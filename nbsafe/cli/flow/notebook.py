"""Reads a whole notebook: its cells in order, then the code that no cell was seen to call."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import partial
from typing import Any

from nbsafe.cli.cells import ParsedCell
from nbsafe.cli.flow.names import Names
from nbsafe.cli.flow.table import Definition, Held, Thing, only
from nbsafe.cli.results import Result, place_of
from nbsafe.syntax.statements import bound_names, last_name

# The notebook is read once for each, so that its own tests of the platform count.
_PLATFORMS = (
    {"sys.platform": ["win32"], "os.name": ["nt"], "platform.system()": ["Windows"]},
    {"sys.platform": ["darwin"], "os.name": ["posix"], "platform.system()": ["Darwin"]},
)
_MOST_CALLS = 20_000


def follow(cells: list[ParsedCell], result: Result) -> None:
    """Add the findings to `result`, and a note for each statement that could not be read to its end."""
    findings: dict[object, Any] = {}
    for platform in _PLATFORMS:
        names = Names(platform)
        for node, read in _steps(cells, names):
            names.calls_left = _MOST_CALLS
            try:
                read()
            except RecursionError:
                note = f"{place_of(node)} checked only in part: it is nested too deeply or takes too many steps"
                if note not in result.notes:
                    result.notes.append(note)
        for finding in names.loaders.findings:
            # One cause is told once, however many loaders share it.
            findings.setdefault(finding[:3], finding)
    result.findings = sorted(findings.values())


def _steps(cells: list[ParsedCell], names: Names) -> Iterator[Any]:
    """Yield each piece of the notebook in its turn, with the function that reads it."""
    scope, loaders = Thing(rows={"__name__": ["__main__"]}), names.loaders
    for cell in cells:
        # The mark is read before the cell runs, so a `%load_ext` inside the cell comes too late.
        gets_sidecar = cell.is_marked and loaders.is_loaded
        for statement in cell.tree.body:
            yield statement, partial(names.read, [statement], scope)
            if gets_sidecar:
                _give_sidecars(list(bound_names(statement)), scope, loaders.in_sidecars)
    # First, since code that never ran must not change what these hold.
    loaders.use(loaders.unused)
    called_names = {last_name(call) for cell in cells for call in only(ast.Call, ast.walk(cell.tree))}
    # From last to first, so that a subclass makes its base before the base's own turn.
    for name, held in reversed(scope.rows.copy().items()):
        for definition in only(Definition, held):
            if name not in called_names and definition not in names.called:
                yield definition.node, partial(names.call, [definition], {}, scope, definition.node)
    for node, hook in names.hooks.copy():
        yield node, partial(names.call, hook, {}, scope, node)
    loaders.use(loaders.unused)


def _give_sidecars(wanted: list[str], scope: Thing, in_sidecars: Held) -> None:
    """Note that a sidecar holds the definitions of these names, and those that they lean on."""
    for name in wanted:
        for definition in only(Definition, scope.get(name)):
            if not (definition.is_local or definition in in_sidecars):
                in_sidecars.append(definition)
                wanted += [node.id for node in only(ast.Name, ast.walk(definition.node))]
