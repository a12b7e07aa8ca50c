"""The files and folders that a marked statement names, to notice one that it writes or that has changed since."""

from __future__ import annotations

import ast
import collections
import contextlib
import os
import pathlib
import time

from nbsafe.base import introspect, modules
from nbsafe.base.origins import notebook
from nbsafe.sidecar import own_lines, rules
from nbsafe.sidecar.steps import Flaw, Step
from nbsafe.syntax import harm
from nbsafe.syntax.scopes import Scope

_MOST_NAMES = 200


class NamedFiles:
    """The strings and paths in a statement's code, with how the files of those names stood before it ran."""

    def __init__(self, scopes: list[Scope]) -> None:
        only_computes = len(scopes) == 1 and all(map(own_lines.is_allowed, scopes[0].calls))
        parts = [] if only_computes else [(part, scope) for scope in scopes for part in scope.parts]
        named = dict.fromkeys(_path_in(part, scope) for part, scope in parts if isinstance(part, ast.expr))
        # A single sign is a separator, and two slashes would make Windows ask the network.
        texts = [text for text in named if len(text) > 1 and not text.startswith(("//", "\\\\")) and "\0" not in text]
        self._before = {text: modules.stamp_of(text) for text in texts[:_MOST_NAMES]}

    def note_on(self, step: Step) -> Flaw | None:
        """Give a step that has run its inputs. Return why a script could not read the same."""
        for path, before in self._before.items():
            if (stamp := modules.stamp_of(path)) is None:
                continue
            if os.path.isdir(path):
                stamp = stamp[0], time.time_ns()
            elif stamp != before:
                return rules.because(step.statement, harm.WRITES, "do that in a statement of its own")
            if not os.path.isabs(path) and not os.path.samefile(os.curdir, notebook.folder):
                fix = f"give its whole path, {os.path.abspath(path)!r}"
                return rules.because(step.statement, f"reads {path} after a change of folder", fix)
            step.inputs[os.path.abspath(path)] = stamp
        return None


def _path_in(node: ast.expr, scope: Scope) -> str:
    """Return the string or path that a literal or a name stands for, or that `ROOT / "a.csv"` gives."""
    value = scope.value(node)
    if isinstance(node, (ast.BinOp, ast.JoinedStr, ast.Subscript, ast.Call)) and not scope.is_function:
        value = own_lines.value_of(node)
    return os.fspath(value) if introspect.is_exactly(value, str, pathlib.PosixPath, pathlib.WindowsPath) else ""


def changed_since(step: Step) -> Flaw | None:
    for path, stamp in step.inputs.items():
        if _has_changed(path, stamp):
            fix = "run that statement again. If the notebook saves to that file, save elsewhere"
            return rules.because(step.statement, f"read {os.path.basename(path)}, which has changed since", fix)
    return None


def _has_changed(path: str, stamp: tuple[int, int]) -> bool:
    """Whether an input would now give other data. A folder's stamp is its own time, and that of its listing.

    Checkpoints and notebooks are saved beside the data, so in a folder only new files of its usual kind count.
    """
    now = modules.stamp_of(path)
    if not now or not os.path.isdir(path):
        return now != stamp
    if now[0] == stamp[0]:
        return False
    older, newer = collections.Counter[str](), set()
    with contextlib.suppress(OSError):
        for entry in os.scandir(path):
            if entry.is_file() and (kind := os.path.splitext(entry.name)[1]) not in (".py", ".ipynb"):
                if entry.stat().st_ctime_ns > stamp[1]:
                    newer.add(kind)
                else:
                    older[kind] += 1
    return any(kind in newer for kind, _ in older.most_common(1))
