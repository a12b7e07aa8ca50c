"""What a cell's top-level statements bind, and which global names a definition uses."""

from __future__ import annotations

import ast
import builtins
import copy
import functools
import inspect
import sys
import types
import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal

from nbsafe.base.findings import shortened
from nbsafe.base.introspect import code_names, code_objects, package_of
from nbsafe.base.origins import Cell, notebook
from nbsafe.syntax import secrets

Kind = Literal["definition", "import", "constant", "other"]
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
# Calls that make a type, and so define as much as a class statement does.
_TYPE_FACTORIES = frozenset(
    {"namedtuple", "NamedTuple", "TypeVar", "ParamSpec", "TypeVarTuple", "NewType", "TypedDict", "Enum", "IntEnum"}
)
_LITERAL_NODES = (ast.Constant, ast.Tuple, ast.List, ast.Set, ast.Dict, ast.UnaryOp, ast.BinOp)
_LITERAL_PARTS = (*_LITERAL_NODES, ast.operator, ast.unaryop, ast.expr_context)
_LONGEST_REPEAT = 10_000
_RUN_METHODS = (ast.BinOp, ast.AugAssign, ast.For, ast.comprehension, ast.With)
_SIMPLE = (*FUNCTIONS, ast.ClassDef, ast.Assign, ast.AnnAssign, ast.Import, ast.ImportFrom)
_OF_EVERY_MODULE = frozenset({"__name__", "__annotations__", "__module__", "__qualname__", "__doc__", "__builtins__"})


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

    @property
    def bare_call(self) -> ast.Call | None:
        """The call that the statement consists of, if it is nothing else."""
        return self.node.value if isinstance(self.node, ast.Expr) and isinstance(self.node.value, ast.Call) else None

    @functools.cached_property
    def parts(self) -> list[ast.AST]:
        """The nodes that run with it, which the bodies of its functions do not."""
        return list(_running_nodes(self.node))

    @property
    def computes(self) -> bool:
        """Whether it may run code. A plain definition does not, and neither does `b = [a]`."""
        kinds = ast.Call if self.kind == "definition" else (ast.Call, ast.Attribute, ast.Subscript, *_RUN_METHODS)
        return any(isinstance(part, kinds) or getattr(part, "decorator_list", None) for part in self.parts)

    @functools.cached_property
    def stored(self) -> frozenset[str]:
        """The names to whose attributes or items it assigns."""
        parts = (part for part in self.parts if isinstance(part, (ast.Attribute, ast.Subscript)))
        return frozenset(root_name(part) for part in parts if not isinstance(part.ctx, ast.Load))

    @property
    def secrets(self) -> dict[ast.expr, str]:
        return secrets.within(self.node)

    def is_temporary(self, name: str) -> bool:
        """Whether it binds a name only for its own use, as a loop does its variable."""
        own = [part.target for part in self.parts if isinstance(part, ast.For)]
        own += [part.optional_vars for part in self.parts if isinstance(part, ast.withitem) and part.optional_vars]
        return any(name in bound_names(target) for target in own)

    def uses(self) -> Uses:
        lazy_annotations = sys.version_info >= (3, 14) or any(
            "import annotations" in cell.source and "from __future__" in cell.source for cell in notebook.cells
        )
        code = compiled(self.node)
        at_once = set(_read_at_once(self.node, frozenset(), lazy_annotations)) - _OF_EVERY_MODULE
        inner = list(map(code_names, _functions(code)))
        later = {name for names in inner for name in (*names.global_reads, *names.global_writes)} - _OF_EVERY_MODULE
        annotated = set(_read_at_once(self.node, frozenset(), False)) if lazy_annotations else set()
        words = {word for part in code_objects(code) for word in (*part.co_names, *part.co_consts) if type(word) is str}
        return Uses(*map(frozenset, (at_once, later, annotated - at_once - _OF_EVERY_MODULE, words)))

    def __str__(self) -> str:
        """Quote the statement, as a message does."""
        text, hidden = ast.unparse(self.node), self.secrets
        for secret in hidden:
            text = text.replace(ast.unparse(secret), "...")
        text, _, rest = text.partition("\n")
        match self.node:
            case (
                ast.Expr(ast.Call(_, [ast.Constant(str(name)), *_]))
                | ast.Assign(value=ast.Call(_, [ast.Constant(str(name)), *_]))
            ) if "get_ipython()" in text and not hidden:
                text = f"!{name}" if ".system(" in text or ".getoutput(" in text else f"%{name}"
        shown = shortened(f"{text} ..." if rest else text)
        return f"`{shown}` (cell {self.cell.number}, line {self.first_line})"


def first_line(node: ast.stmt | ast.expr) -> int:
    return min([node.lineno, *(decorator.lineno for decorator in getattr(node, "decorator_list", ()))])


@functools.lru_cache(maxsize=1024)
def statements_of(cell: Cell) -> list[Statement]:
    return [Statement(cell, node, kind_of(node), tuple(dict.fromkeys(bound_names(node)))) for node in cell.tree.body]


def blocks(node: ast.stmt) -> list[list[ast.stmt]]:
    """Return the branches of an `if` or `try`; none for any other statement."""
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
        if "definition" in kinds:
            return "definition"
        return "import" if "import" in kinds else "other"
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
    """Return the last word of a name or a call: `dataclass` for `dataclasses.dataclass(frozen=True)`."""
    if isinstance(node, ast.Call):
        return last_name(node.func)
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def arguments_of(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def defaults_in(function: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> list[ast.expr]:
    return [*function.args.defaults, *filter(None, function.args.kw_defaults)]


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


def bound_names(node: ast.AST) -> Iterator[str]:
    if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
        yield node.name
    elif isinstance(node, ast.alias):
        yield node.asname or package_of(node.name)
    elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        yield node.id
    elif not isinstance(node, (ast.Lambda, ast.comprehension)):
        for child in ast.iter_child_nodes(node):
            yield from bound_names(child)


@dataclass(frozen=True)
class Uses:
    """The global names that a statement reads as it runs, that its functions read later, and that it only
    annotates with.
    """

    at_once: frozenset[str]
    later: frozenset[str]
    annotated: frozenset[str]
    # Every name and string in it.
    words: frozenset[str]


def compiled(node: ast.stmt) -> types.CodeType:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        code: types.CodeType = compile(
            ast.Module([node], []), "<statement>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True
        )
    return code


def is_builtin(name: str) -> bool:
    """Whether a sidecar has this name without any statement. IPython adds `get_ipython`, which a script lacks."""
    return hasattr(builtins, name) and name != "get_ipython"


def _running_nodes(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    for field, value in ast.iter_fields(node):
        if field != "body" or not isinstance(node, (*FUNCTIONS, ast.Lambda)):
            for child in _nodes_in(value):
                yield from _running_nodes(child)


def _nodes_in(field: object) -> list[ast.AST]:
    items = field if isinstance(field, list) else [field]
    return [item for item in items if isinstance(item, ast.AST)]


def root_name(node: ast.AST) -> str:
    """Return the name that an expression starts from: `cfg` for `cfg.sizes[0].append`."""
    while isinstance(node, (ast.Attribute, ast.Subscript, ast.Call)):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


def _functions(code: types.CodeType) -> Iterator[types.CodeType]:
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            # A class body is not optimized, and a comprehension runs at once.
            runs_later = constant.co_flags & inspect.CO_OPTIMIZED and not constant.co_name.endswith(
                ("comp>", "__annotate__")
            )
            if runs_later:
                yield constant
            else:
                yield from _functions(constant)


def _read_at_once(node: ast.AST, local: frozenset[str], lazy_annotations: bool) -> Iterator[str]:
    read = node.target if isinstance(node, ast.AugAssign) else node
    if (
        isinstance(read, ast.Name)
        and (read is not node or not isinstance(read.ctx, ast.Store))
        and read.id not in local
    ):
        yield read.id
    local |= {parameter.name for parameter in getattr(node, "type_params", ())}
    if isinstance(node, (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)):
        yield from _read_at_once(node.generators[0].iter, local, lazy_annotations)
        local |= {name for part in node.generators for name in bound_names(part.target)}
    for field, value in ast.iter_fields(node):
        is_deferred = field == "body" and isinstance(node, (*FUNCTIONS, ast.Lambda))
        is_alias = field == "value" and type(node).__name__ == "TypeAlias"
        if is_deferred or (lazy_annotations and field in ("annotation", "returns")) or (is_alias and lazy_annotations):
            continue
        seen = local | _bound_for_the_body(node) if field == "body" else local
        for child in _nodes_in(value):
            yield from _read_at_once(child, seen, lazy_annotations)
            # What a branch or a loop binds may never be bound, and the earlier value would then be read.
            if isinstance(child, (*_SIMPLE, ast.withitem)) and getattr(child, "value", True) is not None:
                seen |= set(bound_names(child))


def _bound_for_the_body(node: ast.AST) -> set[str]:
    targets = [node.target] if isinstance(node, ast.For) else getattr(node, "items", [])
    names = {name for target in targets for name in bound_names(target)}
    return names | {node.name} if isinstance(node, ast.ExceptHandler) and node.name else names


def only_displays(node: ast.AST) -> bool:
    """Whether it is a call of IPython's `display`, which a script lacks, with no call that changes a value."""
    match node:
        case ast.Expr(ast.Call(ast.Name("display")) as call):
            return all(
                part is call or last_name(part) in ("len", "head")
                for part in ast.walk(call)
                if isinstance(part, ast.Call)
            )
    return False


def is_main_guard(node: ast.AST) -> bool:
    """Whether it is the test `__name__ == "__main__"`."""
    match node:
        case ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")]):
            return True
    return False


def is_side_effect(leaf: ast.stmt) -> bool:
    return kind_of(leaf) == "other" and not isinstance(leaf, (ast.Pass, ast.Raise))


def without(node: ast.stmt, omitted: Collection[ast.stmt]) -> ast.stmt:
    """Return a copy with `pass` in place of these statements."""
    passes = {id(leaf): ast.copy_location(ast.Pass(), leaf) for leaf in omitted}
    return copy.deepcopy(node, passes) if omitted else node
