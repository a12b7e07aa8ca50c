"""Decide what a sidecar holds, and which of it runs on import and which on first use.

The file holds the steps behind the wanted names, and behind the globals that their functions read. Run in their order,
these give what Run All of the marked cells would. But importing should not build a dataset, so the steps that make
data are cut into independent groups, each of which runs when one of its names is first asked for. That is long
after later statements have run, which is only right if two rules hold. All the steps that bind or change one name
stay together. And a step that changes a name waits for every earlier step that read the old value.
"""

from __future__ import annotations

import ast
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from nbsafe.base import origins
from nbsafe.base.closures import closure
from nbsafe.base.origins import notebook
from nbsafe.sidecar import lambdas, surroundings
from nbsafe.sidecar.steps import Flaw, Step, flaw_of, settings_of
from nbsafe.syntax import bindings
from nbsafe.syntax.imports import Import
from nbsafe.syntax.statements import FUNCTIONS, is_builtin

# Gives the module from which another cell's definition can be imported, or None if it has to be copied.
Lend = Callable[[str], str | None]


@dataclass(eq=False)
class Group:
    """Steps that run together."""

    steps: list[Step]
    # The names that it leaves as the notebook has them, and those that it must not leave behind.
    names: list[str] = field(default_factory=list)
    outdated: list[str] = field(default_factory=list)
    # The expression that leads to each closure, by the name that the file gives it.
    closures: dict[str, str] = field(default_factory=dict)


@dataclass
class Plan:
    """All that one sidecar holds."""

    # For each name of the program, the step that last binds it and those that change its value afterwards.
    made_by: dict[str, list[Step]]
    wanted: list[str]
    # A named file stands alone and is read by people. An unnamed one may borrow, and may hide what is lazy.
    is_named: bool
    imports: set[Import] = field(default_factory=set)
    on_import: Group = field(default_factory=lambda: Group([]))
    on_first_use: list[Group] = field(default_factory=list)
    # The steps that its functions and classes rest on.
    behind_code: set[Step] = field(default_factory=set)
    # Definitions that come from other sidecars, with those sidecars' module names.
    borrowed: dict[str, str] = field(default_factory=dict)
    # The steps behind each name that the file has as the notebook has it.
    held: dict[str, list[Step]] = field(default_factory=dict)
    missing: dict[str, Flaw] = field(default_factory=dict)
    # The globals that the file's functions read.
    read_later: set[str] = field(default_factory=set)
    lambda_names: dict[ast.Lambda, str] = field(default_factory=dict)
    functions: dict[str, types.FunctionType] = field(default_factory=dict)

    @property
    def steps(self) -> list[Step]:
        return [step for group in (self.on_import, *self.on_first_use) for step in group.steps]


def plan(made_by: dict[str, list[Step]], wanted: Iterable[str], lend: Lend | None = None) -> Plan:
    """Plan a file that has these names of a linked program. Without `lend` it stands alone."""
    result = Plan(made_by, list(wanted), lend is None, bindings.futures())
    steps = _gather(result, lend)
    _cut_into_groups(result, steps)
    _list_names(result, steps)
    _name_functions(result)
    return result


def _gather(result: Plan, lend: Lend | None) -> list[Step]:
    """Return the steps that the wanted names need, in their order, and note which names cannot be had."""
    found: set[Step] = set()
    waiting: list[Step] = []

    def take(name: str, steps: list[Step]) -> None:
        if name in result.borrowed:
            return
        is_lendable = name not in result.wanted and steps and steps[0].is_definition and not steps[-1].is_marked
        if lend and is_lendable and found.isdisjoint(steps) and (module := lend(name)):
            result.borrowed[name] = module
        else:
            waiting.extend(step for step in steps if step not in found)
            found.update(steps)

    def want(name: str, *, is_needed: bool = True) -> None:
        steps = result.made_by.get(name, [])
        if steps and not flaw_of(steps):
            result.held[name] = steps
            take(name, steps)
        elif is_needed and (steps or not is_builtin(name) or origins.hides_builtin(name)):
            fix = f"assign {name} in a cell, and run this cell again"
            result.missing[name] = flaw_of(steps) or Flaw(f"the notebook has no {name} yet", fix)

    for name in result.wanted:
        want(name)
    while waiting:
        step = waiting.pop()
        result.read_later |= step.later
        for name, steps in step.reads.items():
            take(name, steps)
        for name in sorted(step.later):
            want(name)
        for name in sorted(step.annotated):
            want(name, is_needed=False)
        if step.imported:
            for name in sorted(map(settings_of, surroundings.packages_used([step.imported.module]))):
                if name in result.made_by:
                    want(name)
    # A name that the file also binds itself cannot come from elsewhere.
    if clashes := result.borrowed.keys() & {name for step in found for name in step.writes}:
        assert lend is not None
        result.borrowed.clear()
        return _gather(result, lambda name: None if name in clashes else lend(name))
    return sorted(found, key=lambda step: step.index)


def _writers(steps: list[Step]) -> dict[str, list[Step]]:
    """Return the steps that bind or change each name. A name that the file never binds is left out."""
    bound = {name for step in steps for name in step.binds}
    writers: dict[str, list[Step]] = {}
    for step in steps:
        spelled = [name for name in step.statement.names if name in step.binds]
        for name in dict.fromkeys([*spelled, *sorted(step.binds | step.edits)]):
            if name in bound or name.startswith("<") or step.imported:
                writers.setdefault(name, []).append(step)
    return writers


def _order_constraints(steps: list[Step], made_by: dict[str, list[Step]]) -> dict[Step, set[Step]]:
    """Return, for each step, those that must have run whenever it has."""
    present, writers = set(steps), _writers(steps)
    waits_for = {step: present.intersection(step.needs) for step in steps}
    for name, writing in writers.items():
        is_outdated = writing[-1] is not made_by[name][-1]
        for step in writing:
            waits_for[step].update(writing)
        for reader in (step for step in steps if name in step.reads):
            if is_outdated or reader.index < writing[-1].index:
                waits_for[writing[-1]].add(reader)
    return waits_for


def _is_data(step: Step) -> bool:
    return step.is_data or bool(step.draws or step.statement.secrets)


def _defines(step: Step) -> bool:
    return step.is_definition or any(isinstance(part, (*FUNCTIONS, ast.ClassDef)) for part in step.statement.parts)


def _cut_into_groups(result: Plan, steps: list[Step]) -> None:
    writers, waits_for = _writers(steps), _order_constraints(steps, result.made_by)
    # A setting holds for all that a script does with its library, so it cannot wait for a name to be asked for.
    code = [step for step in steps if _defines(step) or any(name.startswith("<settings") for name in step.edits)]
    for step in steps:
        for name in (step.later | step.annotated) & result.held.keys() & writers.keys():
            # In an unnamed file, data that a function reads is left until it asks, so a checkpoint opens without it.
            is_data = any(each.is_data for each in closure(writers[name], waits_for.__getitem__))
            if result.is_named or is_builtin(name) or not is_data:
                waits_for[step].update(writers[name])
                if step.lambdas or is_builtin(name):  # Its lambdas become functions at the top of the file.
                    code += writers[name]
    result.behind_code = closure(code, waits_for.__getitem__)
    costly = closure(filter(_is_data, steps), lambda step: (other for other in steps if step in waits_for[other]))
    on_import = result.behind_code | (set(steps) - costly)
    result.on_import.steps = [step for step in steps if step in on_import]

    linked = {step: waits_for[step] - on_import for step in steps if step not in on_import}
    for step, others in linked.items():
        for other in list(others):
            linked[other].add(step)
    for step in linked:
        if not any(step in group.steps for group in result.on_first_use):
            members = closure([step], linked.__getitem__)
            result.on_first_use.append(Group([each for each in steps if each in members]))


def _list_names(result: Plan, steps: list[Step]) -> None:
    """Give each group its names, and take the imports that can stand at the top out of the steps."""
    group_of = {step: group for group in (result.on_import, *result.on_first_use) for step in group.steps}
    for name, writing in _writers(steps).items():
        group, last = group_of[writing[0]], writing[-1]
        is_current = set(result.made_by[name]) <= set(writing) and name not in result.missing
        if is_current:
            result.held[name] = result.made_by[name]
        if name.startswith("<"):
            continue
        if is_current:
            group.names.append(name)
        elif not last.imported or name in result.missing:
            group.outdated.append(name)
        imports = {step.imported for step in writing if step.imported and not step.reads and not step.draws}
        is_plain = all(step.imported in imports for step in writing)
        if is_plain and (len(imports) == 1 or not any(entry.attribute for entry in imports)):
            result.imports |= imports
            group.steps = [step for step in group.steps if step not in writing]


def _name_functions(result: Plan) -> None:
    """Give a name to each lambda and closure, under which pickle will find it."""
    taken: set[str] = set()
    for step in result.steps:
        owner = min((name for name in step.binds or step.edits if name.isidentifier()), default="step")
        for node, alive in step.lambdas.items():
            match step.statement.node:
                case ast.Assign([ast.Name(name)], value) if value is node:
                    result.lambda_names[node] = name
                case _ if node not in result.lambda_names:
                    result.lambda_names[node] = lambdas.name_for(owner, ast.unparse(node), taken)
            if (function := alive()) is not None:
                result.functions[result.lambda_names[node]] = function
    for group in (result.on_import, *result.on_first_use):
        for name in (name for name in group.names if name in result.wanted and name in notebook.namespace):
            if result.held[name][-1].kept_in:
                continue
            for path, function in lambdas.nameless_in(name):
                if function not in result.functions.values():
                    given = (
                        name if path == name else lambdas.name_for(name, f"{path} {function.__code__.co_names}", taken)
                    )
                    group.closures[given], result.functions[given] = path, function
