"""A cell's text to a syntax tree whose line numbers are the cell's own."""

from __future__ import annotations

import ast
import functools
import re
import tokenize
import warnings
from dataclasses import dataclass
from typing import Any

from nbsafe.base.origins import MARKER_COMMENT, PYTHON_CELL_MAGICS

_CELL_MAGIC = re.compile(r"%%(\w+)")
# What follows one of these is a statement like any other.
_TIMING_MAGIC = re.compile(r"^( *(?:[\w, ]+= *)?)%(?:time|timeit|prun) +(?:-[nr] ?\d+ +|-\w +)*", re.MULTILINE)
# IPython takes a cell of one such line for a magic, even without the percent sign.
_AUTOMAGIC = re.compile(r"(?:(?:re|un)?load_ext|config|pip|conda|cd|ls|cat|mkdir|matplotlib|run) .*")


class NotPython(Exception):
    """The message is the cause, in one line."""


@dataclass(frozen=True)
class ParsedCell:
    """One code cell of a saved notebook, as Python."""

    tree: ast.Module
    is_marked: bool


def parse(number: int, source: str) -> ParsedCell:
    lines = re.split(r"\r\n?|\n", source.removeprefix("\ufeff"))
    is_marked, start = False, 0
    # Colab allows comments, such as `#@title`, above a cell magic.
    for line in map(str.strip, lines):
        if magic := _CELL_MAGIC.match(line):
            if magic[1] not in PYTHON_CELL_MAGICS and magic[1] != "timeit":
                return ParsedCell(ast.Module([], []), False)
            is_marked |= magic[1] == "worker_safe"
        elif line and not line.startswith("#"):
            break
        is_marked |= bool(MARKER_COMMENT.match(line))
        start += 1
    code = _TIMING_MAGIC.sub(r"\1", "\n".join(lines[start:]))
    tree = _parse_code(code, start + 1)
    for node in ast.walk(tree):
        node.cell = number  # type: ignore[attr-defined]
    return ParsedCell(tree, is_marked)


def _parse_code(code: str, first_line: int) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                tree = ast.parse(code)
            except SyntaxError:
                code = f"%{code}" if _AUTOMAGIC.fullmatch(code.rstrip()) else code
                tree = ast.parse(_transformer().transform_cell(code))
    except SyntaxError as error:
        raise NotPython(f"syntax error at line {(error.lineno or 1) + first_line - 1}: {error.msg}") from error
    except (RecursionError, MemoryError) as error:
        raise NotPython("it is nested too deeply to parse") from error
    except (ValueError, RuntimeError, IndexError, tokenize.TokenError) as error:
        raise NotPython("syntax error: IPython cannot read it") from error
    return ast.increment_lineno(tree, first_line - 1)


@functools.cache
def _transformer() -> Any:
    # Slow to import, and a notebook in plain Python has no need of it.
    from IPython.core.inputtransformer2 import TransformerManager

    class KeepingLineNumbers(TransformerManager):
        def do_one_token_transform(self, lines: list[str]) -> tuple[bool, list[str]]:
            """Transform one magic, and keep the number of lines.

            IPython joins a magic that is continued by backslashes, which would move every later line up.
            """
            changed, new = super().do_one_token_transform(lines)  # type: ignore[no-untyped-call]
            if lost := len(lines) - len(new):
                joined = next((i for i, (old, line) in enumerate(zip(lines, new, strict=False)) if old != line), 0)
                new[joined + 1 : joined + 1] = ["\n"] * lost
            return changed, new

    return KeepingLineNumbers()  # type: ignore[no-untyped-call]
