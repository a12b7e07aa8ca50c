"""One step's text in a sidecar: the user's own, with its comments, but with lambdas named and secrets taken out."""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Iterator

from nbsafe.sidecar.planning import Plan
from nbsafe.sidecar.steps import Step
from nbsafe.syntax import secrets
from nbsafe.syntax.imports import import_lines
from nbsafe.syntax.statements import FUNCTIONS, bound_names

# A line of the file, with the cell number and line that it came from.
Line = tuple[str, tuple[int, int] | None]
_NOT_A_COMMENT_ON_CODE = re.compile(r"#\s*(nbsafe:|@|%%)")


def plain(text: str) -> list[Line]:
    """Split text that no cell has into lines."""
    return [(line, None) for line in text.strip("\n").split("\n")] if text.strip() else []


def _global_reads(node: ast.AST, name: str, *, is_in_function: bool = False) -> Iterator[ast.Name]:
    """Yield the places at which the functions in a statement read a global."""
    if isinstance(node, (*FUNCTIONS, ast.Lambda)):
        is_in_function = True
        for part in ast.walk(node):
            is_parameter = isinstance(part, ast.arg) and part.arg == name
            if is_parameter or (isinstance(part, (ast.Name, ast.alias)) and name in bound_names(part)):
                return
    if is_in_function and isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Load):
        yield node
    for child in ast.iter_child_nodes(node):
        yield from _global_reads(child, name, is_in_function=is_in_function)


class Quoter:
    """Quotes the steps of one plan."""

    def __init__(self, plan: Plan) -> None:
        self._lambda_names = plan.lambda_names
        # The globals that a named file's functions read and that it lacks. Asking the module for one gives the reason.
        self.lacking = plan.missing.keys() & plan.read_later if plan.is_named else set()
        # The name of each secret, by the environment variable that stands for it.
        self.variables: dict[str, str] = {}
        self.variable_of: dict[str, str] = {}
        for node, name in (pair for step in plan.steps for pair in step.statement.secrets.items()):
            if (text := secrets.text_of(node)) not in self.variable_of:
                base = re.sub(r"\W", "_", name).upper()
                candidates = itertools.chain([base], (f"{base}_{number}" for number in itertools.count(2)))
                self.variable_of[text] = variable = next(each for each in candidates if each not in self.variables)
                self.variables[variable] = name

    def moved_lambdas(self, step: Step, *, is_indented: bool) -> list[list[Line]]:
        """Return a `def` for each of a step's lambdas, which is to stand above it."""
        moved = [node for node in step.lambdas if self._lambda_names[node] not in step.statement.names]
        return [self._as_def(node, step, is_indented) for node in moved]

    def as_written(self, step: Step, *, is_indented: bool) -> list[Line]:
        if step.imported:
            return plain("    " * is_indented + import_lines({step.imported})[0])
        node, cell = step.statement.node, step.statement.cell
        for function in step.lambdas:
            if self._lambda_names[function] in step.statement.names:  # `halve = lambda x: ...`
                return self._as_def(function, step, is_indented)
        rows, first = cell.source.split("\n"), step.statement.first_line
        code_above = max([0, *(other.end_lineno or 0 for other in cell.tree.body if other.lineno < node.lineno)])
        comments: list[str] = []
        while not node.col_offset and first - 1 > code_above and rows[first - 2].startswith("#"):
            if _NOT_A_COMMENT_ON_CODE.match(rows[first - 2]):
                break
            first -= 1
            comments.insert(0, rows[first - 1])
        changes: dict[ast.stmt | ast.expr, str] = dict.fromkeys(step.omitted, "pass")
        changes |= {function: self._lambda_names[function] for function in step.lambdas}
        rest = rows[(node.end_lineno or 1) - 1].encode()[node.end_col_offset :].decode()
        source = self._source(node, step, changes) + (rest if rest.strip().startswith("#") else "")
        # Without the variable a default would be taken in silence.
        needed = [] if step.is_definition else sorted(step.variables)
        checks = [f'assert "{name}" in os.environ, "Set {name}, as the notebook did."' for name in needed]
        lines = self._lines("\n".join([*comments, source]), step, first, is_indented)
        return [("    " * is_indented + check, None) for check in checks] + lines

    def _as_def(self, node: ast.Lambda, step: Step, is_indented: bool) -> list[Line]:
        body = self._source(node.body, step, {})
        if "\n" in body or isinstance(node.body, (ast.NamedExpr, ast.Yield)):
            body = f"({body})"
        source = f"def {self._lambda_names[node]}({ast.unparse(node.args)}):\n    return {body}"
        return self._lines(source, step, node.lineno, is_indented)

    def _source(self, node: ast.stmt | ast.expr, step: Step, changes: dict[ast.stmt | ast.expr, str]) -> str:
        """Return a node's text, with these changes and a read of the environment for each secret."""
        changes |= {secret: self._read_of(secret) for secret in step.statement.secrets.keys() & ast.walk(node)}
        for name in self.lacking & step.later:
            changes |= dict.fromkeys(_global_reads(node, name), f"_this_module.{name}")
        source = step.statement.cell.source.encode()  # Columns are counted in bytes.
        starts = [0, *itertools.accumulate(len(row) + 1 for row in source.split(b"\n"))]

        def span(part: ast.stmt | ast.expr) -> tuple[int, int]:
            return starts[part.lineno - 1] + part.col_offset, starts[(part.end_lineno or 1) - 1] + (
                part.end_col_offset or 0
            )

        position, end = span(node)
        if getattr(node, "decorator_list", None):
            position = starts[step.statement.first_line - 1]
        pieces = []
        for part in sorted(changes, key=lambda part: (span(part)[0], -span(part)[1])):
            if span(part)[0] >= position:  # Otherwise it lies inside the last change.
                pieces += [source[position : span(part)[0]].decode(), changes[part]]
                position = span(part)[1]
        return "".join(pieces) + source[position:end].decode()

    def _read_of(self, secret: ast.expr) -> str:
        """Return the code that gets a secret from the environment. For an f-string the variable has `{}` in it."""
        read = f'os.environ["{self.variable_of[secrets.text_of(secret)]}"]'
        match secret:
            case ast.Constant(bytes()):
                return f"os.fsencode({read})"
            case ast.JoinedStr(parts) if fields := [part for part in parts if isinstance(part, ast.FormattedValue)]:
                return f"{read}.format({', '.join(ast.unparse(ast.JoinedStr([field])) for field in fields)})"
        return read

    def _lines(self, source: str, step: Step, first: int, is_indented: bool) -> list[Line]:
        source = secrets.blanked(source)
        # Indenting a line inside a string would change the string.
        strings = [part for part in ast.walk(ast.parse(source)) if isinstance(part, (ast.Constant, ast.JoinedStr))]
        fixed = {number for part in strings for number in range(part.lineno, part.end_lineno or 0)}
        last, number = step.statement.node.end_lineno or first, step.statement.cell.number
        return [
            (f"    {line}" if is_indented and line and at not in fixed else line, (number, min(first + at, last)))
            for at, line in enumerate(source.split("\n"))
        ]
