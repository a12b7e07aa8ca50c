"""The statements that a sidecar is made of, and the reasons for which one cannot be."""

from __future__ import annotations

import ast
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbsafe.base.origins import Cell
from nbsafe.syntax.imports import Import
from nbsafe.syntax.statements import Statement, statements_of

# These are treated as names, beside the three shared random generators such as "<numpy>".
IMPORT_PATH = "<sys.path>"


def settings_of(module: str) -> str:
    return f"<settings of {module.partition('.')[0]}>"


class Flaw(NamedTuple):
    """Why the file cannot give a value that the notebook has."""

    cause: str
    # A way out beside `--keep`.
    fix: str = ""
    # The name that comes from an unmarked cell, if that is the cause.
    name: str = ""


@dataclass(eq=False)
class Step:
    """One statement of a sidecar: from a marked cell, or written for a name that a marked cell reads."""

    statement: Statement
    binds: frozenset[str] = frozenset()
    # The names whose values it changes in place.
    edits: frozenset[str] = frozenset()
    # The names that it reads as it runs. Those that only the functions which it calls read are also `indirect`.
    uses: frozenset[str] = frozenset()
    indirect: frozenset[str] = frozenset()
    # The globals that its functions read when they are called, and those that only its annotations name.
    later: frozenset[str] = frozenset()
    annotated: frozenset[str] = frozenset()
    # Every name and string in it, and in the user's code that it may run.
    words: frozenset[str] = frozenset()
    flaw: Flaw | None = None
    is_marked: bool = False
    # Whether it reads files, or builds a dataset, an array or the like. An import should not wait for that.
    is_data: bool = False
    # How the files that it names stood after it, by their absolute paths.
    inputs: dict[str, tuple[int, int]] = field(default_factory=dict)
    # The state of each shared random generator that it seeds or draws from, before it and after it.
    draws: dict[str, tuple[int | None, int]] = field(default_factory=dict)
    # The module and the call that had just seeded a generator from which it draws.
    seeds: dict[str, tuple[str, str]] = field(default_factory=dict)
    # The environment variables that a cell sets, and that it names.
    variables: frozenset[str] = frozenset()
    imported: Import | None = None
    # The statements inside it that the file does without.
    omitted: tuple[ast.stmt, ...] = ()
    lambdas: dict[ast.Lambda, weakref.ref[Any]] = field(default_factory=dict)
    # The file in the data folder that it loads, if it stands for `--keep`.
    kept_in: str = ""
    # Linking fills in the rest: for each name that it reads, the steps that make that name, and its place.
    reads: dict[str, list[Step]] = field(default_factory=dict)
    index: int = 0

    @classmethod
    def of(cls, statement: Statement, **facts: Any) -> Step:
        """Make a step with what the text of its statement says."""
        uses = statement.uses()
        known: dict[str, Any] = {"binds": frozenset(statement.names), "uses": uses.at_once}
        return cls(statement, later=uses.later, annotated=uses.annotated, **known | facts)

    @classmethod
    def written(cls, source: str, cell_number: int = 0, **facts: Any) -> Step:
        """Make a step of a statement that no cell has."""
        return cls.of(statements_of(Cell(cell_number, "", source))[0], **facts)

    @classmethod
    def editing(cls, name: str, source: str, cell_number: int = 0, flaw: Flaw | None = None) -> Step:
        """Make a step of a statement that no cell has, and that changes what a name stands for."""
        return cls.written(source, cell_number, edits=frozenset([name]), flaw=flaw)

    @property
    def needs(self) -> list[Step]:
        return [step for steps in self.reads.values() for step in steps]

    @property
    def writes(self) -> frozenset[str]:
        return self.binds | self.edits

    @property
    def is_definition(self) -> bool:
        return self.statement.kind == "definition"


def flaw_of(steps: Iterable[Step]) -> Flaw | None:
    return next((step.flaw for step in steps if step.flaw), None)
