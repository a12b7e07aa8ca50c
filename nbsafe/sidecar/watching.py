"""Watch the statements of a marked cell as they run: what each reads, binds and changes.

The text alone misses too much, since `clean(table)` changes `table` and `table.head()` does not. So the values that a
statement can reach get a digest before and after it. Where a value is too large for that to be quick, one digest at
the end of the cell serves all the statements that touched it.
"""

from __future__ import annotations

import ast
import contextlib
import re
import sys
import types
import weakref
from collections.abc import Iterable
from typing import Any

from nbsafe.base import introspect, libraries, origins
from nbsafe.base.closures import closure
from nbsafe.base.introspect import MISSING, code_names, is_a
from nbsafe.base.origins import notebook
from nbsafe.base.patching import Patches
from nbsafe.graph import kinds
from nbsafe.sidecar import chance, digests, inputs, lambdas, members, own_imports, rules, supplies, surroundings
from nbsafe.sidecar.digests import Digest
from nbsafe.sidecar.members import Member
from nbsafe.sidecar.steps import Step, settings_of
from nbsafe.syntax import bindings
from nbsafe.syntax.scopes import Scope
from nbsafe.syntax.statements import FUNCTIONS, Statement, only_displays

_IPYTHONS_NAME = re.compile(r"_+|_i+|_i?\d+|_[iod]h|In|Out|_exit_code|__\w+__")
_QUICK_SECONDS, _SMALL_BYTES = 0.02, 10_000
# By a statement's text, the names that it has changed. `rows.sort()` changes nothing when its cell runs again.
_edits_seen: dict[str, frozenset[str]] = {}


class Watch:
    """Fills in the record of one marked cell."""

    def __init__(self, member: Member, others: list[Member]) -> None:
        """`others` are the cells that the file has so far."""
        self.member, self._others = member, others
        self._left_before = members.latest_digests(others)
        self._digests: dict[str, Digest] = {}
        # For each name, the steps that could reach its value since its digest was taken.
        self._touched_by: dict[str, list[Step]] = {}
        self._bound: set[str] = set()
        self._running: _Running | None = None
        self._relatives: set[str] = set()

    def begin(self, statement: Statement) -> None:
        if statement.kind == "import":  # Every import comes as a supply, if it is needed.
            return
        step = Step.of(statement, is_marked=True, omitted=tuple(filter(only_displays, statement.parts)))
        if statement.kind != "definition":  # A lambda may be called at once, as a sort key is.
            step.indirect = step.later
        code = self._follow_code(step)
        reading = rules.Reading(statement, code)
        if statement.stored or not isinstance(statement.node, (ast.Assign, ast.ClassDef, *FUNCTIONS)):
            self._look_at_relatives(step)
        if reading.flaw():  # It must not be blamed for what the statements before it changed.
            self._settle(step.uses | self._relatives)
        for name in set(statement.names) - self._bound - step.uses:
            if _may_stay_unbound(name, statement):
                self.note_read(name)
        if statement.kind == "other" and statement.computes:
            supplied = (self.member.supplies[name] for name in step.uses & self.member.supplies.keys())
            own = own_imports.modules_behind(each for supply in supplied for each in supply.steps)
            step.words = own_imports.words_reached(step.words, own)
            step.flaw = own_imports.flaw_for(step.words, own)
        self._running = _Running(step, reading, code)

    def note_result(self, value: object) -> None:
        if self._running and value is not None:
            self._running.has_shown = True

    def end(self, *, has_failed: bool = False) -> Step | None:
        """Finish the running statement, and return its step."""
        running, self._running = self._running, None
        if running is None:
            return None
        step = running.finish(has_failed=has_failed)
        for name in step.statement.names:
            if name not in running.rebound and _may_stay_unbound(name, step.statement):
                step.binds -= {name}
                if name in notebook.namespace:
                    step.uses, step.edits = step.uses | {name}, step.edits | {name}
        step.edits |= self._edits_by_text(step, running)
        known = ((step.uses | self._relatives) & self._digests.keys()) - step.binds
        self._relatives = set()
        for name in known:
            self._touched_by.setdefault(name, []).append(step)
        for name in step.binds:
            self._digests.pop(name, None)
            self._touched_by.pop(name, None)
        self._bound |= step.binds
        self.member.steps.append(step)
        self._settle(name for name in known if step.flaw or self._digests[name].seconds < _QUICK_SECONDS)
        if step.writes and any(isinstance(part, ast.Lambda) for part in step.statement.parts):
            code = [each for name in step.writes & notebook.namespace.keys() for each in self._digest(name).code]
            made = lambdas.made_by(step.statement, code, running.older_code)
            step.lambdas = {node: weakref.ref(function) for node, function in made.items()}
        return step

    def close(self) -> None:
        """Complete the record, at the end of the cell."""
        self._settle(list(self._touched_by))
        member = self.member
        for step in member.steps:
            if step.edits:
                _edits_seen[ast.dump(step.statement.node)] = step.edits
        for name in sorted(set().union(*(step.later for step in member.steps)) & self._left_before.keys()):
            self.note_read(name)
        member.changed_elsewhere &= set().union(*(step.uses | step.later for step in member.steps if step.writes))
        member.steps = [step for step in member.steps if step.writes]
        for name in (member.writes | {*member.keep}) & notebook.namespace.keys():
            member.left[name] = self._digest(name).content
            if introspect.is_definition(value := notebook.namespace[name]):
                member.definitions[name] = id(value)
        for step in (step for step in member.steps if step.statement.kind == "other"):
            step.is_data |= step.statement.computes and any(map(self._is_data, step.binds & member.left.keys()))

    def is_as_marked_cells_left_it(self, name: str) -> bool:
        return self._left_before.get(name) == self._digest(name).content

    def _digest(self, name: str) -> Digest:
        if name not in self._digests:
            self._digests[name] = digests.of(notebook.namespace.get(name))
        return self._digests[name]

    def _is_data(self, name: str) -> bool:
        value = notebook.namespace[name]
        gives_samples = origins.is_users_code(introspect.class_attribute(type(value), "__getitem__"))
        is_large = self._digest(name).size > _SMALL_BYTES or self._digest(name).is_blind
        return is_large or gives_samples or kinds.is_from(type(value), "torch.utils.data.")

    def note_read(self, name: str) -> None:
        """Take a name as the cell finds it. A value that no file can make anyway is not looked into."""
        member = self.member
        if name in self._bound:
            self._digest(name)
        elif name not in member.supplies and (supply := supplies.take(name)):
            member.supplies[name] = supply
            is_looked_into = not supply.is_flawed or name in self._left_before or name in member.keep
            if is_looked_into and not supply.steps[0].imported:
                member.found[name] = self._digest(name).content
                if name in self._left_before and not self.is_as_marked_cells_left_it(name):
                    member.changed_elsewhere.add(name)

    def _follow_code(self, step: Step) -> list[Any]:
        """Look at the names that a statement reads, and add those that the notebook's code in them reads."""
        words = set(step.statement.uses().words)
        code: dict[int, Any] = {}
        waiting = sorted(step.uses | step.indirect)
        seen = set(waiting)
        while waiting:
            for name in waiting:
                self.note_read(name)
                value = notebook.namespace.get(name)
                held = self._digests[name].code if name in self._digests else [type(value)]
                code.update((id(each), each) for each in held if origins.is_notebook_code(each))
            functions = _functions_that_may_run(code.values(), words) if step.statement.computes else []
            names = [code_names(function.__code__) for function in functions]
            words.update(*(each.words for each in names))
            named = map(introspect.qualified_name, code.values())
            waiting = sorted({*named, *(name for each in names for name in each.global_reads)} - seen)
            seen.update(waiting)
        step.indirect = frozenset(seen & notebook.namespace.keys()) - step.uses
        step.uses |= step.indirect
        step.words = frozenset(words)
        step.variables = rules.variables_named(step.words)
        step.is_data = not words.isdisjoint(("environ", "getenv"))
        return list(code.values())

    def _edits_by_text(self, step: Step, running: _Running) -> set[str]:
        """Return the names that a statement changes, whether or not a digest shows it this time."""
        statement = step.statement
        named = set(filter(_is_changeable, step.uses - step.indirect - step.binds))
        found = named & statement.stored | step.uses & _edits_seen.get(ast.dump(statement.node), frozenset())
        # Whatever is done with a file or an iterator may move it on.
        found.update(name for name in named if _is_an_iterator(notebook.namespace[name]))
        if not step.flaw and not running.has_shown and not step.draws:
            values = {name for name in named if not introspect.is_definition(notebook.namespace[name])}
            if call := statement.bare_call:
                # A call that gives nothing and prints nothing is taken for an edit, which an earlier run may have made.
                if not (values <= self._bound and self._only_a_digest_counts(call, values)):
                    found |= values
            elif not isinstance(statement.node, (ast.Assign, ast.Assert)):
                found.update(name for name in values & self._digests.keys() if self._digests[name].is_blind)
        return found

    def _only_a_digest_counts(self, call: ast.Call, names: set[str]) -> bool:
        """Whether it calls a library's object, as `cache.clear()` does, whose work may be to delete files.

        `names.sort()` and `dropna(inplace=True)` may change nothing today and still matter, and so may the user's code.
        """
        owner = type(Scope(call, notebook.namespace).value(getattr(call.func, "value", call)))
        is_data = introspect.package_name(owner) in {*libraries.FOUNDATIONS, "pandas"}
        return not (is_data or origins.is_users_code(owner) or any(self._digest(name).is_blind for name in names))

    def _settle(self, names: Iterable[str]) -> None:
        """Take these digests again, and lay each change to the steps that could have made it."""
        for name in list(names):
            if steps := self._touched_by.pop(name, None):
                before = self._digests.pop(name)
                now = self._digest(name)
                for step in steps:
                    # A statement that the file cannot hold may use a generator without changing its holder.
                    if now.content != before.content or (now.use != before.use and not step.flaw):
                        step.uses, step.edits = step.uses | {name}, step.edits | {name}

    def _look_at_relatives(self, step: Step) -> None:
        """Watch the values that may share a part with those that a statement reads, as an array does with its view.

        A marked statement made one from the other, or both from a third.
        """
        steps = [each for member in (*self._others, self.member) for each in member.steps]
        named_together = [each.uses | each.writes for each in steps if not each.is_definition]
        family = closure(
            filter(_is_changeable, step.uses - step.indirect),
            lambda name: filter(_is_changeable, set().union(*(names for names in named_together if name in names))),
        )
        self._relatives = family - step.uses
        for name in sorted(self._relatives):
            self.note_read(name)


class _Running:
    """One statement, from just before it runs until just after."""

    def __init__(self, step: Step, reading: rules.Reading, code: list[Any]) -> None:
        self._step, self._reading = step, reading
        self.older_code, self.rebound, self.has_shown = set(map(id, code)), set[str](), False
        self._files, self._states = inputs.NamedFiles(reading.scopes), chance.states()
        self._seeds = (
            {stream: chance.seeding_call(stream) for stream in self._states} if step.statement.computes else {}
        )
        # Holding a value itself would keep it alive through a statement that drops it.
        names = list(notebook.namespace) if step.statement.computes else step.statement.names
        self._ids = {name: id(notebook.namespace.get(name, MISSING)) for name in names}
        self._patches, write = Patches(), sys.stdout.write

        def write_and_note(text: str) -> int:
            self.has_shown = True
            return write(text)

        with contextlib.suppress(AttributeError, TypeError):  # A stream that is written in C may take no attribute.
            self._patches.set(sys.stdout, "write", write_and_note)

    def finish(self, *, has_failed: bool) -> Step:
        self._patches.undo()
        step, statement, namespace = self._step, self._step.statement, notebook.namespace
        names = {*self._ids, *namespace} if statement.computes else statement.names
        changed = (name for name in names if id(namespace.get(name, MISSING)) != self._ids.get(name, id(MISSING)))
        self.rebound = {name for name in changed if type(name) is str and not _IPYTHONS_NAME.fullmatch(name)}
        step.binds |= self.rebound
        results = [namespace.get(name) for name in step.binds]
        stopped = rules.because(statement, "stopped half way") if has_failed else None
        step.flaw = stopped or self._reading.flaw(results) or self._files.note_on(step) or step.flaw
        scopes = self._reading.scopes
        has_loop = any(isinstance(part, (ast.For, ast.While)) for scope in scopes[1:] for part in scope.parts)
        step.is_data |= has_loop or bool(step.inputs)
        self._note_draws()
        if not step.flaw and not step.draws and statement.kind != "definition":
            is_for_its_effect = not (step.binds or step.inputs or self.has_shown)
            packages = surroundings.called_for_a_setting(scopes) if is_for_its_effect else set()
            step.edits |= set(map(settings_of, packages | surroundings.stored_into(scopes)))
        return step

    def _note_draws(self) -> None:
        """Treat the shared random generators as names, which a seed binds and a draw changes."""
        step, now = self._step, chance.states()
        moved = chance.moved_since(self._states, now)
        seeded = chance.seeded_in(self._reading.scopes) | set(filter(chance.is_freshly_seeded, moved))
        step.draws = {stream: (self._states.get(stream), now[stream]) for stream in (moved | seeded) & now.keys()}
        step.binds |= seeded & now.keys()
        step.seeds = {stream: call for stream in moved - seeded if (call := self._seeds.get(stream))}


def _may_stay_unbound(name: str, statement: Statement) -> bool:
    """Whether a statement such as an `if` may leave a name with the value that another statement gave it."""
    if not isinstance(statement.node, (ast.If, ast.Try, ast.For, ast.While, ast.Match, ast.AnnAssign)):
        return False
    if statement.is_temporary(name) or (isinstance(statement.node, ast.AnnAssign) and statement.node.value):
        return False
    earlier = bindings.made_by(name, before=statement)[:1]
    is_run_again = any(ast.dump(each.node) == ast.dump(statement.node) for each in earlier)
    return not (is_run_again and name in notebook.namespace)


def _functions_that_may_run(code: Iterable[Any], words: set[str]) -> list[types.FunctionType]:
    """Return the functions among this code. Of methods, only those that code names, or Python or a library calls."""
    found = [each for each in code if not is_a(each, type) and "." not in each.__qualname__.rpartition(">.")[2]]
    for cls in (each for each in code if is_a(each, type)):
        library_bases = [base for base in introspect.mro(cls) if not origins.is_notebook_code(base)]
        for name, member in introspect.members(cls).items():
            if name.startswith("__") or name in words or any(name in introspect.class_dict(b) for b in library_bases):
                found += filter(origins.is_notebook_code, introspect.functions_in(member))
    return found


def _is_changeable(name: str) -> bool:
    """Whether a name holds something of the notebook's that can be changed in place."""
    value = notebook.namespace.get(name)
    is_imported = introspect.library_of(value) and not origins.is_notebook_code(value)
    return not introspect.is_scalar(value) and not kinds.is_a_value(value) and not is_imported


def _is_an_iterator(value: object) -> bool:
    """Whether it keeps a position that no digest may show. The user's own iterators keep theirs in attributes."""
    method = introspect.class_attribute(type(value), "__next__")
    return method is not MISSING and not origins.is_users_code(method)
