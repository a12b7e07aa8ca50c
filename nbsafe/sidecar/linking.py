"""Join marked cells into one program, as Run All would run them, and supply what they read from elsewhere.

Each step is linked to the steps whose results it reads. A step that a file cannot hold passes its flaw on to all
that is made from it.
"""

from __future__ import annotations

import ast
import dataclasses
import sys
from collections.abc import Iterable

from nbsafe.base import introspect, origins
from nbsafe.base.origins import notebook
from nbsafe.sidecar import digests, inputs, own_imports, rules, supplies, surroundings
from nbsafe.sidecar.members import Member
from nbsafe.sidecar.steps import IMPORT_PATH, Step, flaw_of
from nbsafe.sidecar.supplies import Supply

_SEEDS = {"<random>": "random.seed(0)", "<numpy>": "np.random.seed(0)", "<torch>": "torch.manual_seed(0)"}


class Program:
    """The steps of some marked cells and of their supplies, linked."""

    def __init__(self, members: list[Member], names: Iterable[str] = ()) -> None:
        """Link the cells. `names` are supplied whether or not a cell reads them."""
        # For each name, the step that last binds it and those that change its value afterwards.
        self.made_by: dict[str, list[Step]] = {}
        self.steps_of: dict[Member, list[Step]] = {member: [] for member in members}
        # The steps that have a flaw of their own, and not only from what they read.
        self.faulty: set[Step] = set()
        # For each cell, the names that it found to be other than the cells above it leave them.
        self.stale: dict[Member, set[str]] = {}
        # The supply that each name has from elsewhere.
        self.supplied: dict[str, Supply] = {}
        self._member_of: dict[Step, Member] = {}
        self._linked: list[Step] = []
        self._marked_names = set().union(*(member.writes for member in members))
        self._path = surroundings.import_path()
        self._flags = surroundings.flags()
        for flag in self._flags:
            self._supply("", flag)
        for place, member in enumerate(members):
            self._add_member(member, members[place:])
        for name in names:
            self._supply_as_it_is(name)
        # A function reads a global when it is called, so the file must end with the value that it has now.
        for step in self._linked:
            for name in sorted((step.later | step.annotated) - self._marked_names):
                self._supply_as_it_is(name)

    def _add_member(self, member: Member, from_here_on: list[Member]) -> None:
        for name in member.changed_elsewhere & self.made_by.keys():
            self._add(supplies.refused(name, "was changed by an unmarked cell"))
        made_later = set().union(*(each.binds for each in from_here_on))
        for step in member.steps:
            reads: dict[str, list[Step]] = {}
            for name in sorted(step.uses):
                # A method may name a global that a later statement makes, and so cannot have been called yet.
                if self._is_marked(name) or name not in step.indirect or name not in made_later:
                    reads |= self._read(name, member)
            flaw = step.flaw or inputs.changed_since(step)
            self._note_later_flags(step, member)
            for stream in sorted(step.draws.keys() - step.binds):
                reads[stream] = self._seed_for(step, stream)
                if not reads[stream]:
                    fix = f"call {_SEEDS[stream]} just before it, in its cell"
                    flaw = flaw or rules.because(step.statement, "draws random numbers that no seed repeats", fix)
            for name in sorted(step.later - self._marked_names - self.made_by.keys()):
                # A class begins as the first cell that reads it found it, so that its edits come in their order.
                reader = next((each for each in from_here_on if name in each.supplies), None)
                if reader and reader.supplies[name].is_definition:
                    self._read(name, reader)
                else:
                    self._supply_as_it_is(name)
            edits = step.edits | (step.draws.keys() - step.binds)
            linked = self._add(dataclasses.replace(step, edits=edits, flaw=flaw), reads)
            self.steps_of[member].append(linked)
            self._member_of[linked] = member

    def _note_later_flags(self, step: Step, member: Member) -> None:
        """Note that a step read something of a module's that a later cell has changed. The file has the new value."""
        for line in (flag.steps[0] for flag in self._flags):
            if line.statement.cell.number > member.cell.number and line.words & step.words:
                self.stale.setdefault(member, set()).update(line.statement.stored)

    def _is_marked(self, name: str) -> bool:
        """Whether the name's value so far comes from marked cells, or was taken from them by an unmarked one."""
        return name in self.made_by and name not in self.supplied

    def _read(self, name: str, member: Member) -> dict[str, list[Step]]:
        if self._is_marked(name):
            maker = self._member_of.get(self.made_by[name][-1], member)
            if maker is not member and (maker in self.stale or maker.left.get(name) != member.found.get(name)):
                self.stale.setdefault(member, set()).add(name)
        elif supply := member.supplies.get(name):
            # A file can hold only one definition of a name, or pickle would not find it. That is the newest.
            newest = supplies.take(name) if supply.is_definition and name not in self._marked_names else None
            self._supply(name, newest if newest and newest.is_definition and not newest.defines_as(supply) else supply)
            is_another = newest and self.supplied[name].text != supply.text
            if is_another and member.found.get(name) not in (None, digests.of(notebook.namespace[name]).content):
                self.stale.setdefault(member, set()).add(name)
        return {name: self.made_by[name]} if name in self.made_by else {}

    def _seed_for(self, step: Step, stream: str) -> list[Step]:
        """Return the steps that leave a generator as this step found it. There are none if no file can do that."""
        earlier = self.made_by.get(stream, [])
        if earlier and not flaw_of(earlier) and earlier[-1].draws[stream][1] == step.draws[stream][0]:
            return earlier
        if stream not in step.seeds:
            return []
        module, call = step.seeds[stream]
        name = origins.name_of(sys.modules[module], module)
        seed = Step.written(f"{name}.{call}", binds=frozenset([stream]), draws={stream: (None, 0)})
        self._supply("", supplies.with_inner([seed], stream))
        return self.made_by[stream]

    def _supply_as_it_is(self, name: str) -> None:
        if supply := supplies.take(name):
            self._supply(name, supply)

    def _supply(self, name: str, supply: Supply) -> None:
        steps, earlier = supply.steps, self.supplied.get(name)
        if earlier and earlier.text == supply.text:
            return
        if earlier and earlier.is_definition and supply.is_definition:
            if not supply.defines_as(earlier):
                return
            steps, self.supplied[name] = supply.edits_after(earlier, name), supply
        for inner, its_supply in supply.inner.items():
            if not self._is_marked(inner):
                self._supply(inner, its_supply)
        for step in steps:
            reads = {each: self.made_by[each] for each in step.uses & self.made_by.keys()}
            flaw, draws = step.flaw, step.draws
            if step.imported:
                own = own_imports.modules_behind([step])
                flaw, draws = own_imports.harm_in(step.imported.module, own), own_imports.seeded_by(own)
                if self._path and surroundings.needs_the_import_path(step.imported.module):
                    if IMPORT_PATH not in self.made_by:
                        self._supply("", self._path)
                    reads[IMPORT_PATH] = self.made_by[IMPORT_PATH]
            self._add(dataclasses.replace(step, flaw=flaw, draws=draws), reads)
            self.supplied.update(dict.fromkeys(step.writes, supply))
        for step in supply.steps:
            for each in sorted(step.later - self._marked_names - self.made_by.keys()):
                self._supply_as_it_is(each)

    def _add(self, step: Step, reads: dict[str, list[Step]] | None = None) -> Step:
        step.reads, step.index = reads or {}, len(self._linked)
        self._linked.append(step)
        if step.flaw:
            self.faulty.add(step)
        step.flaw = step.flaw or flaw_of(step.needs)
        for name in step.writes:
            self.made_by[name] = [step] if name in step.binds else [*self.made_by.get(name, []), step]
            self.supplied.pop(name, None)
        return step

    def diverged(self, names: Iterable[str]) -> set[str]:
        """Return those of these names that the notebook has otherwise than the marked cells would leave them."""
        found = set()
        for name in names:
            step = self.made_by[name][-1]
            member = self._member_of.get(step)
            if not member or step.statement.kind == "other" or name not in member.left:
                continue
            if member in self.stale or digests.of(notebook.namespace.get(name)).content != member.left[name]:
                found.add(name)
        return found

    def names_to_keep(self, member: Member) -> list[str]:
        """Return the names that `--keep` must store, so that a file can have all of a cell's names."""
        steps, keep, broken = self.steps_of[member], list(member.keep), set[str]()
        for place, step in enumerate(steps):
            # `--keep` stores a value as the cell leaves it, which is of no use to a step that read an earlier one.
            rewritten = set().union(*(later.writes for later in steps[place + 1 :]))
            outside = [self._root(name, made) for name, made in step.reads.items() if made and made[-1] not in steps]
            is_lost = any(
                name in rewritten | step.writes or "<" in name or _holds_a_handle(name) for name in outside if name
            )
            if step in self.faulty or is_lost or not broken.isdisjoint(step.reads):
                # What is made from a connection has to be kept in its place.
                rewritten.update(filter(_holds_a_handle, step.writes))
                broken |= step.writes & rewritten | step.draws.keys()
                own = [*step.statement.names, *sorted(step.writes)]
                keep += [name for name in own if name not in rewritten and is_wanted(name, step)]
            else:
                keep += outside
                broken -= step.binds
        return [name for name in dict.fromkeys(keep) if is_keepable(name)]

    def _root(self, name: str, made: list[Step]) -> str:
        """Return the name to keep so that this one can be read. It is empty if the file has the name anyway."""
        flaw = flaw_of(made)
        return "" if flaw is None else flaw.name if made[0].is_definition else name


def is_wanted(name: str, step: Step) -> bool:
    """Whether a script may ask for a name that this step writes. Nobody wants a loop's variable or a figure."""
    if step.flaw and step.flaw.cause == f"{step.statement} {rules.PLOTS}":
        is_a_result = isinstance(step.statement.node, ast.Assign) and any(need.is_definition for need in step.needs)
        return is_a_result and name in step.writes
    return name in step.writes and not step.statement.is_temporary(name)


def is_keepable(name: str) -> bool:
    value = notebook.namespace.get(name, sys)
    return not introspect.library_of(value) and not origins.is_notebook_code(value)


def _holds_a_handle(name: str) -> bool:
    """Whether pickle would refuse a name's value."""
    return digests.of(notebook.namespace.get(name)).is_blind
