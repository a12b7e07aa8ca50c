"""Whether importing a definition's text gives the object that the kernel has now."""

from __future__ import annotations

import ast
from typing import Any

from nbsafe.base import introspect, origins
from nbsafe.base.introspect import is_function
from nbsafe.sidecar import digests, supplies
from nbsafe.sidecar.own_lines import is_one_of
from nbsafe.sidecar.planning import Plan
from nbsafe.sidecar.steps import Step
from nbsafe.syntax.statements import FUNCTIONS, arguments_of, defaults_in, is_literal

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
        return all(map(_is_fixed, defaults_in(node)))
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
    arguments = arguments_of(expression)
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
        steps = [step for step in plan.on_import.steps if step.statement.kind != "constant"]
        later = {name for step in plan.on_import.steps for name in step.later}
        self._builtins = later - plan.held.keys()
        # These read the notebook's namespace by a computed name, or differ from one process to the next.
        is_dynamic = bool(later & {"globals", "eval", "exec", "hash", "display"})
        is_dynamic |= any(isinstance(part, ast.Global) for step in steps for part in ast.walk(step.statement.node))
        is_whole = not plan.on_import.outdated and all(later.isdisjoint(group.names) for group in plan.on_first_use)
        is_plain = all(is_repeatable(step.statement.node) for step in steps)
        runs_own_module = any(origins.is_users_module(entry.module) for entry in plan.imports)
        has_secrets = any(step.statement.secrets for step in plan.on_import.steps)
        has_settings = any(name.startswith("<") for step in plan.on_import.steps for name in step.binds | step.edits)
        namespace = origins.notebook.namespace
        definitions = [(namespace.get(name), step) for step in steps if step.is_definition for name in step.binds]
        is_current = not diverged & {*plan.on_import.names} and all(_is_as_written(*each) for each in definitions)
        is_barred = is_dynamic or has_secrets or has_settings or runs_own_module
        self.is_repeatable = is_whole and is_plain and is_current and not is_barred
        needed = [name for name in plan.on_import.names if plan.held[name][0] in plan.behind_code]
        names = [name for name in (*needed, *plan.borrowed) if name in namespace]
        self.constants = [
            name for name in names if {step.statement.kind for step in plan.held.get(name, ())} == {"constant"}
        ]
        self._objects = {name: namespace[name] for name in names if name not in self.constants and self.is_repeatable}
        # What a library's object holds reaches workers as a change to that library.
        own = [name for name, value in self._objects.items() if origins.is_notebook_code(value)]
        self._digests = {name: digests.of(namespace[name]).content for name in (*self.constants, *own)}

    def changed_names(self) -> list[str]:
        """Return the names that are no longer what they were."""
        namespace = origins.notebook.namespace
        edited = [name for name, then in self._digests.items() if digests.of(namespace.get(name)).content != then]
        replaced = [name for name, made in self._objects.items() if namespace.get(name) is not made]
        return edited + replaced + list(filter(origins.hides_builtin, self._builtins))


def _is_as_written(definition: Any, step: Step) -> bool:
    """Whether a definition's functions all stand in its statement, and its bases and defaults are the newest."""
    for part in digests.of(definition).code:
        name = introspect.qualified_name(part)
        if origins.notebook.namespace.get(name, part) is not part:
            return False
        is_inside = part is definition or name not in origins.notebook.namespace
        is_from_a_cell = is_function(part) and part.__code__.co_filename in origins.notebook.cell_numbers
        if is_inside and is_from_a_cell and not supplies.stands_in(part, step.statement):
            return False
    return True
