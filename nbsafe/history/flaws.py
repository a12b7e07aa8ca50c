"""The reasons for which a statement cannot go into a sidecar, each with its fix."""

from __future__ import annotations

import ast

from nbsafe.history.effects import STREAMS, Effects
from nbsafe.history.statements import Statement, last_name, running_nodes
from nbsafe.history.steps import Flaw

_STORE = (
    'save it with torch.save({name}, "{name}.pt"), and read it in a statement of its own: '
    '{name} = torch.load("{name}.pt", weights_only=False)'
)
_COMPUTED_NAMES = frozenset({"globals", "locals", "eval", "exec"})
_IGNORE_ORDER = frozenset({"sorted", "set", "frozenset", "len", "sum", "min", "max", "any", "all"})


def of_text(statement: Statement, names_read: frozenset[str]) -> Flaw | None:
    if "get_ipython" in names_read:
        fix = (
            "import from that file instead"
            if str(statement).startswith("`%run")
            else f"write it in plain Python, or {_STORE}"
        )
        return Flaw(f"{statement} is a magic or a shell command", fix)
    if names_read & _COMPUTED_NAMES:
        return Flaw(f"{statement} uses names that are computed as it runs", f"spell the names out, or {_STORE}")
    if any(isinstance(part, (ast.Await, ast.AsyncFor, ast.AsyncWith)) for part in running_nodes(statement.node)):
        return Flaw(f"{statement} awaits, which a module cannot do", _STORE)
    return None


def of_effects(statement: Statement, effects: Effects) -> Flaw | None:
    apart = "and build {name} from the files in another statement, so that this one only reads"
    if effects.has_downloaded:
        return Flaw(f"{statement} downloads", f"download to a file in a statement of its own, {apart}")
    if effects.has_written:
        return Flaw(f"{statement} writes files", f"write them in a statement of its own, {apart}")
    if "program" in effects.kinds:
        return Flaw(f"{statement} runs another program", _STORE)
    if "picture" in effects.kinds:
        return Flaw(f"{statement} plots", "plot in a statement of its own")
    return None


def failed(statement: Statement) -> Flaw:
    return Flaw(f"{statement} stopped half way", "make {name} again, by statements that run to their end")


def trains(statement: Statement) -> Flaw:
    return Flaw(f"{statement} trains", _STORE)


def unseeded(statement: Statement, stream: str) -> Flaw:
    fix = f"call {STREAMS[stream]} just before that statement, and run both again"
    return Flaw(f"{statement} draws random numbers that no seed repeats", fix)


def differs_each_time(statement: Statement, function: str) -> Flaw:
    fix = "give that call a seed, such as 0" if "random" in function and "System" not in function else _STORE
    return Flaw(f"{statement} uses {function}(), which gives something else each time", fix)


def set_order(statement: Statement) -> Flaw:
    return Flaw(
        f"{statement} goes through a set of strings, whose order differs in each process", "use sorted(...) of the set"
    )


def unseen(name: str) -> Flaw:
    return Flaw(f"{name} was changed outside any statement, as a thread or a widget does", _STORE)


def not_watched(statement: Statement) -> Flaw:
    return Flaw(f"{statement} ran before nbsafe was loaded", "run that cell again, and then this one")


def no_source(name: str) -> Flaw:
    return Flaw(f"no statement that nbsafe saw made {name}", f"assign {name} in a cell, and run this cell again")


def sets_gone_through(node: ast.stmt) -> list[ast.expr]:
    """What the statement iterates in a way that makes the order part of its result."""
    parts = list(running_nodes(node))
    orderless = [
        part
        for part in parts
        if isinstance(part, ast.SetComp) or (isinstance(part, ast.Call) and last_name(part) in _IGNORE_ORDER)
    ]
    excused = {inner for part in orderless for inner in ast.walk(part) if inner is not part}
    found: list[ast.expr] = []
    for part in (part for part in parts if part not in excused):
        match part:
            case ast.For(iter=source) | ast.comprehension(iter=source) | ast.Starred(source):
                found.append(source)
            case ast.Call(
                ast.Name("list" | "tuple" | "enumerate" | "zip" | "iter") | ast.Attribute(attr="join"), arguments
            ):
                found += arguments
    return found
