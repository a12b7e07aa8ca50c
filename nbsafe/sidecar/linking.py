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
from nbsafe.sidecar import digests, inputs, rules, supplies, surroundings
from nbsafe.sidecar.members import Member
from nbsafe.sidecar.steps import IMPORT_PATH, Flaw, Step, flaw_of
from nbsafe.sidecar.supplies import Supply
from nbsafe.state import own_modules
from nbsafe.syntax import harm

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
        # The text of the supply that each name has from elsewhere.
        self.supplied: dict[str, str] = {}
        self._member_of: dict[Step, Member] = {}
        self._linked: list[Step] = []
        self._marked_names = set().union(*(member.writes for member in members))
        self._path = surroundings.import_path()
        for flag in surroundings.flags():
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
            for stream in sorted(step.draws.keys() - step.binds):
                reads[stream] = self._seed_for(step, stream)
                if not reads[stream]:
                    fix = f"call {_SEEDS[stream]} just before it, in its cell"
                    flaw = flaw or rules.because(step.statement, "draws random numbers that no seed repeats", fix)
            for name in sorted(step.later - self._marked_names - self.made_by.keys()):
                self._supply_as_it_is(name)
            edits = step.edits | (step.draws.keys() - step.binds)
            linked = self._add(dataclasses.replace(step, edits=edits, flaw=flaw), reads)
            self.steps_of[member].append(linked)
            self._member_of[linked] = member

    def _is_marked(self, name: str) -> bool:
        """Whether the name's value so far comes from marked cells, or was taken from them by an unmarked one."""
        return name in self.made_by and name not in self.supplied

    def _read(self, name: str, member: Member) -> dict[str, list[Step]]:
        if self._is_marked(name):
            maker = self._member_of.get(self.made_by[name][-1], member)
            if maker is not member and (maker in self.stale or maker.left.get(name) != member.found.get(name)):
                self.stale.setdefault(member, set()).add(name)
        elif supply := member.supplies.get(name):
            newest = supplies.take(name) if supply.is_definition and name not in self._marked_names else None
            self._supply(name, newest if newest and newest.is_definition else supply)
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
        if name and self.supplied.get(name) == supply.text:
            return
        if supply.is_definition and name in self.supplied and self.made_by[name][0].is_definition:
            return  # A class that stood in the file twice could not be pickled.
        for inner, its_supply in supply.inner.items():
            if not self._is_marked(inner):
                self._supply(inner, its_supply)
        for step in supply.steps:
            reads = {each: self.made_by[each] for each in step.uses & self.made_by.keys()}
            flaw, draws = step.flaw, step.draws
            if step.imported:
                own = own_modules.needed_with([step.imported.module, step.imported.dotted])
                flaw, draws = _harm_in_importing(step.imported.module, own), _seeded_by_importing(own)
                if self._path and surroundings.needs_the_import_path(step.imported.module):
                    if IMPORT_PATH not in self.made_by:
                        self._supply("", self._path)
                    reads[IMPORT_PATH] = self.made_by[IMPORT_PATH]
            self._add(dataclasses.replace(step, flaw=flaw, draws=draws), reads)
            self.supplied.update(dict.fromkeys(step.writes, supply.text))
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
            is_lost = any(name in rewritten or name in step.writes or "<" in name for name in outside if name)
            if step in self.faulty or is_lost or not broken.isdisjoint(step.reads):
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


def _seeded_by_importing(own: list[str]) -> dict[str, tuple[int | None, int]]:
    """Return the generators that a file must put back after it has imported these modules of the user's."""
    texts = [known.text for known in map(origins.module_text, own) if known and b"seed" in known.text]
    return {stream: (None, 0) for stream in _SEEDS if any(stream.strip("<>").encode() in text for text in texts)}


def _harm_in_importing(module: str, own: list[str]) -> Flaw | None:
    why = next(filter(None, map(harm.in_module, own)), "")
    fix = "move that line into a function, call the function from a cell, and restart the kernel"
    return Flaw(f"importing {module} again is not safe: {why}", fix) if why else None
