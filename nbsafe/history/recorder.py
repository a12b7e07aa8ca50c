"""What the notebook's names held when they were last looked at, so that a change can be laid to its statement."""

from __future__ import annotations

import re
import types
from collections.abc import Callable, Iterable
from typing import Any

from nbsafe.history import flaws
from nbsafe.history.statements import Statement
from nbsafe.history.steps import Step, history
from nbsafe.history.survey import Survey, survey
from nbsafe.introspect import is_a, is_scalar
from nbsafe.origins import notebook

IPYTHONS_NAME = re.compile(r"_+|_i+|_i?\d+|_[iod]h|In|Out|exit|quit|get_ipython|open|_exit_code|__\w+__")


class Recorder:
    def __init__(self) -> None:
        # Returns something that changes with the settings that libraries keep in C.
        self.native_settings: Callable[[], object] = object
        self.reset()

    def reset(self) -> None:
        history.clear()
        self.bindings = _bindings()
        self.surveys: dict[str, Survey] = {}
        self.variables_set: set[str] = set()
        self.folders_added: set[str] = set()
        # The calls into a library's C code that gave nothing and changed nothing that can be seen, with that library.
        self.hidden_settings: dict[str, tuple[str, Statement]] = {}

    def look_again(self, names: Iterable[str], code: list[Any] | None = None) -> tuple[set[str], set[int]]:
        """Survey these names. Returns every name whose value has changed in place, and the ids of the changed
        objects.
        """
        changed: set[int] = set()
        for name in names:
            before, value = self.surveys.pop(name, None), notebook.namespace.get(name)
            if not is_scalar(value) and not is_a(value, types.ModuleType):
                self.surveys[name] = now = survey(value, code)
                changed.update(
                    key for key, mark in before.marks.items() if now.marks.get(key, mark) != mark
                ) if before else None
        sharing = (
            {name for name, seen in self.surveys.items() if not changed.isdisjoint(seen.marks)} if changed else set()
        )
        for name in sharing.difference(names):
            self.surveys[name] = survey(notebook.namespace.get(name))
        return sharing, changed

    def rebound(self) -> set[str]:
        """The names that were bound or deleted since the last call."""
        before, self.bindings = self.bindings, _bindings()
        names = {name for name, _ in before.items() ^ self.bindings.items()} if before != self.bindings else set()
        for name in names:
            self.surveys.pop(name, None)
        return {
            name for name in names if type(name) is str and not IPYTHONS_NAME.fullmatch(name) and not _is_resolved(name)
        }

    def note_unseen_changes(self, statement: Statement, names: Iterable[str], code: list[Any] | None = None) -> None:
        for name in self.rebound() | self.look_again(set(names), code)[0]:
            history.add(Step(statement, frozenset([name]), flaw=flaws.unseen(name)))


def _bindings() -> dict[str, int]:
    """By id, since holding a value would keep it alive through a statement that drops it."""
    return dict(zip(namespace := notebook.namespace.copy(), map(id, namespace.values()), strict=True))


def _is_resolved(name: str) -> bool:
    """Whether the name of a lazy import has just been given its module, which changes nothing."""
    step = history.made_by.get(name, [None])[-1]
    return bool(
        step
        and step.imported
        and getattr(step.statement.node, "is_lazy", 0)
        and step.imported.value() is notebook.namespace.get(name)
    )


recorder = Recorder()
