"""What a marked cell says about its file, and what the file says to a script that asks for a name that it lacks."""

from __future__ import annotations

from collections.abc import Collection

from nbsafe.base.findings import plural
from nbsafe.base.origins import notebook
from nbsafe.base.reporting import say
from nbsafe.sidecar import linking, registry, supplies
from nbsafe.sidecar.linking import Program
from nbsafe.sidecar.members import Member
from nbsafe.sidecar.planning import Plan
from nbsafe.sidecar.registry import Sidecar
from nbsafe.sidecar.steps import Flaw

_MOST_NAMES = 8


def _cells(numbers: list[int]) -> str:
    return ", ".join(f"cell {number}" for number in numbers)


class Refusals:
    """The names that a file lacks, each with its cause and its fix."""

    def __init__(self, file: str | None, program: Program, plan: Plan) -> None:
        self._file, self._program, self._plan = file, program, plan
        self._member_of = {name: self._asker(name) for name in plan.missing}

    def _asker(self, name: str) -> Member | None:
        """Return the last cell that makes a name or has a function that reads it."""
        members = list(self._program.steps_of)
        own = [each for each in members if name in each.writes | each.changed_elsewhere]
        reading = [each for each in members if any(name in step.later for step in each.steps)]
        return next(reversed(own or reading or members), None)

    def for_scripts(self) -> dict[str, str]:
        return {name: self._message([name], flaw) for name, flaw in self._plan.missing.items() if name.isidentifier()}

    def tell(self, member: Member | None, told_before: Collection[str]) -> None:
        """Say what a cell's run has left out. An unnamed file serves workers, which get their data from elsewhere."""
        by_flaw: dict[tuple[Flaw | None, Member | None], list[str]] = {}
        for name, flaw in self._plan.missing.items():
            is_code = name in self._plan.made_by and not linking.is_keepable(name)
            is_news = self._member_of[name] is member or name not in told_before
            if is_news if self._file else is_code and name in self._plan.wanted:
                # All that a cell lacks from unmarked cells has one fix.
                is_unmarked = flaw.cause.endswith(supplies.UNMARKED) and not flaw.fix
                by_flaw.setdefault((None if is_unmarked else flaw, self._member_of[name]), []).append(name)
        for (shared, asker), names in by_flaw.items():
            roots = list(dict.fromkeys(self._plan.missing[name].name for name in names))
            several = Flaw(f"{', '.join(roots)} come from unmarked cells", name=roots[0])
            flaw = several if shared is None and roots[1:] else self._plan.missing[names[0]]
            say(self._message([name.strip("<>") for name in names], flaw, asker))

    def _message(self, names: list[str], flaw: Flaw, member: Member | None = None) -> str:
        subject = f"{', '.join(names)} {'is' if len(names) == 1 else 'are'} not in the sidecar"
        member = member or self._member_of.get(names[0])
        if not self._file:  # Its name follows from its text, so that must not depend on the numbers of cells.
            cause = flaw.cause.partition(" (cell ")[0] + flaw.cause.partition(" (cell ")[2].partition(")")[2]
            return (
                f"{subject}, because {cause}. Fix: {flaw.fix or 'write %%worker_safe NAME, which can --keep values'}."
            )
        fixes = []
        keep = self._to_keep(member) if member else []
        if member and keep != list(member.keep):
            line = f"%%worker_safe {self._file} --keep {' '.join(keep)}"
            fixes.append(f"store the values, by making the first line of cell {member.cell.number} `{line}`")
        roots = [flaw.name, *(name for name in keep if member and name not in member.binds - member.reads)]
        if flaw.name and (numbers := supplies.cells_behind(roots)):
            fixes.append(f"put `%%worker_safe {self._file}` above {_cells(numbers)}, and run from there to here again")
        elif flaw.name:
            fixes.append(f"mark the cell that changes {flaw.name}, and run it and this cell again")
        return f"{subject}, because {flaw.cause}. Fix: {'. Or '.join(filter(None, [*fixes, flaw.fix]))}."

    def _to_keep(self, member: Member) -> list[str]:
        own = self._program.names_to_keep(member)
        made_here = {name for step in member.steps for name in step.writes}
        globals_read = [
            name if linking.is_keepable(name) else flaw.name
            for name, flaw in self._plan.missing.items()
            if self._member_of[name] is member and name not in made_here and name in self._plan.read_later
        ]
        return list(dict.fromkeys([*own, *filter(linking.is_keepable, globals_read)]))


def tell_of_the_file(sidecar: Sidecar, member: Member | None, kept: str, dropped: list[str]) -> None:
    """Say what a new file holds, what a script needs for it, and which names it had before."""
    plan, variables = sidecar.plan, sidecar.text.variables
    needs = ""
    if variables:
        listed = [f"{name} (for {secret})" if secret not in ("", name) else name for name, secret in variables.items()]
        needs = f" A script must set {', '.join(listed)} in its environment."
    if sidecar.is_named:
        held = [name for name in plan.wanted if name in plan.held and name.isidentifier()]
        own = [name for name in held if member and name in member.writes] if len(held) > _MOST_NAMES else held
        others = [f"{plural(len(held) - len(own), 'name')} from other cells"] if own != held else []
        print(f"nbsafe: wrote {sidecar.path.name} with {', '.join([*own, *others]) or 'no name'}.{kept}{needs}")
    elif any(variables.values()):
        print(f"nbsafe: no key or password was written to the sidecar.{needs}")
    if dropped:
        say(f"{sidecar.path.name} no longer has {', '.join(dropped)}. If a script needs that, run its marked cell.")


def tell_of_stale_cells(file: str, program: Program, latest: Member | None) -> None:
    """Name the cells whose values in the notebook are not what a script gets, since that runs them in order."""
    for member, names in program.stale.items():
        made = ", ".join(sorted(filter(str.isidentifier, member.writes)))
        if member is latest:
            say(
                f"this cell did not find {', '.join(sorted(names))} as the marked cells above leave it, so the "
                f"notebook has another {made} than {file}.py gives. Run the marked cells again, in their order."
            )
        elif latest is None or member.run_number < latest.run_number:
            say(
                f"cell {member.cell.number} has not run since {', '.join(sorted(names))} changed, so the notebook "
                f"still has the older {made}. {file}.py gives the new. Run cell {member.cell.number} again."
            )


def tell_of_changes() -> None:
    """After any cell, say once for each named file that a definition or a global of it has changed."""
    for sidecar in registry.sidecars.values():
        if not sidecar.is_named or not sidecar.is_written or sidecar.is_known_to_differ:
            continue
        if changed := [name for name in sidecar.outdated_names() if name in notebook.namespace]:
            sidecar.is_known_to_differ = True
            cell = f"a `%%worker_safe {sidecar.name}` cell"
            # Running the cell again would make its own names anew, and so lose the change.
            is_its_own = set(changed) & set(sidecar.plan.wanted)
            advice = f"move the change into {cell}" if is_its_own else f"run {cell} again"
            say(f"{', '.join(changed)} changed after {sidecar.path.name} was written. To update the file, {advice}.")
