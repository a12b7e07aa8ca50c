"""What the checker says about a file."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Place(NamedTuple):
    """Both count from 1. `cell` counts Markdown cells too, since a saved notebook may never have been run."""

    cell: int
    line: int

    def __str__(self) -> str:
        return f"cell {self.cell}, line {self.line}"


def place_of(node: Any) -> Place:
    """Give the place of a syntax node that `cells.parse` made."""
    return Place(node.cell, node.lineno)


class StaticFinding(NamedTuple):
    """The first three fields tell one cause from another."""

    place: Place
    rule: str
    what: str
    outcome: str
    fix: str
    path: str
    loader: Place


@dataclass
class Result:
    """What was found in one file."""

    file: str
    findings: list[StaticFinding] = field(default_factory=list)
    # What was passed over. A note does not change the exit status, and an error does.
    notes: list[str] = field(default_factory=list)
    error: str = ""
    is_checked: bool = False
