"""The rules by which the text of a statement keeps it out of a sidecar.

They go by words and habits, so they only ever refuse. `--keep` is the way out of every one of them.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable
from typing import Any

from nbsafe.base import introspect
from nbsafe.base.introspect import is_array
from nbsafe.base.origins import notebook
from nbsafe.graph import edges, kinds
from nbsafe.sidecar import chance
from nbsafe.sidecar.steps import Flaw
from nbsafe.syntax import harm
from nbsafe.syntax.scopes import Reach, Scope
from nbsafe.syntax.statements import Statement, is_main_guard, last_name

PLOTS = "plots"
_COMPUTED_NAMES = frozenset({"globals", "locals", "eval", "exec"})
_RUN_BY_PYTHON = ("__getitem__", "__iter__", "__call__", "forward")
_SETS_A_VARIABLE = re.compile(r"""environ(?:\[|\.setdefault\()["'](\w+)["'](?:\] *=[^=]|,)|\('env', '(\w+)""")


def because(statement: Statement, what_it_does: str, fix: str = "") -> Flaw:
    return Flaw(f"{statement} {what_it_does}", fix)


def variables_named(words: frozenset[str]) -> frozenset[str]:
    """Return those of a statement's words that name an environment variable which a cell sets."""
    if words.isdisjoint(("environ", "getenv")):
        return frozenset()
    return words & {"".join(found) for cell in notebook.cells for found in _SETS_A_VARIABLE.findall(cell.source)}


class Reading:
    """The text of a statement and of the user's functions that it calls, read before the statement runs."""

    def __init__(self, statement: Statement, code: Iterable[Any] = ()) -> None:
        """`code` is the notebook's functions and classes inside the values that the statement reads."""
        self._statement, classes = statement, [each for each in code if introspect.is_a(each, type)]
        self.scopes = Reach(statement.node, notebook.namespace).follow(classes, self._implicit_methods())
        self._calls = [(call, scope) for scope in self.scopes for call in scope.calls]
        # Names are looked up now, since the statement may bind them anew.
        self._flaw = self._flaw_of_its_form() or self._flaw_of_its_calls()
        self._has_unseen_set = False
        for scope in self.scopes:
            for source in chance.sets_gone_through(scope):
                self._look_at_set(source, scope)

    def _look_at_set(self, source: ast.expr, scope: Scope) -> None:
        """Refuse a set of strings now, or note one whose items only the statement's results will show."""
        parts: list[ast.expr] = [source]
        if scope.value(source) is introspect.MISSING:
            self._has_unseen_set = True
            # `set(labels)` has the items of `labels`, though none of its strings may be left in the result.
            parts = source.args if isinstance(source, ast.Call) else []
        for part in parts:
            column = part.value if isinstance(part, (ast.Attribute, ast.Subscript)) else part
            if _holds_text(scope.value(part if scope.value(part) is not introspect.MISSING else column)):
                self._flaw = self._flaw or self._set_flaw()

    def _implicit_methods(self) -> tuple[str, ...]:
        """Return the methods that run unnamed, if the statement indexes, iterates or calls an object."""
        for part in self._statement.parts:
            match part:
                case ast.Subscript(ast.Name(name)) | ast.For(iter=ast.Name(name)) | ast.Call(ast.Name(name)):
                    value = notebook.namespace.get(name)
                    if not introspect.is_definition(value) and introspect.package_name(value) != "builtins":
                        return _RUN_BY_PYTHON
        return ()

    def _flaw_of_its_form(self) -> Flaw | None:
        statement, names = self._statement, self._statement.uses().at_once
        if "get_ipython" in names:
            return because(statement, "is a magic or a shell command", "write it in plain Python")
        if names & _COMPUTED_NAMES:
            return because(statement, "uses names that are computed as it runs")
        if any(map(is_main_guard, statement.parts)):
            return because(statement, "would go another way in an imported module", "take it out of that `if`")
        if any(isinstance(part, (ast.Await, ast.AsyncFor, ast.AsyncWith)) for part in statement.parts):
            return because(statement, "awaits, which a module cannot do")
        return None

    def _flaw_of_its_calls(self) -> Flaw | None:
        statement, called = self._statement, {last_name(call) for call, _ in self._calls}
        read = (notebook.namespace.get(name) for name in statement.uses().at_once)
        has_model = any(edges.holds(value, _is_a_model, depth=2) for value in read)
        is_fitted = called & {"fit", "step"} or any(s.dotted(call).endswith("Trainer.train") for call, s in self._calls)
        if "backward" in called or (is_fitted and has_model):
            return because(statement, "trains")
        if cause := harm.harm_in(self.scopes):
            return because(statement, cause, "do that in a statement of its own")
        if any(harm.draws(*call) for call in self._calls):
            return because(statement, PLOTS, "plot in a statement of its own")
        temporary = min(called & {"mkdtemp", "TemporaryDirectory"}, default="")
        if function := chance.unrepeatable_call(self.scopes) or temporary:
            return because(statement, f"uses {function}(), which gives something else each time")
        return None

    def _set_flaw(self) -> Flaw:
        cause = "goes through a set of strings, whose order differs in each process"
        return because(self._statement, cause, "use sorted(...) of the set")

    def flaw(self, results: Iterable[object] = ()) -> Flaw | None:
        """Return why the statement cannot be in a file. `results` are the values that it made, if it has run."""
        if not self._flaw and self._has_unseen_set and any(map(_holds_text, results)):
            return self._set_flaw()
        return self._flaw


def _is_a_model(value: object) -> bool:
    return kinds.is_from(type(value), "torch.nn.modules.module.Module", "torch.optim.")


def _holds_text(value: object, depth: int = 3) -> bool:
    """Whether a sample of a value has strings in it."""
    if type(value) is str or kinds.is_from(type(value), "numpy.str_"):
        return True
    if not depth or introspect.is_scalar(value) or introspect.is_definition(value):
        return False
    if is_array(value) and not edges.is_object_array(value):
        return bool(value.dtype.kind in "US")
    if introspect.package_name(value) == "pandas":
        return bool(re.search("object|str|category", str(getattr(value, "dtypes", ""))))
    held = [*edges.contents(value, 6)[0], *(edges.attributes(value) if not introspect.library_of(value) else ())]
    return any(_holds_text(part, depth - 1) for _, _, part in held)
