"""The marked cells that make up a named file, and their order."""

from __future__ import annotations

import ast
import itertools
from dataclasses import dataclass, field

from nbsafe.base.origins import Cell
from nbsafe.sidecar.steps import Step
from nbsafe.sidecar.supplies import Supply

_runs = itertools.count()


@dataclass(eq=False)
class Member:
    """The latest run of one marked cell. It holds none of the notebook's values."""

    cell: Cell
    # The front end's name for the cell, if it gives one.
    cell_id: str | None = None
    keep: tuple[str, ...] = ()
    steps: list[Step] = field(default_factory=list)
    # For each name that it read before binding it: what the file gets if no marked cell makes that name.
    supplies: dict[str, Supply] = field(default_factory=dict)
    # The digests of the values that it found, and of those that it left.
    found: dict[str, int] = field(default_factory=dict)
    left: dict[str, int] = field(default_factory=dict)
    # The id of each function and class that it left.
    definitions: dict[str, int] = field(default_factory=dict)
    # The names that a marked cell had made, and that an unmarked cell changed before this one ran.
    changed_elsewhere: set[str] = field(default_factory=set)
    # The same, from this cell's run before. The cell that changed them may have been marked since.
    lacked: set[str] = field(default_factory=set)
    run_number: int = field(default_factory=_runs.__next__)

    @property
    def binds(self) -> set[str]:
        return {name for step in self.steps if not step.kept_in for name in step.binds if name.isidentifier()}

    @property
    def reads(self) -> set[str]:
        """The names that its steps take from other cells as they run."""
        return {name for step in self.steps for name in step.uses if name in self.supplies}

    @property
    def writes(self) -> set[str]:
        return {name for step in self.steps for name in step.writes}


# By the name of the file, in the order in which the cells first ran.
files: dict[str, list[Member]] = {}


def latest_digests(members: list[Member]) -> dict[str, int]:
    """Return the digest of each of a file's names, from the marked cell that last bound or changed it."""
    latest_last = sorted(members, key=lambda member: member.run_number)
    return {name: digest for member in latest_last for name, digest in member.left.items()}


def is_run_of(member: Member, cell: Cell, cell_id: str | None) -> bool:
    """Whether a cell is this member again: by its id, or else by its text."""
    if member.cell_id and cell_id:
        return member.cell_id == cell_id
    return len(cell.tree.body) == len(member.cell.tree.body) and ast.dump(cell.tree) == ast.dump(member.cell.tree)


def _is_edit_of(old: Member, new: Member) -> bool:
    """Whether a cell without an id makes the same names anew, and does not build on them as `t = t.dropna()` does."""
    shared = old.binds & new.binds
    if (old.cell_id and new.cell_id) or not shared or shared & new.reads:
        return False
    is_mostly_shared = 2 * len(shared) > min(len(old.binds), len(new.binds))
    return is_mostly_shared or bool(shared & old.definitions.keys() & new.definitions.keys())


def earlier_run(members: list[Member], new: Member) -> Member | None:
    same = (old for old in members if is_run_of(old, new.cell, new.cell_id))
    return next(itertools.chain(same, (old for old in members if _is_edit_of(old, new))), None)


def with_member(members: list[Member], new: Member) -> list[Member]:
    """Return the members with this run in the place of its cell's earlier one, or else at the end."""
    if (old := earlier_run(members, new)) is None:
        return _arranged([*members, new])
    new.lacked = old.changed_elsewhere
    return _arranged([new if member is old else member for member in members])


def _arranged(members: list[Member]) -> list[Member]:
    """Move a cell that was marked late above the cell that needs it.

    One is often told to mark an earlier cell, which then runs after the cell that asked for it.
    """
    for reader in list(members):
        made_above = set().union(*(member.writes for member in members[: members.index(reader)]))
        for name in sorted(reader.lacked | reader.reads - made_above):
            place = members.index(reader)
            makers = [each for each in members[place + 1 :] if _gave(each, name, reader)]
            if makers and reader not in (moving := _with_its_sources(makers[0], members, place)):
                rest = [member for member in members[place:] if member not in moving]
                members[place:] = [*(member for member in members if member in moving), *rest]
    return members


def _gave(maker: Member, name: str, reader: Member) -> bool:
    if name in maker.definitions and name in maker.binds:
        return True
    return name in maker.left and maker.left[name] == reader.found.get(name)


def _with_its_sources(member: Member, members: list[Member], first: int) -> set[Member]:
    """Return a member and those from the place `first` on whose values it reads, directly or not."""
    found = {member}
    for name in member.reads:
        earlier = [each for each in members[first : members.index(member)] if name in each.writes]
        found = found.union(*(_with_its_sources(each, members, first) for each in earlier[-1:]))
    return found
