"""The user's own modules in a sidecar. A script runs them again, and may then not get what the notebook has."""

from __future__ import annotations

import ast
import functools
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from nbsafe.base import introspect, modules, origins
from nbsafe.base.origins import notebook
from nbsafe.sidecar import chance
from nbsafe.sidecar.steps import Flaw, Step
from nbsafe.state import own_modules
from nbsafe.syntax import harm
from nbsafe.syntax.scopes import Reach, Scope
from nbsafe.syntax.statements import root_name

_SHARED_DRAW = re.compile(r"(numpy\.)?random\.(?!default_rng|seed)[a-z]\w*|torch\.rand\w*")


def modules_behind(steps: Iterable[Step]) -> list[str]:
    """Return the user's modules that the imports among these steps run."""
    imports = [step.imported for step in steps if step.imported]
    return own_modules.needed_with(name for each in imports for name in (each.module, each.dotted)) if imports else []


def seeded_by(own: list[str]) -> dict[str, tuple[int | None, int]]:
    """Return the generators that a file must put back after it has imported these modules."""
    texts = [known.text for known in map(origins.module_text, own) if known and b"seed" in known.text]
    streams = (stream for stream in chance.STREAMS if any(stream.strip("<>").encode() in text for text in texts))
    return dict.fromkeys(streams, (None, 0))


def harm_in(module: str, own: list[str]) -> Flaw | None:
    """Return why a script must not import a module, which runs these of the user's."""
    why = next(filter(None, map(harm.in_module, own)), "")
    fix = "move that line into a function, call the function from a cell, and restart the kernel"
    return Flaw(f"importing {module} again is not safe: {why}", fix) if why else None


def difference_in(module: str) -> Flaw | None:
    """Return why a script's import of a module would not give what the notebook's import gave."""
    if (known := origins.module_text(module)) is None:
        return None
    file, now = os.path.basename(known.path), modules.stamp_of(known.path)
    # %autoreload takes an edit up without a new import.
    may_be_edited = now not in (None, known.stamp) and "IPython.extensions.autoreload" not in sys.modules
    if may_be_edited and Path(known.path).read_bytes() != known.text:
        return Flaw(f"{file} has been edited since it was imported", "restart the kernel, and run the cells again")
    if line := _line_that_draws(module, known):
        return Flaw(f"{file}, line {line}, draws random numbers that no seed repeats", "set a seed above that line")
    return None


@functools.lru_cache(maxsize=256)
def _line_that_draws(module: str, known: origins.ModuleText) -> int:
    """Return the first line that draws from a shared generator before any seed, or else 0."""
    for node in known.tree.body:
        scopes = Reach(node, vars(sys.modules[module]), known.tree).follow()
        called = [scope.dotted(call) for scope in scopes for call in scope.calls]
        if any("seed" in name for name in called):
            break
        if any(map(_SHARED_DRAW.fullmatch, called)):
            return node.lineno
    return 0


@functools.lru_cache(maxsize=1024)
def changes_its_module(call: ast.Expr) -> bool:
    """Whether a cell's call into a module of the user's seems to change one of that module's globals."""
    return any(map(_changes_a_global, Reach(call, notebook.namespace).follow()))


def _changes_a_global(scope: Scope) -> bool:
    for part in scope.parts:
        match part:
            case ast.Global():
                return True
            case ast.Expr(ast.Call(ast.Attribute(receiver))) if introspect.is_a(
                scope.value(receiver), (list, dict, set)
            ):
                return True
            case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()) if not scope.is_local(root_name(part)):
                owner = scope.namespace.get(root_name(part))
                if origins.is_users_code(owner) or not introspect.library_of(owner):
                    return True
    return False
