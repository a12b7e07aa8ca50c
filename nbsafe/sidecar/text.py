"""Write a plan out as a module that a person would be glad to read. Statements keep the user's text and comments."""

from __future__ import annotations

import ast
import re
import textwrap
from dataclasses import dataclass

from nbsafe.history.imports import Import, import_lines
from nbsafe.history.steps import Step
from nbsafe.sidecar import store
from nbsafe.sidecar.planning import Group, Plan

# A line of the file, with the cell number and line that it came from.
Line = tuple[str, tuple[int, int] | None]
_BLANK: Line = "", None

_FIRST_USE = """
def __getattr__(name):
    \"""Make a name when it is first asked for.\"""
    if name in _LEFT_OUT:
        raise ImportError(_LEFT_OUT[name])
    if name not in _MAKERS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        _MAKERS[name]()
    except BaseException:
        for half_made in _MAKERS:
            if not _MAKERS[half_made].cache_info().currsize:
                globals().pop(half_made, None)
        raise
    return globals()[name]
"""
_FOR_FUNCTIONS = """
class _Builtins(dict):
    \"""Lets the functions below ask for those names too.\"""

    def __missing__(self, name):
        if name not in _MAKERS and name not in _LEFT_OUT:
            raise KeyError(name)
        return __getattr__(name)


__builtins__ = _Builtins(vars(_builtins))
"""
_NAMING = """
def _importable(function, name):
    \"""Let pickle find a closure by this name.\"""
    function.__module__, function.__qualname__ = __name__, name
    globals()[name] = function
"""


@dataclass
class Text:
    source: str
    origins: dict[int, tuple[int, int]]


def render(plan: Plan, name: str | None) -> Text:
    imports = plan.imports | {Import(module, what, what) for what, module in plan.borrowed.items()}
    lazy_names = {held for group in plan.on_first_use for held in group.names}
    functions_ask = not plan.read_later.isdisjoint(lazy_names | plan.missing.keys())
    imports |= {Import("functools", "cache", "_once")} if plan.on_first_use else set()
    imports |= {Import("builtins", "", "_builtins")} if functions_ask else set()
    # Each block is a few lines, with the number of blank lines that it wants around it.
    blocks: list[tuple[list[Line], int]] = [(_plain("\n".join(import_lines(imports))), 1)]
    if name and plan.on_first_use:
        blocks.append(
            (_plain(_listed("__all__ = [", [_quoted(held) for held in plan.wanted if held in plan.held], "]")), 1)
        )
    # A function takes its module's builtins as it is defined, so these come before any definition.
    blocks += [(_plain(_FOR_FUNCTIONS), 2)] * functions_ask
    groups = [plan.on_import, *plan.on_first_use]
    blocks += [(_plain(_NAMING), 2)] * any(group.closures for group in groups)
    for group in groups:
        body: list[tuple[list[Line], int]] = []
        for step in group.steps:
            (body if group is plan.on_import else blocks).extend((lines, 2) for lines in _moved_lambdas(step, plan))
            body.append((_as_written(step, plan, is_inside=group is not plan.on_import), 2 * step.is_definition))
        ending = [f"_importable({path}, {_quoted(given)})" for given, path in group.closures.items()]
        ending += [f"del {', '.join(group.outdated)}  # The notebook has changed this since."] * bool(group.outdated)
        body += [(_plain("\n".join(ending), indent=group is not plan.on_import), 0)]
        blocks += (
            body
            if group is plan.on_import
            else [(_maker(group, plan, [line for lines, _ in body for line in lines]), 2)]
        )
    if plan.on_first_use or plan.missing:
        makers = [
            f"{_quoted(held)}: {_maker_name(g, plan)}"
            for g in plan.on_first_use
            for held in dict.fromkeys([*g.names, *g.closures])
        ]
        left_out = [f"{_quoted(held)}: {_wrapped(flaw.message([held]))}" for held, flaw in sorted(plan.missing.items())]
        blocks += [
            (_plain(_listed("_MAKERS = {", makers, "}")), 0),
            (_plain(_listed("_LEFT_OUT = {", left_out, "}")), 0),
        ]
        blocks.append((_plain(_FIRST_USE), 2))
    lines, wanted_gap = [_BLANK], -1
    for block, gap in (entry for entry in blocks if entry[0]):
        lines += [_BLANK] * (max(gap, wanted_gap, block[0][0].startswith("#")) if wanted_gap >= 0 else 0) + block
        wanted_gap = gap
    header, text = _header(plan, name), "".join(f"{line}\n" for line, _ in lines)
    source = store.sealed(header, text) if name else header + text
    offset = source.count("\n") - len(lines) + 1
    return Text(source, {offset + at: origin for at, (_, origin) in enumerate(lines) if origin})


def variables_needed(plan: Plan) -> list[str]:
    return sorted({variable for step in plan.steps for variable in step.variables if variable.isidentifier()})


def _header(plan: Plan, name: str | None) -> str:
    if name:
        notes = ["Running that cell again replaces this file, unless the file has been edited."]
    else:
        notes = ["The file is named after its text and checkpoints may refer to it: do not edit or rename it."]
    if lazy := [held for group in plan.on_first_use for held in group.names]:
        notes.append(f"Made on first use, so that importing stays cheap: {', '.join(lazy)}.")
    if variables := variables_needed(plan):
        notes.append(
            f"The notebook had set these environment variables, and a script must too: {', '.join(variables)}."
        )
    wrapped = "\n".join(textwrap.fill(note, 88) for note in notes)
    return f'"""Definitions from a notebook, written by %%worker_safe{f" {name}" if name else ""}.\n\n{wrapped}\n"""\n'


def _quoted(text: str) -> str:
    return f'"{text}"' if text.isprintable() and not {'"', "\\"} & set(text) else repr(text)


def _wrapped(message: str) -> str:
    parts = textwrap.wrap(message, 76, drop_whitespace=False, replace_whitespace=False, expand_tabs=False)
    return "(\n" + "".join(f"        {_quoted(part)}\n" for part in parts) + "    )"


def _listed(start: str, entries: list[str], end: str) -> str:
    one_line = start + ", ".join(entries) + end
    return (
        one_line
        if len(one_line) <= 88 and "\n" not in one_line
        else "\n".join([start, *(f"    {e}," for e in entries), end])
    )


def _plain(text: str, *, indent: bool = False) -> list[Line]:
    return [("    " * indent + line, None) for line in text.strip("\n").split("\n")] if text.strip() else []


def _maker_name(group: Group, plan: Plan) -> str:
    return f"_make_{group.names[0]}" if group.names else f"_step_{plan.on_first_use.index(group) + 1}"


def _maker(group: Group, plan: Plan, body: list[Line]) -> list[Line]:
    bound = [
        name
        for step in group.steps
        for name in (*sorted(step.binds), *([step.imported.name] if step.imported else step.statement.names))
    ]
    names = ", ".join(dict.fromkeys(filter(str.isidentifier, bound)))
    start = ["@_once", f"def {_maker_name(group, plan)}():", *[f"    global {names}"] * bool(names)]
    return _plain("\n".join([*start, *(f"    {_maker_name(other, plan)}()" for other in group.after)])) + body


def _as_def(node: ast.Lambda, name: str, step: Step) -> list[Line]:
    cell = step.statement.cell
    body = ast.get_source_segment(cell.source, node.body) or ""
    body = ast.unparse(node.body) if "\n" in body or isinstance(node.body, (ast.NamedExpr, ast.Yield)) else body
    return [
        (line, (cell.number, node.lineno)) for line in (f"def {name}({ast.unparse(node.args)}):", f"    return {body}")
    ]


def _is_the_whole_value(node: ast.Lambda, step: Step, plan: Plan) -> bool:
    return plan.lambda_names[node] in step.statement.names


def _moved_lambdas(step: Step, plan: Plan) -> list[list[Line]]:
    return [
        _as_def(node, plan.lambda_names[node], step)
        for node in step.lambdas
        if not _is_the_whole_value(node, step, plan)
    ]


def _as_written(step: Step, plan: Plan, *, is_inside: bool) -> list[Line]:
    """`is_inside`: for the body of a function."""
    if step.imported:
        return _plain(import_lines({step.imported})[0], indent=is_inside)
    node, cell = step.statement.node, step.statement.cell
    if whole := [_as_def(f, plan.lambda_names[f], step) for f in step.lambdas if _is_the_whole_value(f, step, plan)]:
        return [("    " * is_inside + line, origin) for line, origin in whole[0]]
    rows = cell.source.encode().split(b"\n")
    starts = [0]
    for row in rows:
        starts.append(starts[-1] + len(row) + 1)

    def span(part: ast.stmt | ast.expr) -> tuple[int, int]:
        return starts[part.lineno - 1] + part.col_offset, starts[(part.end_lineno or 1) - 1] + (
            part.end_col_offset or 0
        )

    omitted = [span(leaf) for leaf in step.omitted]
    changes = [(*where, "pass") for where in omitted]
    changes += [
        (*span(f), plan.lambda_names[f]) for f in step.lambdas if not any(a <= span(f)[0] < b for a, b in omitted)
    ]
    if is_inside:  # A name that is declared global cannot be annotated.
        annotated = [part for part in _outside_definitions(node) if isinstance(part, ast.AnnAssign) and part.simple]
        changes += [(span(part.target)[1], span(part.annotation)[1], "") for part in annotated]
    start, end = span(node)
    first = step.statement.first_line
    if not node.col_offset:
        code_above = max([0, *(other.end_lineno or 0 for other in cell.tree.body if other.lineno < node.lineno)])
        while (
            first - 1 > code_above
            and rows[first - 2].startswith(b"#")
            and not re.match(rb"#\s*(nbsafe:|@|%%)", rows[first - 2])
        ):
            first -= 1
        start = starts[first - 1]
    rest_of_line = rows[(node.end_lineno or 1) - 1][node.end_col_offset :]
    text = cell.source.encode()[: end + len(rest_of_line) * rest_of_line.strip().startswith(b"#")]
    for low, high, replacement in sorted(changes, reverse=True):
        text = text[:low] + replacement.encode() + text[high:]
    source = text[start:].decode()
    # Indenting a line inside a string would change the string.
    strings = (
        [part for part in ast.walk(ast.parse(source)) if isinstance(part, (ast.Constant, ast.JoinedStr))]
        if is_inside
        else []
    )
    if any(part.lineno != part.end_lineno for part in strings):
        source = _with_one_line_strings(source)
    last = node.end_lineno or first
    return [
        ("    " * (is_inside and bool(line)) + line, (cell.number, min(first + at, last)))
        for at, line in enumerate(source.split("\n"))
    ]


def _with_one_line_strings(source: str) -> str:
    """`unparse` writes every string on one line but a docstring, whose indentation does not matter."""
    return ast.unparse(ast.parse(source))


def _outside_definitions(node: ast.AST) -> list[ast.AST]:
    if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
        return []
    return [node, *(inner for child in ast.iter_child_nodes(node) for inner in _outside_definitions(child))]
