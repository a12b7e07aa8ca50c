"""The search from a loader's arguments, and the findings that it gives.

A loader is judged each time that it is used, since that is when its workers start.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from nbsafe.checks.rules import lambdas, notebook_definition, open_handle, refused_handle
from nbsafe.checks.subject import CROSSING, ELSEWHERE
from nbsafe.cli.flow.handles import CLOSED, LOCK
from nbsafe.cli.flow.table import Container, Definition, Handle, Held, Thing, only
from nbsafe.cli.results import StaticFinding, place_of
from nbsafe.handles.reopening import writable

_NOT_SENT = f"Workers {ELSEWHERE} cannot be given it."
_LOAD = "Put %load_ext nbsafe at the top of the notebook."
_MOVE_OUT = "Define it outside any function, in a %%worker_safe cell."
_CHOOSES_ITS_STATE = ("__getstate__", "__reduce__", "__reduce_ex__")
_RUN_BY_WORKERS = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "__func__")


class Loaders:
    """The loaders that a notebook builds, and the findings for those that it uses."""

    def __init__(self) -> None:
        # What the notebook has set up so far.
        self.is_loaded, self._repair, self._ignore = False, True, list[tuple[str, str]]()
        self.start_method: Held = ["spawn"]
        self.in_sidecars: Held = []
        self.unused: Held = []
        self.findings: list[StaticFinding] = []

    def note_magic(self, line: str) -> None:
        """Follow `%load_ext nbsafe`, its kin, and `%config NbSafe`."""
        if re.search(r"load_ext(ension)? +nbsafe\s*$", line):
            self.is_loaded = "unload" not in line
        elif re.search(r"config +NbSafe\.repair\s*=", line):
            self._repair = not re.search(r"=\s*(False|0)", line)
        elif re.search(r"config +NbSafe\.ignore\s*=", line):
            self._ignore = re.findall(r"""["']([\w-]+):?([^"']*)""", line)

    def use(self, held: Held) -> None:
        """Judge the loaders among these values."""
        for loader in only(Thing, held):
            if loader in self.unused:
                self.unused.remove(loader)
            has_workers = any(count >= 1 for count in only(int | float, loader.rows.get("num_workers", [])))
            contexts = only(str | Thing, loader.get("multiprocessing_context"))
            if (
                loader.node
                and "dataset" in loader.rows
                and has_workers
                and "fork" not in (contexts or self.start_method)
            ):
                for path, value in _crossing(loader):
                    self._judge(value, path, loader)

    def _judge(self, value: Thing, path: str, loader: Thing) -> None:
        """Note a finding, unless this definition or handle reaches workers."""
        what, outcome = value.origin, _NOT_SENT
        if value.how_to_read:
            refusal = writable(what, value.how_to_read)
            rule, outcome, fix = refused_handle.NAME, refusal.reason, refusal.fix
        elif (self.is_loaded and self._repair) or value in self.in_sidecars:
            return
        elif isinstance(value, Handle):
            rule, fix = open_handle.NAME, open_handle.LOCK_FIX if what == LOCK else open_handle.FIX
        elif isinstance(value.node, ast.Lambda):
            rule, what, fix = lambdas.NAME, "", lambdas.FIX
        else:
            rule, what, fix = notebook_definition.NAME, value.node.name, _MOVE_OUT
            if not value.is_local:
                outcome, fix = notebook_definition.OUTCOME, notebook_definition.FIX
        if not (self.is_loaded or value.how_to_read):
            fix = _LOAD if rule == notebook_definition.NAME else f"{_LOAD} {fix}"
        if not any(rule == ignored and path.endswith(place) for ignored, place in self._ignore):
            finding = StaticFinding(place_of(value.node), rule, what, outcome, fix, path, place_of(loader.node))
            self.findings.append(finding)


def _crossing(loader: Thing) -> Iterator[tuple[str, Thing]]:
    """Yield the definitions and open handles that workers would need, each by its shortest path.

    What code only names is not pickled, so a definition found that way does not count. A handle does.
    """
    queue = [(f"{loader.label or 'DataLoader(...)'}.{name}", loader.get(name), True) for name in CROSSING]
    seen = set()
    for path, held, is_pickled in queue:
        for value in only(Thing, held):
            if (value, is_pickled) in seen or value.get(CLOSED):
                continue
            seen.add((value, is_pickled))
            if isinstance(value, Handle) or (is_pickled and isinstance(value, Definition)):
                yield path, value
            if isinstance(value, Definition):
                queue += [(f"{path} -> {name}", value.get(name), False) for name in _outer_names(value.node)]
                continue
            queue.append((path, value.ancestors[:1], is_pickled))  # Its class.
            queue += [(f"{path}.{name}", value.get(name), False) for name in _run_by_workers(value)]
            if not any(map(value.get, _CHOOSES_ITS_STATE)):
                queue += [
                    (path + _step(value, name), row, is_pickled)
                    for name, row in value.rows.items()
                    if name != "__func__"
                ]


def _step(owner: Thing, name: object) -> str:
    if isinstance(name, Thing):
        return "[...]"
    return f".{name}" if isinstance(name, str) and not isinstance(owner, Container) else f"[{name!r}]"


def _run_by_workers(instance: Thing) -> list[str]:
    """List the methods that a worker would call. A log that `__init__` alone writes to is of no concern."""
    names = list(_RUN_BY_WORKERS)
    for name in names:
        for method in only(Definition, instance.get(name)):
            used = {node.attr for node in only(ast.Attribute, ast.walk(method.node))}
            names += sorted(used.difference(names))
    return [name for name in names if only(Definition, instance.get(name))]


def _outer_names(function: ast.AST) -> list[str]:
    """List the globals and enclosing functions' variables that a function reads."""
    variables = only(ast.Name, ast.walk(function))
    local = {node.arg for node in only(ast.arg, ast.walk(function))}
    local |= {node.id for node in variables if isinstance(node.ctx, ast.Store)}
    return [node.id for node in variables if node.id not in local]
