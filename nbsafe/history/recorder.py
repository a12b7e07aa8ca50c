"""What the notebook's names held when they were last looked at, so that a change can be laid to its statement."""

from __future__ import annotations

import re
import types
from collections.abc import Iterable

from nbsafe.history import flaws
from nbsafe.history.statements import Statement
from nbsafe.history.steps import Step, history
from nbsafe.history.survey import Survey, brief, survey
from nbsafe.introspect import MISSING, is_a, is_scalar
from nbsafe.origins import notebook

IPYTHONS_NAME = re.compile(r"_+|_i+|_i?\d+|_[iod]h|In|Out|exit|quit|get_ipython|open|_exit_code|__\w+__")


class Recorder:
    """The latest look at each of the notebook's names."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        history.clear()
        # Holding a value itself would keep it alive through a statement that drops it.
        self._bindings = {name: brief(value) for name, value in notebook.namespace.copy().items()}
        self.surveys: dict[str, Survey] = {}
        # The names that the statement before this one has only just looked at.
        self.just_seen: set[str] = set()
        self.variables_set: set[str] = set()
        self.folders_added: set[str] = set()
        # The calls into a library's C code that gave nothing and changed nothing that can be seen, with that library.
        self.hidden_settings: dict[str, tuple[str, Statement]] = {}

    def seen(self, names: Iterable[str]) -> list[Survey]:
        return [self.surveys[name] for name in names if name in self.surveys]

    def look_again(self, names: Iterable[str]) -> set[int]:
        """Survey these names, and return the parts of their values that have changed."""
        changed: set[int] = set()
        for name in names:
            before, value = self.surveys.pop(name, None), notebook.namespace.get(name)
            if is_scalar(value) or is_a(value, types.ModuleType):
                continue
            self.surveys[name] = now = survey(value)
            if before:
                changed.update(part for part, mark in before.marks.items() if now.marks.get(part, mark) != mark)
                now.unexplored |= before.unexplored
                now.given |= before.given
                now.weights |= before.weights
        return changed

    def holders_of(self, parts: set[int]) -> set[str]:
        """Return every name whose value holds one of these parts."""
        return {name for name, seen in self.surveys.items() if seen.holds_any(parts)} if parts else set()

    def rebound(self, names: Iterable[str] | None) -> set[str]:
        """Return which of these names, or of all, were bound or deleted since they were last asked about."""
        found = set()
        if names is None:
            names = {*self._bindings, *notebook.namespace}
        for name in names:
            now = brief(notebook.namespace.get(name, MISSING))
            if now != self._bindings.get(name, id(MISSING)) and type(name) is str and not IPYTHONS_NAME.fullmatch(name):
                self._bindings[name] = now
                self.surveys.pop(name, None)
                if not _is_resolved(name):
                    found.add(name)
        return found

    def note_unseen_changes(self, statement: Statement, names: set[str]) -> None:
        """Look at names before a statement reads them. What has changed since the last look has no statement."""
        rebound = self.rebound(names)
        changed = self.holders_of(self.look_again(names - (self.just_seen - rebound)))
        self.look_again(changed - names)
        for name in rebound | changed:
            history.add(Step(statement, frozenset([name]), flaw=flaws.unseen(name)))


def _is_resolved(name: str) -> bool:
    """Whether the name of a lazy import has just been given its module, which changes nothing."""
    step = history.made_by.get(name, [None])[-1]
    return bool(step and step.imported and step.imported.value() is notebook.namespace.get(name) and _is_lazy(step))


def _is_lazy(step: Step) -> bool:
    return bool(getattr(step.statement.node, "is_lazy", False))


recorder = Recorder()
