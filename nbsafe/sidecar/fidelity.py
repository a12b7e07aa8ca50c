"""Whether importing a definition's text gives the object that the kernel has now."""

from __future__ import annotations

import ast
import copy
import types
from typing import Any

from nbsafe import introspect, origins
from nbsafe.introspect import class_dict, functions_in, is_a, is_scalar
from nbsafe.sidecar.statements import FUNCTIONS, bound_names, first_line, is_literal, last_name, same_literal

_PURE_CALLS = frozenset(
    {"dataclass", "field", "property", "setter", "deleter", "staticmethod", "classmethod", "cached_property"}
    | {"abstractmethod", "total_ordering", "auto", "unique", "override", "final", "TypeVar", "namedtuple"}
)
# Caches that the interpreter and copyreg add to a class of their own accord.
_CACHES = frozenset({"__slotnames__", "__annotations__", "__annotations_cache__", "__module__", "__firstlineno__"})


def is_repeatable(node: ast.AST) -> bool:
    """Whether running the statement again is sure to build the same thing: it computes nothing."""
    if isinstance(node, (*FUNCTIONS, ast.Lambda)):
        defaults = [*node.args.defaults, *filter(None, node.args.kw_defaults)]
        return _pure_decorators(node) and all(map(_is_fixed, defaults))
    if isinstance(node, ast.ClassDef):
        keywords = all(last_name(keyword.value) == "ABCMeta" for keyword in node.keywords)
        bases = not any(isinstance(part, ast.Call) for base in node.bases for part in ast.walk(base))
        hooks = any(getattr(part, "name", "") == "__init_subclass__" for part in node.body)
        return _pure_decorators(node) and keywords and bases and not hooks and all(map(is_repeatable, node.body))
    if isinstance(node, (ast.Assign, ast.AnnAssign, ast.Expr)):
        return node.value is None or _is_fixed(node.value)
    return isinstance(node, ast.Pass)


def _pure_decorators(node: ast.AST) -> bool:
    return all(last_name(decorator) in _PURE_CALLS for decorator in getattr(node, "decorator_list", ()))


def _is_fixed(value: ast.expr) -> bool:
    if isinstance(value, ast.Lambda):
        return is_repeatable(value)
    if isinstance(value, ast.Call) and last_name(value) in _PURE_CALLS:
        arguments = [*value.args, *(keyword.value for keyword in value.keywords)]
        return all(is_literal(part) or last_name(part) in ("list", "dict", "set") for part in arguments)
    # A name is compared, with the other globals, against what it was when the definition was made.
    return is_literal(value) or isinstance(value, ast.Name)


def is_as_written(node: ast.AST, made: Any) -> bool:
    """Whether a definition that was made some time ago is still what its statement says, and not patched."""
    if isinstance(node, ast.ClassDef):
        return is_a(made, type) and _class_is_as_written(node, made)
    if isinstance(node, (*FUNCTIONS, ast.Lambda)):
        lines = range(first_line(node), (node.end_lineno or 0) + 1)  # type: ignore[arg-type]
        return any(
            function.__code__.co_firstlineno in lines
            and function.__code__.co_name == getattr(node, "name", "<lambda>")
            and not vars(function).keys() - {"__isabstractmethod__"}
            and len(node.args.defaults) == len(defaults := function.__defaults__ or ())
            and all(map(is_as_written, node.args.defaults, defaults))
            for function in functions_in(made)
        )
    if isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value is not None:
        return is_as_written(node.value, made)
    if isinstance(node, ast.expr) and is_literal(node):
        return same_literal(eval(compile(ast.Expression(node), "<literal>", "eval"), {}), made)
    return isinstance(node, ast.Name) and origins.notebook.namespace.get(node.id, introspect.MISSING) is made


def _class_is_as_written(node: ast.ClassDef, cls: type) -> bool:
    members = class_dict(cls)
    written = {name: part for part in node.body if getattr(part, "value", True) for name in bound_names(part)}
    for name in members.keys() - written.keys() - {"_abc_impl", "__annotate_func__"}:
        from_a_cell = any(f.__code__.co_filename in origins.notebook.cell_numbers for f in functions_in(members[name]))
        if from_a_cell or not name.startswith("__"):
            return False
    return all(is_as_written(part, members.get(name)) for name, part in written.items())


class Snapshot:
    """A definition as it was made, to tell later whether a cell has patched it."""

    def __init__(self, definition: Any) -> None:
        self._parts = _parts(definition)
        self._contents = [copy.deepcopy(part) if _is_literal_value(part) else None for part in self._parts]

    def matches(self, definition: Any) -> bool:
        parts = _parts(definition)
        return len(parts) == len(self._parts) and all(
            now is then and (same_literal(now, content) if content is not None else not _is_container(now))
            for now, then, content in zip(parts, self._parts, self._contents, strict=True)
        )


def _parts(definition: Any) -> list[Any]:
    if type(definition) is types.FunctionType:
        defaults = [*(definition.__defaults__ or ()), *(definition.__kwdefaults__ or {}).values()]
        return [definition.__code__, *defaults, *vars(definition).values()]
    if not is_a(definition, type):
        return []
    parts: list[Any] = list(introspect.mro(definition)[1:])
    for name, member in class_dict(definition).items():
        if name in _CACHES or (name.startswith("_") and name.endswith("_") and _is_container(member)):
            continue
        parts.append(member)
        for function in functions_in(member):
            parts += _parts(function)
        if origins.is_notebook_code(member) and introspect.qualified_name(member).endswith(f".{name}"):
            parts += _parts(member) if is_a(member, type) else []
    return parts


def _is_container(value: Any) -> bool:
    return introspect.is_exactly(value, list, dict, set)


def _is_literal_value(value: Any, depth: int = 0) -> bool:
    if introspect.is_exactly(value, list, tuple, set, dict) and depth < 20:
        items = [*value, *value.values()] if type(value) is dict else value
        return all(_is_literal_value(item, depth + 1) for item in items)
    return is_scalar(value)
