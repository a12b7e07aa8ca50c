"""Before a cell runs, tell what is to be said about the loaders that it can reach."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from nbsafe.base import introspect, origins
from nbsafe.base.introspect import is_a, is_function, is_module, is_scalar
from nbsafe.base.origins import notebook
from nbsafe.base.patching import Patches
from nbsafe.graph.walk import Node
from nbsafe.notebook import cells
from nbsafe.notebook.head_start import HeadStart
from nbsafe.sidecar import other_picklers

# What gives wrong data is said under the cell that iterates the loader, when that happens.
_TOLD_AHEAD = "lambda", "open-handle", "refused-handle", "notebook-definition"
_NAME = re.compile(r"[^\W\d]\w*")
# The hook runs before every cell, so it looks only so far. The start of an epoch checks whatever it misses.
_MOST_OBJECTS, _MOST_ITEMS, _DEEPEST = 120, 24, 3


def install(patches: Patches, shell: Any) -> None:
    head_start = HeadStart(patches)

    def get_ready(result: Any) -> None:
        if result and result.info and result.info.store_history:
            head_start.after_cell(_NAME.findall(result.info.raw_cell))

    for event, callback in (("pre_run_cell", before_cell), ("post_execute", _after_cell), ("post_run_cell", get_ready)):
        cells.on_event(patches, shell, event, callback)


def before_cell(info: Any) -> None:
    # Whatever the namespace holds, the cell must run.
    with contextlib.suppress(Exception):
        for loader in loaders_reached_from(_names_used(info.raw_cell) if info.store_history else ()):
            _tell_about(loader, info.raw_cell)


def _names_used(cell: str) -> list[str]:
    """Return the names in a cell, but not in comments or in calls of nbsafe's tools, nor those that it assigns anew."""
    code = re.sub(r"(?m)^.*\bnbsafe[ .](?!worker_safe).*|#.*", "", cell)
    assigned = _NAME.findall(" ".join(re.findall(r"(?m)^([\w, ]+)=(?!=)", code)))
    return [name for name in dict.fromkeys(_NAME.findall(code)) if name not in assigned]


def _tell_about(loader: object, cell: str) -> None:
    from nbsafe.base.reporting import reporter
    from nbsafe.checks import examination
    from nbsafe.checks.subject import Subject, workers_of

    if workers_of(loader):
        subject = Subject.of(loader)
        # The cell may begin with the fix. If it does not, the epoch tells.
        words = _words_of(cell)
        subject.obstacles = [(node, why) for node, why in subject.obstacles if words.isdisjoint(_names_for(node))]
        reporter.tell(examination.examine(subject, _TOLD_AHEAD))


def _words_of(cell: str) -> set[str]:
    """Return the names in a cell, and those in the notebook's functions that it names."""
    words = set(_NAME.findall(cell))
    functions = [value for value in map(notebook.namespace.get, words) if is_function(value)]
    return words.union(*(introspect.code_names(f.__code__).words for f in functions if origins.is_notebook_code(f)))


def _names_for(node: Node) -> set[str]:
    """Return the names by which code could get at an object, or at what holds it."""
    links = [link for link in node.lineage() if link.step != "root"]
    labels = {link.label for link in links if link.step in ("attribute", "member", "global")}
    return labels | {origins.name_of(link.obj, "") for link in links}


def _after_cell() -> None:
    was_a_request, cells.latest.is_a_request = cells.latest.is_a_request, False
    if was_a_request:
        return
    other_picklers.sent_by_dill.clear()
    with contextlib.suppress(Exception):
        origins.editable_module_texts()
    if (loaders := sys.modules.get("nbsafe.loader.patches")) is not None:
        loaders.end_cell()
    if (children := sys.modules.get("nbsafe.processes.spawning")) is not None:
        children.show_output()


def loaders_reached_from(names: Iterable[str]) -> Iterator[Any]:
    """Yield the loaders that these names lead to: in a container, an attribute or a function's globals."""
    loader_class = getattr(sys.modules.get("torch.utils.data.dataloader"), "DataLoader", None)
    if loader_class is None:
        return
    waiting = collections.deque((notebook.namespace.get(name), 0) for name in names)
    seen: set[int] = set()
    budget = _MOST_OBJECTS
    while waiting:
        obj, depth = waiting.popleft()
        if is_scalar(obj) or id(obj) in seen:
            continue
        seen.add(id(obj))
        if is_a(obj, loader_class):
            yield obj
        elif depth < _DEEPEST and budget > 0:
            inside = list(itertools.islice(_inside(obj), _MOST_ITEMS))
            budget -= 1 + len(inside) // 4
            waiting.extend((inner, depth + 1) for inner in inside)


def _inside(obj: Any) -> Iterable[Any]:
    if is_function(obj):
        is_notebooks = origins.is_notebook_code(obj)
        return map(notebook.namespace.get, introspect.code_names(obj.__code__).global_reads if is_notebooks else ())
    if is_a(obj, dict):
        return dict.values(obj)
    if is_a(obj, (list, tuple)):
        return (list if is_a(obj, list) else tuple).__iter__(obj)
    if type(obj) is functools.partial:
        return obj.func, *obj.args, *obj.keywords.values()
    if is_a(obj, type):
        return introspect.methods(obj) if origins.is_notebook_code(obj) else ()
    return () if is_module(obj) else introspect.instance_dict(obj).values()
