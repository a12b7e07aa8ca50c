"""What a cell's top-level statements bind, and which global names a definition uses."""

from __future__ import annotations

import ast
import builtins
import copy
import functools
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from nbsafe.introspect import MISSING, code_names
from nbsafe.origins import Cell

Kind = Literal["definition", "import", "constant", "other"]
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
# Calls that make a type, and so define as much as a class statement does.
_TYPE_FACTORIES = frozenset(
    {"namedtuple", "NamedTuple", "TypeVar", "ParamSpec", "TypeVarTuple", "NewType", "TypedDict", "Enum", "IntEnum"}
)
_LITERAL_NODES = (ast.Constant, ast.Tuple, ast.List, ast.Set, ast.Dict, ast.UnaryOp, ast.BinOp)
_LITERAL_PARTS = (*_LITERAL_NODES, ast.operator, ast.unaryop, ast.expr_context)
_LONGEST_REPEAT = 10_000


@dataclass(frozen=True, eq=False)
class Statement:
    """A top-level statement of a cell. An `if` or `try` counts as one, of the kind of what it holds."""

    cell: Cell
    node: ast.stmt
    kind: Kind
    names: tuple[str, ...]

    @property
    def first_line(self) -> int:
        return first_line(self.node)


def first_line(node: ast.stmt) -> int:
    return min([node.lineno, *(decorator.lineno for decorator in getattr(node, "decorator_list", ()))])


@functools.lru_cache(maxsize=1024)
def statements_of(cell: Cell) -> list[Statement]:
    return [Statement(cell, node, kind_of(node), tuple(dict.fromkeys(bound_names(node)))) for node in cell.tree.body]


def blocks(node: ast.stmt) -> list[list[ast.stmt]]:
    """The branches of an `if` or `try`; none for any other statement."""
    if isinstance(node, ast.If):
        return [node.body, node.orelse]
    if isinstance(node, ast.Try):
        return [node.body, *(handler.body for handler in node.handlers), node.orelse, node.finalbody]
    return []


def leaves(node: ast.stmt) -> Iterator[ast.stmt]:
    if not blocks(node):
        yield node
    for block in blocks(node):
        for inner in block:
            yield from leaves(inner)


def kind_of(node: ast.stmt) -> Kind:
    if blocks(node):
        kinds = {kind_of(leaf) for leaf in leaves(node)}
        # A constant under a condition is a value that was chosen at run time.
        return "definition" if "definition" in kinds else "import" if "import" in kinds else "other"
    if isinstance(node, (*FUNCTIONS, ast.ClassDef)) or type(node).__name__ == "TypeAlias":
        return "definition"
    if isinstance(node, (ast.Import, ast.ImportFrom)):
        return "import"
    if isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value is not None:
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        if all(isinstance(target, ast.Name) for target in targets) and _makes_code(node.value):
            return "definition"
        parts = [part for target in targets for part in ast.walk(target)]
        if is_literal(node.value) and not any(isinstance(part, (ast.Attribute, ast.Subscript)) for part in parts):
            return "constant"
    return "other"


def last_name(node: ast.expr) -> str:
    """`dataclass` for `dataclass`, `dataclasses.dataclass` and `dataclass(frozen=True)`."""
    if isinstance(node, ast.Call):
        return last_name(node.func)
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def _makes_code(value: ast.expr) -> bool:
    return isinstance(value, ast.Lambda) or (isinstance(value, ast.Call) and last_name(value) in _TYPE_FACTORIES)


def is_literal(node: ast.expr) -> bool:
    parts = list(ast.walk(node))
    if not all(isinstance(part, _LITERAL_PARTS) for part in parts):
        return False
    # `[0] * 10**9` is a computation, and a costly one to repeat.
    numbers = [part.value for part in parts if isinstance(part, ast.Constant) and type(part.value) is int]
    is_sequence = any(isinstance(p, (ast.List, ast.Tuple)) or type(getattr(p, "value", 0)) is str for p in parts)
    operators = {type(part.op) for part in parts if isinstance(part, ast.BinOp)}
    grows = ast.Pow in operators or max(numbers, default=0) > _LONGEST_REPEAT
    return not (is_sequence and ast.Mult in operators and grows)


def constant_value(statement: Statement, name: str) -> Any:
    """The value that a constant's statement gives to `name`, or MISSING if the statement raises."""
    node = statement.node
    if isinstance(node, ast.AnnAssign):
        assert node.value is not None
        node = ast.copy_location(ast.Assign([node.target], node.value), node)
    values: dict[str, Any] = {}
    try:
        exec(compile(ast.Module([node], []), "<constant>", "exec"), {"__builtins__": {}}, values)
    except (ArithmeticError, TypeError, ValueError):
        return MISSING
    return values[name]


def same_literal(left: Any, right: Any) -> bool:
    """Equality that tells 1 from 1.0 and True, and runs nothing but the builtin types' code."""
    if type(left) is not type(right):
        return False
    if type(left) is dict:
        return same_literal(list(left.items()), list(right.items()))
    if type(left) in (list, tuple):
        return len(left) == len(right) and all(map(same_literal, left, right))
    return bool(left == right)


def bound_names(node: ast.AST) -> Iterator[str]:
    if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
        yield node.name
    elif isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        yield node.id
    elif not isinstance(node, (ast.Lambda, ast.comprehension)):
        for child in ast.iter_child_nodes(node):
            yield from bound_names(child)


@dataclass(frozen=True)
class Uses:
    at_import: frozenset[str]
    anywhere: frozenset[str]
    writes_globals: bool


def uses_of(node: ast.stmt, *, lazy_annotations: bool) -> Uses:
    """The global names that a statement reads: as it runs, and when its functions are called later."""
    kept = without_side_effects(node)
    try:
        code = compile(ast.Module([kept], []), "<definition>", "exec", dont_inherit=True)
    except SyntaxError:  # such as a top-level await
        return Uses(frozenset({"await"}), frozenset({"await"}), False)
    at_import = set(_read_at_once(kept, frozenset(), lazy_annotations))
    later = {name for function in _functions(code) for name in code_names(function).global_reads}
    annotated = set(_read_at_once(kept, frozenset(), False))
    writes = any(isinstance(part, ast.Global) for part in ast.walk(kept))
    own = {"__name__", "__annotations__", "__module__", "__qualname__"}
    return Uses(frozenset(at_import - own), frozenset((at_import | later | annotated) - own), writes)


def is_builtin(name: str) -> bool:
    # IPython adds these two to the builtins, and a plain interpreter lacks them.
    return hasattr(builtins, name) and name not in ("get_ipython", "display")


def _functions(code: types.CodeType) -> Iterator[types.CodeType]:
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            if constant.co_flags & 1 and constant.co_name != "__annotate__":  # CO_OPTIMIZED: no class body
                yield constant
            else:
                yield from _functions(constant)


def _read_at_once(node: ast.AST, local: frozenset[str], lazy_annotations: bool) -> Iterator[str]:
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id not in local:
        yield node.id
    local |= {parameter.name for parameter in getattr(node, "type_params", ())}
    if isinstance(node, (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)):
        local |= {name for part in node.generators for name in bound_names(part.target)}
    for field, value in ast.iter_fields(node):
        if field == "body" and isinstance(node, (*FUNCTIONS, ast.Lambda)):
            continue
        if field in ("annotation", "returns") and lazy_annotations:
            continue
        seen = local
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST):
                yield from _read_at_once(child, seen, lazy_annotations)
                if field == "body" and getattr(child, "value", True) is not None:
                    seen |= set(bound_names(child))


def without_side_effects(node: ast.stmt) -> ast.stmt:
    """An `if` or `try` with only its definitions, imports and constants; `node` itself if it has no others."""
    if not blocks(node) or not any(map(is_side_effect, leaves(node))):
        return node
    kept = copy.deepcopy(node)
    for block in blocks(kept):
        was_filled = bool(block)
        block[:] = [without_side_effects(inner) for inner in block if blocks(inner) or not is_side_effect(inner)]
        if was_filled and not block:
            block.append(ast.copy_location(ast.Pass(), node))
    return kept


def is_side_effect(leaf: ast.stmt) -> bool:
    return kind_of(leaf) == "other" and not isinstance(leaf, (ast.Pass, ast.Raise))
