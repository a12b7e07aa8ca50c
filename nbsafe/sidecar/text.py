"""Write a plan out as a module that a person would be glad to read."""

from __future__ import annotations

import ast
import textwrap
from dataclasses import dataclass

from nbsafe.sidecar import store
from nbsafe.sidecar.imports import Import, import_lines
from nbsafe.sidecar.planning import Plan
from nbsafe.sidecar.statements import Statement, first_line, is_side_effect, leaves, without_side_effects

# A line of the file, with the cell number and line that it came from.
Line = tuple[str, tuple[int, int] | None]


@dataclass
class Text:
    source: str
    origins: dict[int, tuple[int, int]]


def render(plan: Plan, name: str | None) -> Text:
    borrowed = {Import(module, what, what) for what, module in plan.borrowed.items()}
    body: list[Line] = [("", None), *((line, None) for line in import_lines(plan.imports | borrowed))]
    previous = "import"
    for statement in plan.statements:
        while body and not body[-1][0]:
            body.pop()
        gap = 2 if "definition" in (previous, statement.kind) else int(previous != statement.kind)
        body += [("", None)] * gap + _as_written(statement)
        previous = statement.kind
    header, text = _header(plan, name), "".join(f"{line}\n" for line, _ in body)
    source = store.sealed(header, text) if name else header + text
    offset = source.count("\n") - len(body) + 1
    return Text(source, {offset + at: origin for at, (_, origin) in enumerate(body) if origin})


def _header(plan: Plan, name: str | None) -> str:
    if name:
        notes = ["Running that cell again replaces this file, unless the file has been edited."]
    else:
        notes = ["The file is named after its text and checkpoints may refer to it: do not edit or rename it."]
    if plan.lacks:
        notes.append(f"Names that it lacks, as the notebook had no source for them: {', '.join(sorted(plan.lacks))}.")
    notes += [f"Left out: {what}, which needs {need} to be defined." for what, need in sorted(plan.left_out.items())]
    wrapped = "\n".join(textwrap.fill(note, 88) for note in notes)
    return f'"""Definitions from a notebook, written by %%worker_safe{f" {name}" if name else ""}.\n\n{wrapped}\n"""\n'


def _as_written(statement: Statement) -> list[Line]:
    node, cell = statement.node, statement.cell
    lines = cell.source.split("\n")
    start, end = statement.first_line, node.end_lineno or node.lineno
    if _shares_a_line(node, lines):
        return [(line, (cell.number, start)) for line in ast.unparse(without_side_effects(node)).split("\n")]
    replaced: dict[int, str | None] = {}
    for leaf in filter(is_side_effect, leaves(node)):
        if _shares_a_line(leaf, lines):
            return [(line, (cell.number, start)) for line in ast.unparse(without_side_effects(node)).split("\n")]
        replaced |= dict.fromkeys(range(leaf.lineno, (leaf.end_lineno or leaf.lineno) + 1))
        replaced[leaf.lineno] = (
            f"{lines[leaf.lineno - 1][: leaf.col_offset]}pass  # this part runs in the notebook only"
        )
    code_above = max([0, *(other.end_lineno or 0 for other in cell.tree.body if other.lineno < node.lineno)])
    while start - 1 > code_above and lines[start - 2].startswith("#") and "nbsafe:" not in lines[start - 2]:
        start -= 1
    kept = ((replaced.get(number, lines[number - 1]), number) for number in range(start, end + 1))
    return [(line, (cell.number, number)) for line, number in kept if line is not None]


def _shares_a_line(node: ast.stmt, lines: list[str]) -> bool:
    before = lines[node.lineno - 1].encode()[: node.col_offset] if first_line(node) == node.lineno else b""
    after = lines[(node.end_lineno or node.lineno) - 1].encode()[node.end_col_offset :].strip()
    return bool(before.strip()) or not (not after or after.startswith(b"#"))
