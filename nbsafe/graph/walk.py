"""Everything that a worker could reach from some objects, each with its path, found without running user code.

The walk also follows the user's code, to the globals that it reads. A method that no such code names is put to sleep,
and what is reached only through it is marked as dormant.
"""

from __future__ import annotations

import collections
import contextlib
import gc
import itertools
import sys
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from nbsafe.base import introspect, origins
from nbsafe.base.findings import shortened
from nbsafe.base.introspect import (
    class_attribute,
    class_dict,
    code_names,
    defaults_of,
    instance_dict,
    is_a,
    name_of_module,
)
from nbsafe.graph import caches, kinds
from nbsafe.graph.edges import Step, attributes, contents, is_flat, is_object_array

# Unless a walk is exhaustive, it looks at this many items of a container and at this many objects in all.
SAMPLE, _MOST_NODES = 96, 4000
_MOST_HIDDEN = 200_000
_LONGEST_PATH, _LONGEST_KEY = 16, 40
# These run when an object is made or shown, which a worker that is handed the object does not do.
_CONSTRUCTORS = ("__init__", "__post_init__")
_NOT_ON_INSTANCES = frozenset({*_CONSTRUCTORS, "__init_subclass__", "__repr__", "__str__", "__del__"})
_OWN_PICKLING = ("__getstate__", "__reduce__", "__reduce_ex__")


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """An object and how it was reached."""

    obj: Any
    parent: Node | None
    step: Step
    label: Any
    # It lies behind a `__getstate__` or in a module's state, so that pickling may never meet it.
    is_guarded: bool = False
    # It is reached only through a method that no code seems to call in a worker.
    is_dormant: bool = False
    # It crosses as a whole, and the walk did not look inside.
    is_opaque: bool = False

    def lineage(self) -> Iterator[Node]:
        """Yield this node, its parent, and so on up to its root."""
        node: Node | None = self
        while node is not None:
            yield node
            node = node.parent

    @property
    def step_in_code(self) -> str:
        """The step from its parent as code, such as `.rows` or `[0]`. It is empty if code cannot take that step."""
        if self.step in ("attribute", "member") and str(self.label).isidentifier():
            return f".{self.label}"
        is_indexed = self.step == "item" and self.parent and is_a(self.parent.obj, (list, tuple, dict))
        return f"[{self.label!r}]" if is_indexed and introspect.is_exactly(self.label, int, str) else ""

    @property
    def path(self) -> str:
        """The way to the object from its root, or from the nearest global."""
        parts: list[str] = []
        ending = ""
        for node in self.lineage():
            if node.step == "closure" and not ending:
                ending, parts = _joined([*parts, node.label]) + " in the closure of ", []
            elif node.step == "global":
                return ending + _joined([*parts, f"global {node.label}"])
            else:
                parts.append(step_text(node.step, node.label))
        return ending + _joined(parts)


def step_text(step: Step, label: Any) -> str:
    if step == "item":
        text = repr(label) if introspect.is_scalar(label) else f"<{introspect.short_name(label)}>"
        return f"[{text}]" if len(text) < _LONGEST_KEY else f"[{text[: _LONGEST_KEY - 4]}...]"
    return {
        "root": str(label),
        "result": str(label),
        "attribute": f".{label}",
        "member": f".{label}",
        "key": ".keys()",
    }.get(step, "")


def _joined(reversed_parts: list[str]) -> str:
    parts = list(filter(None, reversed(reversed_parts)))
    if len(parts) > _LONGEST_PATH:
        parts[_LONGEST_PATH // 2 : -_LONGEST_PATH // 2] = ["..."]
    return "".join(parts)


@dataclass
class Reach:
    """What a walk found."""

    nodes: list[Node] = field(default_factory=list)
    # The user's functions that may run in a worker, and every name and short string in their code.
    live_functions: list[types.FunctionType] = field(default_factory=list)
    live_words: set[str] = field(default_factory=set)
    # The globals that those read: the names of the notebook's, and the values of a module's by "module.name".
    live_globals: set[str] = field(default_factory=set)
    module_globals: dict[str, object] = field(default_factory=dict)


def walk(
    roots: Mapping[str, object],
    is_opaque: Callable[[type], bool],
    *,
    exhaustive: bool = False,
    follow_code: bool = True,
) -> Reach:
    """Go through all that the roots hold, breadth first, stopping at instances of the classes that are opaque."""
    return _Walker(is_opaque, exhaustive, follow_code).run(roots)


def find(reach: Reach, wanted: Collection[int]) -> dict[int, Node]:
    """Return where the objects with these ids are. One inside a handle or an iterator is put at that holder."""
    found: dict[int, Node] = {}
    seen = {id(sys.modules), *(id(node.obj) for node in reach.nodes)}
    waiting = [(node.obj, node) for node in reach.nodes]
    for obj, node in itertools.islice(waiting, len(waiting) + _MOST_HIDDEN):
        if id(obj) in wanted:
            found.setdefault(id(obj), node)
        elif not is_a(obj, (type, types.FunctionType, types.ModuleType, types.FrameType)):
            hidden = [part for part in gc.get_referents(obj) if id(part) not in seen and not is_flat(part)]
            seen.update(map(id, hidden))
            waiting += [(part, node) for part in hidden]
    return found


class _Walker:
    """The state of one walk."""

    def __init__(self, is_opaque: Callable[[type], bool], exhaustive: bool, follow_code: bool) -> None:
        self._is_opaque, self._exhaustive, self._follow_code = is_opaque, exhaustive, follow_code
        self._reach = Reach()
        self._seen: dict[int, Node] = {}
        self._queue: collections.deque[Node] = collections.deque()
        # Methods, by the word that wakes them.
        self._sleeping: dict[str, list[Node]] = {}
        # For each class: whether it is opaque, whether it is the user's, and whether it has its own pickling.
        self._classes: dict[int, tuple[bool, bool, bool]] = {}
        self._of_the_process = kinds.of_the_process()

    def run(self, roots: Mapping[str, object]) -> Reach:
        for label, root in roots.items():
            self._add(Node(root, None, "root", label))
        self._drain()
        while self._sleeping:
            for node in self._sleeping.popitem()[1]:
                node.is_dormant = True
                self._add(node)
            self._drain()
        return self._reach

    def _add(self, node: Node) -> None:
        obj = node.obj
        if introspect.is_scalar(obj) or id(obj) in self._of_the_process:
            return
        if node.parent is not None:
            node.is_guarded |= node.parent.is_guarded
            node.is_dormant |= node.parent.is_dormant
        if node.step != "class" and is_a(obj, type) and not node.is_dormant:
            # Code that holds a class may call it.
            self._wake([f"{name} of {id(base)}" for name in _CONSTRUCTORS for base in introspect.mro(obj)])
        earlier = self._seen.get(id(obj))
        if earlier is None or (earlier.is_guarded and not node.is_guarded and not node.is_dormant):
            self._seen[id(obj)] = node
            self._queue.append(node)

    def _wake(self, words: Iterable[str]) -> None:
        for word in words:
            self._reach.live_words.add(word)
            for node in self._sleeping.pop(word, ()):
                self._add(node)

    def _drain(self) -> None:
        while self._queue and (self._exhaustive or len(self._reach.nodes) < _MOST_NODES):
            self._reach.nodes.append(node := self._queue.popleft())
            with contextlib.suppress(RuntimeError):  # another thread changed a container under us
                if type(node.obj) is types.FunctionType:
                    self._visit_function(node, node.obj)
                elif is_a(node.obj, type):
                    self._visit_class(node, node.obj)
                elif not is_a(node.obj, types.ModuleType) or origins.is_replaced_module(name_of_module(node.obj)):
                    self._visit_instance(node, node.obj)

    def _visit_instance(self, node: Node, obj: Any) -> None:
        cls = type(obj)
        if id(cls) not in self._classes:
            self._classes[id(cls)] = self._is_opaque(cls), origins.is_users_code(cls), _has_own_pickling(cls)
        node.is_opaque, is_users, has_own_pickling = self._classes[id(cls)]
        if is_users:
            self._add(Node(cls, node, "class", None))
        if node.is_opaque and not is_object_array(obj):
            return
        if is_a(obj, weakref.ref):
            self._add(Node(weakref.ref.__call__(obj), node, "part", None))
        if caches.is_cache(obj) and origins.is_users_code(instance_dict(obj).get("__wrapped__")):
            for entry in itertools.islice(caches.entries_of(obj), None if self._exhaustive else SAMPLE):
                if not is_flat(entry.result):
                    self._add(Node(entry.result, node, "result", shortened(str(entry), _LONGEST_KEY)))
        for step, label, child in itertools.chain(
            contents(obj, None if self._exhaustive else SAMPLE)[0], attributes(obj)
        ):
            if not is_flat(child):
                self._add(Node(child, node, step, label, has_own_pickling and step == "attribute"))

    def _visit_class(self, node: Node, cls: type) -> None:
        if not self._follow_code or not origins.is_users_code(cls):
            return
        library_bases = [base for base in introspect.mro(cls) if not origins.is_users_code(base)]
        for base in (*introspect.type_field(cls, "__bases__"), type(cls)):
            self._add(Node(base, node, "class", None))
        for name, member in list(class_dict(cls).items()):
            child = Node(member, node, "member", name, not origins.is_notebook_code(cls))
            if not introspect.functions_in(member):
                if not (name.startswith("_") and name.endswith("_")) and name != "_abc_impl":
                    self._add(child)
                continue
            word = f"{name} of {id(cls)}" if name in _NOT_ON_INSTANCES else name
            is_called_by_others = name.startswith("__") or any(name in class_dict(base) for base in library_bases)
            if node.is_dormant or word in self._reach.live_words or (is_called_by_others and word == name):
                self._add(child)
            else:
                self._sleeping.setdefault(word, []).append(child)

    def _visit_function(self, node: Node, function: types.FunctionType) -> None:
        is_a_cells = origins.is_notebook_code(function) or kinds.is_from_a_script(function)
        is_users = is_a_cells or origins.is_users_code(function)
        is_imported = not is_a_cells and "<" not in function.__qualname__
        if not is_users and (is_imported or "<" not in function.__code__.co_qualname):
            return
        for name, value in introspect.closure(function):
            self._add(Node(value, node, "class" if name == "__class__" else "closure", name, is_imported))
        for value in defaults_of(function):
            self._add(Node(value, node, "closure", "a default argument", is_imported))
        for step, label, value in attributes(function):
            self._add(Node(value, node, step, label, is_imported))
        if is_users and self._follow_code:
            self._visit_globals(node, function, is_a_cells=is_a_cells)

    def _visit_globals(self, node: Node, function: types.FunctionType, *, is_a_cells: bool) -> None:
        scope, names = function.__globals__, code_names(function.__code__)
        if not node.is_dormant:
            self._reach.live_functions.append(function)
            self._wake(sorted(names.words))
            if is_a_cells:
                self._reach.live_globals.update(names.global_reads)
        for name in filter(scope.__contains__, names.global_reads):
            if is_a_cells:
                self._add(Node(scope[name], node, "global", name))
            else:
                self._add_from_module(node, scope, name, name)
            inner = instance_dict(scope[name])
            if is_a(scope[name], types.ModuleType) and origins.is_own_module(name_of_module(scope[name])):
                for word in names.words & inner.keys():
                    self._add_from_module(node, inner, word, f"{name}.{word}")
        for name in sorted(filter(origins.is_replaced_module, names.imports)):
            self._add(Node(sys.modules[name], node, "global", name, is_guarded=True))
        for name in sorted(filter(origins.is_own_module, names.imports)):
            inner = instance_dict(sys.modules[name])
            for word in sorted(names.words & inner.keys()):
                self._add_from_module(node, inner, word, f"{name}.{word}")

    def _add_from_module(self, node: Node, scope: dict[str, Any], name: str, label: str) -> None:
        self._add(Node(scope[name], node, "global", label, is_guarded=True))
        if not node.is_dormant:
            self._reach.module_globals[f"{scope['__name__']}.{name}"] = scope[name]


def _has_own_pickling(cls: type) -> bool:
    """Whether Python code decides what its pickle holds. A torch module and a cache leave nothing of the user's out."""
    hooks = (class_attribute(cls, name) for name in _OWN_PICKLING)
    complete = "Module.__getstate__", "CachedFunction.__reduce__"
    return any(type(hook) is types.FunctionType and hook.__qualname__ not in complete for hook in hooks)
