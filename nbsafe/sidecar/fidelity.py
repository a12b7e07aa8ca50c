"""Whether importing a sidecar gives the objects that the kernel has now, and does nothing else.

In any doubt the answer is no. Workers then get the code by value, which is always right.
"""

from __future__ import annotations

import ast

from nbsafe.base import introspect, origins
from nbsafe.base.origins import notebook
from nbsafe.sidecar import digests, supplies
from nbsafe.sidecar.own_lines import is_one_of
from nbsafe.sidecar.planning import Plan
from nbsafe.syntax.statements import FUNCTIONS, Statement, is_literal

# Calling one of these only builds a part of a definition.
_BUILDERS = {
    "builtins": "property staticmethod classmethod",
    "abc": "ABCMeta abstractmethod",
    "collections": "namedtuple",
    "dataclasses": "dataclass field",
    "enum": "auto unique",
    "functools": "cached_property total_ordering",
    "typing": "TypeVar final override",
}
_FACTORIES = {"builtins": "list dict set"}


def is_repeatable(node: ast.AST) -> bool:
    """Whether running the statement again is sure to build the same thing: it computes nothing."""
    if not all(map(_only_builds, getattr(node, "decorator_list", ()))):
        return False
    if isinstance(node, (*FUNCTIONS, ast.Lambda)):
        return all(map(_is_fixed, [*node.args.defaults, *filter(None, node.args.kw_defaults)]))
    if isinstance(node, ast.ClassDef):
        keywords = all(_only_builds(keyword.value) for keyword in node.keywords)
        bases = not any(isinstance(part, ast.Call) for base in node.bases for part in ast.walk(base))
        hooks = any(getattr(part, "name", "") == "__init_subclass__" for part in node.body)
        return keywords and bases and not hooks and all(map(is_repeatable, node.body))
    if isinstance(node, (ast.Assign, ast.AnnAssign, ast.Expr)):
        is_edit = any(isinstance(t, (ast.Attribute, ast.Subscript)) for t in getattr(node, "targets", ()))
        return not is_edit and (node.value is None or _is_fixed(node.value))
    return isinstance(node, ast.Pass)


def _only_builds(expression: ast.expr) -> bool:
    """Whether it is one of the builders, or a call of one with literals."""
    if not isinstance(expression, ast.Call):
        return is_one_of(expression, _BUILDERS)
    arguments = [*expression.args, *(keyword.value for keyword in expression.keywords)]
    return _only_builds(expression.func) and all(is_literal(part) or is_one_of(part, _FACTORIES) for part in arguments)


def _is_fixed(value: ast.expr) -> bool:
    if isinstance(value, ast.Lambda):
        return is_repeatable(value)
    # A name is compared, with the other globals, against what it was when the definition was made.
    return is_literal(value) or isinstance(value, ast.Name) or _only_builds(value)


class Likeness:
    """What the names in a plan are now, to tell later whether they are still that."""

    def __init__(self, plan: Plan, diverged: set[str]) -> None:
        """`diverged` are the names that the notebook has changed since their marked cells ran."""
        later = {name for step in plan.on_import.steps for name in step.later}
        self._builtins = later - plan.held.keys()
        self.is_repeatable = diverged.isdisjoint(plan.on_import.names) and _imports_alike(plan, later)
        needed = [name for name in plan.on_import.names if plan.held[name][0] in plan.behind_code]
        needed = [name for name in needed if name in notebook.namespace]
        self.constants = [name for name in needed if all(s.statement.kind == "constant" for s in plan.held[name])]
        others = {*needed, *plan.borrowed} - {*self.constants} if self.is_repeatable else set()
        # A constant may be replaced by an equal one. A definition must stay the very same object.
        self._objects = {name: notebook.namespace.get(name) for name in others}
        self._digests = {name: _digest_of(name) for name in (*self.constants, *others)}

    def changed_names(self) -> list[str]:
        """Return the names that are no longer what they were."""
        replaced = [name for name, made in self._objects.items() if notebook.namespace.get(name) is not made]
        edited = [name for name, digest in self._digests.items() if _digest_of(name) != digest]
        return [*replaced, *edited, *filter(origins.hides_builtin, self._builtins)]


def _digest_of(name: str) -> int:
    return digests.of(notebook.namespace.get(name)).content


def _imports_alike(plan: Plan, later: set[str]) -> bool:
    """Whether the file's import only defines things, and as the notebook has them. Its functions read `later`."""
    steps = [step for step in plan.on_import.steps if step.statement.kind != "constant"]
    # These read the notebook's namespace by a computed name, or differ from one process to the next.
    is_dynamic = bool(later & {"globals", "eval", "exec", "hash", "display"})
    is_dynamic |= any(isinstance(part, ast.Global) for step in steps for part in ast.walk(step.statement.node))
    runs_own_module = any(origins.is_own_module(entry.module) for entry in plan.imports)
    has_secrets = any(step.statement.secrets for step in plan.on_import.steps)
    has_settings = any(name.startswith("<") for step in plan.on_import.steps for name in step.writes)
    if is_dynamic or has_secrets or has_settings or runs_own_module:
        return False
    is_whole = not plan.on_import.outdated and all(later.isdisjoint(group.names) for group in plan.on_first_use)
    is_plain = all(is_repeatable(step.statement.node) for step in steps)
    defined = ((name, step.statement) for step in steps if step.is_definition for name in step.binds)
    return is_whole and is_plain and all(_is_as_written(*each) for each in defined)


def _is_as_written(name: str, statement: Statement) -> bool:
    """Whether a definition's functions all stand in its statement, and its bases are the newest."""
    for part in digests.of(notebook.namespace.get(name)).code:
        if introspect.is_a(part, type):
            if notebook.namespace.get(introspect.qualified_name(part), part) is not part:
                return False
        elif part.__code__.co_filename in notebook.cell_numbers and not supplies.stands_in(part, statement):
            return False
    return True
