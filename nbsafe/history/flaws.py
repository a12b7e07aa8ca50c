"""The reasons for which a statement cannot go into a sidecar, each with its fix."""

from __future__ import annotations

import ast

from nbsafe.history.statements import Statement, is_main_guard
from nbsafe.history.steps import Flaw

PLOTS, TRAINS, IS_GUARDED = "plots", "trains", "would go another way in an imported module"
COMPUTED_NAMES = frozenset({"globals", "locals", "eval", "exec", "get_ipython"})
_STORE = (
    'save it with torch.save({name}, "{name}.pt"), and read it in a statement of its own: '
    '{name} = torch.load("{name}.pt", weights_only=False)'
)
_APART = "and build {name} from the files in another statement, so that this one only reads"
_FIXES = {
    "downloads": f"download to a file in a statement of its own, {_APART}",
    "writes files": f"write them in a statement of its own, {_APART}",
    "changes a database": "change it in a statement of its own, and read it through a new connection in another",
    PLOTS: "plot in a statement of its own",
    "stopped half way": "make {name} again, by statements that run to their end",
    "goes through a set of strings, whose order differs in each process": "use sorted(...) of the set",
    "ran before nbsafe was loaded": "run that cell again, and then this one",
}
_SEEDS = {"<random>": "random.seed(0)", "<numpy>": "np.random.seed(0)", "<torch>": "torch.manual_seed(0)"}


def because(statement: Statement, what_it_does: str, fix: str = "") -> Flaw:
    """Make a flaw. Where there is no better fix, it is to save the value."""
    return Flaw(f"{statement} {what_it_does}", fix or _FIXES.get(what_it_does, _STORE))


def of_text(statement: Statement, names_read: frozenset[str]) -> Flaw | None:
    if "get_ipython" in names_read:
        is_run = str(statement).startswith("`%run")
        fix = "import from that file instead" if is_run else f"write it in plain Python, or {_STORE}"
        return because(statement, "is a magic or a shell command", fix)
    if names_read & COMPUTED_NAMES:
        return because(statement, "uses names that are computed as it runs", f"spell the names out, or {_STORE}")
    if any(map(is_main_guard, statement.parts)):
        return because(statement, IS_GUARDED, "take what makes {name} out of that `if`")
    if any(isinstance(part, (ast.Await, ast.AsyncFor, ast.AsyncWith)) for part in statement.parts):
        return because(statement, "awaits, which a module cannot do")
    return None


def unseeded(statement: Statement, stream: str) -> Flaw:
    fix = f"call {_SEEDS[stream]} just before that statement, and run both again"
    return because(statement, "draws random numbers that no seed repeats", fix)


def differs_each_time(statement: Statement, function: str) -> Flaw:
    cause = f"uses {function}(), which gives something else each time"
    if "random." in function and "System" not in function:
        return because(statement, cause, "give that call a seed, such as 0")
    fix = "write a fixed value in its place, or keep it out of what {name} is made from"
    return because(statement, cause, fix)._replace(own_names=statement.names, own_fix=f"{fix}; or {_STORE}")


def unseen(name: str) -> Flaw:
    return Flaw(f"{name} was changed where nbsafe could not see it, as by a thread, a widget or a module", _STORE)


def no_source(name: str) -> Flaw:
    return Flaw(f"no statement that nbsafe saw made {name}", f"assign {name} in a cell, and run this cell again")
