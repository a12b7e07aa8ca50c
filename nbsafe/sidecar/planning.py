"""Decide what a sidecar holds, and which of it runs on import and which on first use.

The file holds the steps behind the wanted names, and behind the globals that their functions read. Run in
their order, these give the notebook's values. But importing must not build a dataset, so the steps are cut
into groups that run when a name is first asked for. A group may run long after a later statement has, which is
only right if two rules hold. All the steps that bind or change one name are in one group, so that nobody sees
it half made. And a step that changes a name waits for every earlier step that read the old value.
"""

from __future__ import annotations

import ast
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from nbsafe import origins
from nbsafe.history import flaws, lambdas
from nbsafe.history.imports import Import
from nbsafe.history.running import settings_behind
from nbsafe.history.statements import is_builtin, last_name, running_nodes
from nbsafe.history.steps import Flaw, Step, flaw_of, history
from nbsafe.origins import notebook

# Gives the module from which another cell's definition can be imported, or None if it has to be copied.
Lend = Callable[[str], str | None]


@dataclass(eq=False)
class Group:
    steps: list[Step]
    # The names that it leaves as the notebook has them, and those that it must not leave behind.
    names: list[str] = field(default_factory=list)
    outdated: list[str] = field(default_factory=list)
    after: list[Group] = field(default_factory=list)
    # The expression that leads to each closure, by the name that the file gives it.
    closures: dict[str, str] = field(default_factory=dict)


@dataclass
class Plan:
    wanted: list[str]
    imports: set[Import] = field(default_factory=set)
    on_import: Group = field(default_factory=lambda: Group([]))
    on_first_use: list[Group] = field(default_factory=list)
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


def plan(wanted: Iterable[str], lend: Lend | None = None) -> Plan:
    """Without `lend` the file stands alone."""
    result = Plan(list(wanted), set(history.futures))
    steps = _gather(result, lend)
    waits_for = _order_constraints(steps)
    _cut_into_groups(result, steps, waits_for)
    _name_functions(result)
    return result


def _gather(result: Plan, lend: Lend | None) -> list[Step]:
    found: set[Step] = set()
    waiting: list[Step] = []

    def take(name: str, steps: list[Step]) -> None:
        is_lendable = (
            lend and name not in result.wanted and steps == history.made_by.get(name) and steps[0].is_definition
        )
        if name in result.borrowed and steps == history.made_by.get(name):
            return
        if lend and is_lendable and found.isdisjoint(steps) and (module := lend(name)):
            result.borrowed[name] = module
        else:
            waiting.extend(step for step in steps if step not in found)
            found.update(steps)

    def want(name: str, *, is_needed: bool = True) -> None:
        steps = history.made_by.get(name, [])
        if steps and not flaw_of(steps):
            result.held[name] = steps
            take(name, steps)
        elif is_needed and (steps or not is_builtin(name) or origins.hides_builtin(name)):
            result.missing[name] = flaw_of(steps) or flaws.no_source(name)

    for name in result.wanted:
        want(name)
    while waiting:
        step = waiting.pop()
        result.read_later |= step.later
        for name, steps in step.reads.items():
            take(name, steps)
        for name in sorted(step.later | settings_behind(step.later)):
            want(name)
        for name in sorted(step.annotated):
            want(name, is_needed=False)
    # A name that the file also binds itself cannot come from elsewhere.
    if clashes := result.borrowed.keys() & {name for step in found for name in step.binds | step.edits}:
        assert lend is not None
        result.borrowed.clear()
        return _gather(result, lambda name: None if name in clashes else lend(name))
    return sorted(found, key=lambda step: step.index)


def _writers(steps: list[Step]) -> dict[str, list[Step]]:
    """A step that changed a value through another name matters to this name only if the file binds it."""
    bound = {name for step in steps for name in step.binds}
    writers: dict[str, list[Step]] = {}
    for step in steps:
        spelled = [name for name in step.statement.names if name in step.binds]
        for name in dict.fromkeys([*spelled, *sorted(step.binds | step.edits)]):
            if name in bound or name.startswith("<") or step.imported:
                writers.setdefault(name, []).append(step)
    return writers


def _order_constraints(steps: list[Step]) -> dict[Step, set[Step]]:
    present, writers = set(steps), _writers(steps)
    waits_for = {step: present.intersection(step.needs) for step in steps}
    for name, writing in writers.items():
        is_outdated = writing[-1] is not history.made_by.get(name, [None])[-1]
        for step in writing:
            waits_for[step].update(writing)
        for reader in (step for step in steps if name in step.reads):
            if is_outdated or reader.index < writing[-1].index:
                waits_for[writing[-1]].add(reader)
    return waits_for


def _closure(start: Iterable[Step], waits_for: dict[Step, set[Step]]) -> set[Step]:
    found = set(waiting := list(start))
    while waiting:
        new = waits_for[waiting.pop()] - found
        found |= new
        waiting += new
    return found


def _reads_input(steps: Iterable[Step]) -> bool:
    return any(step.reads_input for step in steps)


def _computes(step: Step) -> bool:
    """Making a path costs no more than a literal does."""
    calls = (part for part in running_nodes(step.statement.node) if isinstance(part, ast.Call))
    return step.statement.kind == "other" and any(last_name(call) != "Path" for call in calls)


def _cut_into_groups(result: Plan, steps: list[Step], waits_for: dict[Step, set[Step]]) -> None:
    writers = _writers(steps)
    at_once = {step: set(needs) for step, needs in waits_for.items()}
    for step in steps:
        for name in (step.later | step.annotated | settings_behind(step.later)) & result.held.keys() & writers.keys():
            # Data that a function reads is left until the function asks, so that a checkpoint opens without it.
            if is_builtin(name) or not _reads_input(_closure(writers[name], at_once)):
                waits_for[step].update(writers[name])
    reach = {step: _closure([step], waits_for) for step in steps}
    cheap = [step for step in steps if step.is_definition or not any(map(_computes, reach[step]))]
    # `globals()` hides a builtin only once the name is there, so such a name cannot wait.
    hiding = [step for name in filter(is_builtin, result.read_later & writers.keys()) for step in writers[name]]
    on_import = _closure([*(step for step in cheap if not _reads_input(reach[step])), *hiding], waits_for)
    group_of = dict.fromkeys(on_import, result.on_import)
    result.on_import.steps = [step for step in steps if step in on_import]
    for step in (step for step in steps if step not in group_of):
        group = Group([other for other in steps if other in reach[step] and step in reach[other]])
        group_of |= dict.fromkeys(group.steps, group)
        result.on_first_use.append(group)
    for group in result.on_first_use:
        needed = {group_of[other] for step in group.steps for other in waits_for[step]} - {group}
        group.after = [other for other in result.on_first_use if other in needed]
    for name, writing in writers.items():
        is_current = set(history.made_by.get(name, [None])) <= set(writing) and name not in result.missing
        if is_current:
            result.held[name] = history.made_by[name]
        if not name.startswith("<") and not (
            writing[-1].imported and not is_current and name not in notebook.namespace
        ):
            (group_of[writing[0]].names if is_current else group_of[writing[0]].outdated).append(name)
    plain = [
        s
        for s in result.on_import.steps
        if s.imported and not s.reads and all(w.imported for w in writers[s.imported.name])
    ]
    plain = [s for s in plain if s.imported and (len(writers[s.imported.name]) == 1 or not s.imported.attribute)]
    result.imports |= {step.imported for step in plain if step.imported}
    result.on_import.steps = [step for step in result.on_import.steps if step not in plain]


def _name_functions(result: Plan) -> None:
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
        for name in (name for name in group.names if name in result.wanted):
            for path, function in lambdas.nameless_in(name):
                if function not in result.functions.values():
                    given = (
                        name if path == name else lambdas.name_for(name, f"{path} {function.__code__.co_names}", taken)
                    )
                    group.closures[given], result.functions[given] = path, function
