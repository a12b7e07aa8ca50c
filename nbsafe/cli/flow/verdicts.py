"""Whether something that crosses to a worker is a finding, and in which words."""

from __future__ import annotations

import ast
from typing import NamedTuple

from nbsafe.checks.rules import lambdas, notebook_definition, open_handle, refused_handle
from nbsafe.checks.subject import ELSEWHERE
from nbsafe.cli.flow import handles
from nbsafe.cli.flow.extension import Extension
from nbsafe.cli.flow.values import Definition, Handle
from nbsafe.handles.reopening import writable

_NOT_SENT = f"Workers {ELSEWHERE} cannot be given it."
_LOAD = "Put %load_ext nbsafe at the top of the notebook."
_MOVE_OUT = "Define it outside any function, in a %%worker_safe cell."


class Verdict(NamedTuple):
    rule: str
    what: str
    outcome: str
    fix: str


def verdict_on(value: Definition | Handle, extension: Extension) -> Verdict | None:
    verdict = _on_handle(value, extension) if isinstance(value, Handle) else _on_definition(value, extension)
    return verdict if verdict and verdict.rule not in extension.ignore else None


def _on_handle(handle: Handle, extension: Extension) -> Verdict | None:
    if handle.is_closed:
        return None
    if handle.how_to_read:
        refusal = writable(handle.kind, handle.how_to_read)
        return Verdict(refused_handle.NAME, handle.kind, refusal.reason, refusal.fix)
    if extension.repairs:
        return None
    fix = open_handle.LOCK_FIX if handle.kind == handles.LOCK else open_handle.FIX
    return Verdict(open_handle.NAME, handle.kind, _NOT_SENT, fix if extension.is_loaded else f"{_LOAD} {fix}")


def _on_definition(definition: Definition, extension: Extension) -> Verdict | None:
    if extension.repairs or definition.has_sidecar:
        return None
    if isinstance(definition.node, ast.Lambda):
        return Verdict(lambdas.NAME, "", _NOT_SENT, lambdas.FIX if extension.is_loaded else f"{_LOAD} {lambdas.FIX}")
    outcome, fix = (
        (_NOT_SENT, _MOVE_OUT) if definition.is_local else (notebook_definition.OUTCOME, notebook_definition.FIX)
    )
    return Verdict(notebook_definition.NAME, definition.name, outcome, fix if extension.is_loaded else _LOAD)
