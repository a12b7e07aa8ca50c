"""The statements that really ran, and for each name the ones that made it what it is.

Cells are edited, run again and run out of order, so their text does not say where a value came from. A step
is one run of one statement. It links to the steps whose results it read, so the source of a value is found by
following links, and a step that cannot be run again passes its flaw on to everything that was made from it.
"""

from __future__ import annotations

import ast
import itertools
import sys
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbsafe.history.imports import Import
from nbsafe.history.statements import Statement

_indices = itertools.count()
# From this many steps behind one name on, a statement no longer goes through them all. A generated cell has thousands.
MANY_STEPS = 200


class Flaw(NamedTuple):
    """Why running a statement again would not give what it gave in the notebook."""

    cause: str
    # It may hold `{name}`.
    fix: str
    # The fix for the names that the statement itself assigns, where that is another.
    own_names: tuple[str, ...] = ()
    own_fix: str = ""

    def message(self, names: list[str]) -> str:
        subject = f"{', '.join(names)} {'is' if len(names) == 1 else 'are'} not in the sidecar"
        fix = self.own_fix if names[0] in self.own_names else self.fix
        return f"{subject}, because {self.cause}. Fix: {fix.replace('{name}', names[0])}."


@dataclass(eq=False)
class Step:
    """One run of one statement."""

    statement: Statement
    binds: frozenset[str] = frozenset()
    # The names whose values it changed in place. One in angle brackets stands for the state of a library.
    edits: frozenset[str] = frozenset()
    # Those among them that its text stores into, or calls a method of.
    stored: frozenset[str] = frozenset()
    # For each name that it read as it ran, the steps that had made that name what it then was.
    reads: dict[str, list[Step]] = field(default_factory=dict)
    # The globals that its functions read when they are called, and those that only its annotations name.
    later: frozenset[str] = frozenset()
    annotated: frozenset[str] = frozenset()
    flaw: Flaw | None = None
    # Whether it read files or the environment, which may be absent where the sidecar is imported.
    reads_input: bool = False
    # How the files that it read stood then, by their absolute paths.
    inputs: dict[str, tuple[int, int]] = field(default_factory=dict)
    # Whether it builds a dataset, an array or the like, which an import should not wait for.
    makes_data: bool = False
    # The shared random generators that it moves, though its results do not depend on their earlier state.
    idle_streams: frozenset[str] = frozenset()
    # What it assigns to, if it only replaces an attribute or an item without reading the object: `cfg.size = 4`.
    replaces: str = ""
    # The environment variables that a cell had set, and that it names.
    variables: frozenset[str] = frozenset()
    # An import statement gives one step to each of its names.
    imported: Import | None = None
    # The statements inside it that the file does without.
    omitted: tuple[ast.stmt, ...] = ()
    # Its lambdas, by their nodes.
    lambdas: dict[ast.Lambda, weakref.ref[Any]] = field(default_factory=dict)
    is_observed: bool = True
    index: int = field(default_factory=_indices.__next__)
    # Equal for two runs of the same text on the same inputs.
    signature: int = 0

    @property
    def needs(self) -> list[Step]:
        return [step for steps in self.reads.values() for step in steps]

    @property
    def streams(self) -> set[str]:
        """The shared random generators that it seeds or draws from."""
        return {"<random>", "<numpy>", "<torch>"} & (self.binds | self.edits | self.idle_streams)

    @property
    def is_definition(self) -> bool:
        return self.statement.kind == "definition"


class History:
    """The steps behind each of the notebook's names."""

    def __init__(self) -> None:
        # For each name, the step that last bound it and those that have changed its value since.
        self.made_by: dict[str, list[Step]] = {}
        self.futures: set[Import] = set()

    @property
    def has_lazy_annotations(self) -> bool:
        return sys.version_info >= (3, 14) or any(entry.name == "annotations" for entry in self.futures)

    def clear(self) -> None:
        self.made_by.clear()
        self.futures.clear()

    def to_read(self, name: str) -> list[Step]:
        """Return the steps to link to for a name's value. The last of many will do, if it links to the others."""
        steps = self.made_by[name]
        return steps[-1:] if len(steps) > MANY_STEPS and name in steps[-1].reads and not steps[-1].replaces else steps

    def add(self, step: Step) -> None:
        step.flaw = step.flaw or flaw_of(step.needs)
        text = step.imported or ast.dump(step.statement.node)
        step.signature = hash((text, step.flaw, *(need.signature for need in step.needs)))
        for name in step.binds:
            # A cell of imports or constants that is run again changes nothing, and would only clutter the file.
            if not (_is_the_same_each_time(step) and signature_of(self.made_by.get(name, [])) == signature_of([step])):
                self.made_by[name] = [step]
        for name in step.edits - step.binds:
            earlier = self.made_by.get(name, [])
            if step.replaces:
                self.made_by[name] = _with_replacement(earlier, step)
            elif not (step.imported and step.signature in (other.signature for other in earlier)):
                self.made_by[name] = [*earlier, step]


def before_replacements(steps: list[Step], target: str) -> list[Step]:
    """Leave out the last steps that only replace other parts of a value, which replacing `target` does not need."""
    count = len(steps)
    while count and (other := steps[count - 1].replaces) and (other == target or not target.startswith(other)):
        count -= 1
    return steps[:count]


def _with_replacement(steps: list[Step], step: Step) -> list[Step]:
    """Add a step such as `cfg.size = 4`, in place of an earlier one that it makes pointless."""
    count = len(before_replacements(steps, step.replaces))
    earlier = next((other for other in reversed(steps[count:]) if other.replaces.startswith(step.replaces)), None)
    if earlier and earlier.signature == step.signature:
        return steps
    # The first assignment of a key sets its place in a dict.
    is_pointless = earlier and earlier.replaces == step.replaces and (earlier is steps[-1] or "[" not in step.replaces)
    return [*(other for other in steps if not (is_pointless and other is earlier)), step]


def _is_the_same_each_time(step: Step) -> bool:
    is_mutable = any(isinstance(part, (ast.List, ast.Dict, ast.Set)) for part in ast.walk(step.statement.node))
    return bool(step.imported) or (step.statement.kind == "constant" and not is_mutable)


def flaw_of(steps: Iterable[Step]) -> Flaw | None:
    return next((step.flaw for step in steps if step.flaw), None)


def signature_of(steps: list[Step]) -> tuple[int, ...]:
    return tuple(step.signature for step in steps)


history = History()
