"""Watch each top-level statement as it runs, and add what it did to the history.

The text alone misses too much: `configure(cfg)` changes `cfg`, and `steps.append(x)` changes every pipeline
that holds `steps`. So the values that a statement can reach are surveyed before and after it. Where a survey
cannot see, the text decides, and errs towards keeping a statement: one too many makes a file longer, and one too
few makes it wrong.
"""

from __future__ import annotations

import ast
import contextlib
import os
import pathlib
import re
import sys
import types
import weakref
from typing import Any

from nbsafe import introspect, origins
from nbsafe.graph import kinds
from nbsafe.history import chance, edits, effects, flaws, harm, lambdas, outside, statements
from nbsafe.history.recorder import recorder
from nbsafe.history.scopes import Reach
from nbsafe.history.statements import Statement, last_name, root_name
from nbsafe.history.steps import MANY_STEPS, Flaw, Step, before_replacements, flaw_of, history
from nbsafe.history.writing import add_steps, is_changeable, versions
from nbsafe.introspect import code_names, is_a, is_scalar
from nbsafe.origins import notebook

_MOST_NAMED_FILES = 24
_RUN_BY_PYTHON = ("__getitem__", "__iter__", "__call__", "forward")
_SOUNDS_RANDOM = re.compile(r"rand(?!om_split)|jitter|augment|dropout", re.IGNORECASE)
_LOADER = "torch.utils.data.dataloader.DataLoader"


class Run:
    """One statement, from just before it runs until just after."""

    def __init__(self, statement: Statement) -> None:
        self.statement, node = statement, statement.node
        self._uses = statement.uses(lazy_annotations=history.has_lazy_annotations)
        # The globals that it may read or bind, and every word of the code that it may run.
        self._names, self._bound = set(self._uses.at_once), set(statement.names)
        self._words = set(self._uses.words)
        self._follow_code()
        self._older_code = {id(code) for code in self._code_in(self._names)}
        reach = Reach(node, notebook.namespace)
        self._scopes = reach.follow(
            [c for c in self._code_in(self._names) if is_a(c, type)], self._implicit_methods(reach)
        )
        self._calls = [(call, scope) for scope in self._scopes for call in scope.calls]
        # Names are looked up now, since the statement may bind them anew.
        self._harm = harm.harm_in(self._scopes)
        self._draws = any(harm.draws(*call) for call in self._calls)
        self._unrepeatable = chance.unrepeatable_call(self._scopes)
        self._look_at_sets()
        self._stores = edits.Edits(self._scopes, counts_bare_calls=False)
        self._edits = edits.Edits(self._scopes, counts_bare_calls=True)
        for call, scope in self._calls:
            given = (scope.value(k.value) for k in call.keywords if "cache" in str(k.arg))
            effects.caches_given.update(os.path.abspath(path) + os.sep for path in _paths_among(given))
        self._outside, self._streams = outside.Surroundings(), chance.Streams()
        self._shown_before, self._figures = id(notebook.namespace.get("_")), _open_figures()
        self._watch = contextlib.ExitStack()
        self._effects = self._watch.enter_context(effects.watching())
        if (statement.bare_call and self._edits.doubted - self._stores.doubted) or outside.library_called(statement):
            self._watch.enter_context(effects.noting_prints(self._effects))

    def _look_at_sets(self) -> None:
        """Note whether it goes through a set of strings, or through one whose items only its results will show."""
        self._has_unseen_set = self._has_set_of_strings = False
        # A method that is given the set's order, as `map` is, may leave none of its strings in the result.
        result = getattr(self.statement.node, "value", None)
        may_hide_them = isinstance(getattr(result, "func", result), ast.Attribute)
        for scope in self._scopes:
            for source in chance.sets_gone_through(scope):
                is_unseen = scope.value(source) is introspect.MISSING
                self._has_unseen_set |= is_unseen
                if not is_unseen or (may_hide_them and not scope.is_function):
                    self._has_set_of_strings |= any(seen.has_text for seen in recorder.seen(edits.sources(source)))

    def _code_in(self, names: set[str]) -> list[Any]:
        return [code for seen in recorder.seen(names) for code in seen.notebook_code()]

    def _follow_code(self) -> None:
        """Look at the names that the statement reads, and add those of the notebook's code that it may call."""
        if self.statement.kind != "definition":  # A lambda may be called at once, as a sort key is.
            self._names |= self._uses.later & notebook.namespace.keys()
        recorder.note_unseen_changes(self.statement, self._names)
        followed: set[types.FunctionType] = set()
        while self.statement.computes and (new := self._functions_reached() - followed):
            followed |= new
            names = [code_names(function.__code__) for function in new]
            self._words.update(*(each.words for each in names))
            self._bound.update(*(each.global_writes for each in names))
            read = {name for each in names for name in each.global_reads} - self._names
            recorder.note_unseen_changes(self.statement, read)
            self._names |= read

    def _functions_reached(self) -> set[types.FunctionType]:
        """Return the functions in reach. Of methods, only those that code names, or that Python or a library calls."""
        code = self._code_in(self._names)
        found = {each for each in code if not is_a(each, type)}
        for cls in (each for each in code if is_a(each, type)):
            library_bases = [base for base in introspect.mro(cls) if not origins.is_notebook_code(base)]
            for name, member in introspect.members(cls).items():
                is_inherited = any(name in introspect.class_dict(base) for base in library_bases)
                if name.startswith("__") or name in self._words or is_inherited:
                    found.update(filter(origins.is_notebook_code, introspect.functions_in(member)))
                else:
                    found.difference_update(f for f in introspect.functions_in(member) if f.__name__ not in self._words)
        return found

    def _implicit_methods(self, reach: Reach) -> tuple[str, ...]:
        """Return the methods that run unnamed, if the statement indexes, iterates or calls a user's object."""
        for part in reach.scopes[0].parts:
            match part:
                case ast.Subscript(ast.Name(name)) | ast.For(iter=ast.Name(name)) | ast.Call(ast.Name(name)):
                    if self._code_in({name}) and not introspect.is_definition(notebook.namespace.get(name)):
                        return _RUN_BY_PYTHON
        return ()

    def finish(self, *, has_failed: bool) -> list[Step]:
        """Add the statement's steps to the history, and return them."""
        self._watch.close()
        binds, unsure = self._names_bound(has_failed)
        doubted_parts = self._parts_changed(self._edits if self._is_for_an_effect() else self._stores)
        stored_parts = self._parts_changed(self._stores)
        changed = self._survey_after(binds, unsure)
        step = Step(self.statement, frozenset(binds), stored=frozenset(self._edits.spelled | self._edits.doubted))
        if has_failed:
            step.flaw = flaws.because(self.statement, "stopped half way")
        else:
            step.flaw = flaws.of_text(self.statement, self._uses.at_once) or self._flaw_in_running(binds)
        if step.flaw and step.flaw.cause.endswith(flaws.TRAINS):
            doubted_parts = stored_parts.union(*(seen.weights for seen in recorder.seen(self._names)))
        elif self._draws or "picture" in self._effects.kinds:
            doubted_parts = stored_parts
        in_text = recorder.holders_of(doubted_parts) | unsure
        in_text.update(self._receiver_of_a_count())
        in_text.update(filter(is_changeable, self.statement.stored & self._uses.at_once))
        observed = recorder.holders_of(changed)
        recorder.look_again(observed - recorder.just_seen)
        # Looking at a sample may fill a cache, and showing it must not spoil the dataset.
        self.merely_read = set(filter(_gives_samples, observed - in_text - binds))
        # Whatever is done with a file or an iterator may move it on, which no survey shows.
        iterators = {name for name in self._uses.at_once - binds if _is_an_iterator(notebook.namespace.get(name))}
        step.edits = frozenset(in_text | observed | iterators)
        step.reads = versions(self.statement, self._names | unsure, self._uses.at_once)
        self._describe(step)
        self._add_draws(step)
        if step.flaw or flaw_of(step.needs):
            step.edits -= self.merely_read
        self._outside.add_changes(step, has_shown=self._has_shown())
        self._note_replacement(step)
        added = add_steps(step, self._uses)
        for name in binds - notebook.namespace.keys():
            history.made_by.pop(name, None)
        return added

    def _names_bound(self, has_failed: bool) -> tuple[set[str], set[str]]:
        """Return the names that it bound, and those that it may have bound to an object at the same address."""
        node, namespace = self.statement.node, notebook.namespace
        is_open_ended = "*" in self._bound or not self._names.isdisjoint(flaws.COMPUTED_NAMES)
        binds = recorder.rebound(None if is_open_ended else self._bound)
        written = set() if has_failed else self._bound & namespace.keys()
        if statements.is_simple(node) and not isinstance(node, ast.AugAssign):
            binds |= written.intersection(self.statement.names)
        return binds, {name for name in written - binds if not is_scalar(namespace[name])}

    def _has_shown(self) -> bool:
        return id(notebook.namespace.get("_")) != self._shown_before or "output" in self._effects.kinds

    def _is_for_an_effect(self) -> bool:
        """Whether its bare calls are edits. One that shows something is a look, unless it answers as an edit does."""
        if not self.statement.bare_call or len(self._scopes) > 1 or not self._has_shown():
            return True
        shown, receiver = notebook.namespace.get("_"), root_name(self.statement.bare_call)
        is_a_count = type(shown) is int and any(seen.has_compiled_state for seen in recorder.seen([receiver]))
        return "output" not in self._effects.kinds and (is_a_count or shown is notebook.namespace.get(receiver))

    def _receiver_of_a_count(self) -> set[str]:
        """Recognize `added = tokenizer.add_tokens(words)`: compiled code that answers a collection with a number."""
        match self.statement.node:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(ast.Name(receiver)), [given])):
                is_compiled = any(seen.has_compiled_state for seen in recorder.seen([receiver]))
                if is_compiled and type(notebook.namespace.get(name)) is int:
                    value = self._scopes[0].value(given)
                    if isinstance(given, (ast.List, ast.ListComp)) or is_a(value, list):
                        return {receiver}
        return set()

    def _parts_changed(self, in_text: edits.Edits) -> set[int]:
        """Return the parts of values that these edits may have changed unseen."""
        # A batch is no part of its loader.
        doubted = [name for name in in_text.doubted if _LOADER not in _lineage_of(name) and is_changeable(name)]
        parts = in_text.objects.union(*(seen.blind | seen.unexplored for seen in recorder.seen(doubted)))
        return parts.union(*(seen.unexplored - seen.marks.keys() for seen in recorder.seen(in_text.spelled)))

    def _survey_after(self, binds: set[str], unsure: set[str]) -> set[int]:
        """Look at the values again, and return the parts that have changed."""
        taken_from = recorder.seen(edits.sources(self.statement.node))
        for name in binds:
            recorder.surveys.pop(name, None)
        recorder.just_seen = self._names | binds | unsure
        changed = recorder.look_again(recorder.just_seen)
        # A new value may hold parts of an older one that neither survey reaches.
        for name in binds & recorder.surveys.keys():
            new = recorder.surveys[name]
            if self._calls and _is_numbers(name):
                continue
            for source in taken_from:
                new.unexplored |= source.unexplored
                if new.weights:
                    new.weights |= source.weights
        for name in (binds | self._edits.spelled) & recorder.surveys.keys():
            if recorder.surveys[name].unexplored and is_a(notebook.namespace[name], (list, tuple, dict)):
                whole = filter(is_changeable, edits.used_whole(self.statement.node))
                recorder.surveys[name].given.update(id(notebook.namespace[other]) for other in whole)
        return changed

    def _flaw_in_running(self, binds: set[str]) -> Flaw | None:
        seen, surveys = self._effects, recorder.seen(self._names | binds)
        if self._calls:
            texts = [*_paths_among(map(notebook.namespace.get, self._names)), *self._uses.words]
            seen.add_named_files([text for text in texts if "." in text][:_MOST_NAMED_FILES])
        called = {last_name(call) for call, _ in self._calls}
        is_fitted = called & {"fit", "step"} or any(
            scope.dotted(call).endswith("Trainer.train") for call, scope in self._calls
        )
        results = recorder.seen(binds | self._edits.spelled | self._edits.doubted)
        causes = {
            flaws.TRAINS: "backward" in called or (is_fitted and any(each.weights for each in surveys)),
            "downloads": seen.has_downloaded,
            harm.WRITES: seen.has_written,
            harm.RUNS_A_PROGRAM: seen.has_run_a_program,
            flaws.PLOTS: self._draws or "picture" in seen.kinds or _open_figures() - self._figures,
            self._harm: self._harm,
            "goes through a set of strings, whose order differs in each process": self._has_set_of_strings
            or (self._has_unseen_set and any(each.has_text for each in results)),
        }
        for cause, holds in causes.items():
            if holds:
                return flaws.because(self.statement, cause)
        if "temporary" in seen.kinds and called & {"mkdtemp", "TemporaryDirectory"}:
            self._unrepeatable = "tempfile.mkdtemp"
        if "default_rng" in called and any(each.has_unseeded_generator for each in recorder.seen(binds)):
            self._unrepeatable = "numpy.random.default_rng"
        if self._unrepeatable:
            return flaws.differs_each_time(self.statement, self._unrepeatable)
        return self._flaw_in_reading(binds)

    def _flaw_in_reading(self, binds: set[str]) -> Flaw | None:
        relative = [path for path in self._effects.inputs if not os.path.isabs(path)]
        if relative and not os.path.samefile(os.curdir, notebook.folder):
            fix = f"give its whole path, {os.path.abspath(relative[0])!r}"
            return flaws.because(self.statement, f"reads {relative[0]} after a change of folder", fix)
        for cls in (code for code in self._code_in(binds) if is_a(code, type) and self._effects.inputs):
            name = introspect.short_name(cls)
            if id(cls) not in self._older_code and notebook.namespace.get(name) is cls and name not in binds:
                self._names.add(name)  # It was unpickled, which needs its class.
                if introspect.module_name(cls) == "__main__":
                    fix = f"put %%worker_safe above the cell that defines {name}, run it, and save the object again"
                    return flaws.because(self.statement, f"loads a {name}, which was saved as the notebook's", fix)
        return None

    def _describe(self, step: Step) -> None:
        """Fill in what the planner needs to place a step."""
        results = recorder.seen(step.binds)
        step.inputs = {os.path.abspath(path): stamp for path, stamp in self._effects.inputs.items() if stamp}
        step.reads_input = "read" in self._effects.kinds or not self._words.isdisjoint(("environ", "getenv"))
        has_loop = any(isinstance(part, (ast.For, ast.While)) for scope in self._scopes[1:] for part in scope.parts)
        is_large = any(seen.blind or seen.unexplored for seen in results) or any(map(_gives_samples, step.binds))
        step.makes_data = bool(self._calls) and (has_loop or is_large)
        step.variables = frozenset(filter(str.isidentifier, self._words & recorder.variables_set))
        made = lambdas.made_by(self.statement, self._code_in(set(step.binds | step.edits)), self._older_code)
        step.lambdas = {node: weakref.ref(function) for node, function in made.items()}

    def _add_draws(self, step: Step) -> None:
        """Record the shared random generators as names that the step reads, binds or changes."""
        moved = self._streams.moved()
        if self.statement.kind == "import":
            # The names are right whatever was drawn. A later draw is not, since a sidecar makes its imports first.
            for stream in moved:
                history.add(
                    Step(self.statement, edits=frozenset([stream]), flaw=flaws.unseeded(self.statement, stream))
                )
            return
        seeded = chance.seeded_in(self._scopes) | set(filter(chance.is_freshly_seeded, moved))
        for stream in sorted(moved - seeded):
            if stream in history.made_by and not flaw_of(earlier := history.to_read(stream)):
                step.reads[stream] = earlier
                continue
            if not (stream == "<torch>" and self._reads_a_loader_in_order()):
                step.flaw = step.flaw or flaws.unseeded(self.statement, stream)
            step.idle_streams |= {stream}
            moved.remove(stream)
        step.binds |= seeded
        step.edits |= moved

    def _reads_a_loader_in_order(self) -> bool:
        """Whether its only draws gave seeds to loaders in which nothing seems to use them."""
        classes = {name for seen in recorder.seen(self._names) for name in seen.classes}
        options = [(k.arg, scope.value(k.value)) for call, scope in self._calls for k in call.keywords]
        is_shuffled = any(name in ("shuffle", "sampler") and value is not False for name, value in options)
        if is_shuffled or any(map(_SOUNDS_RANDOM.search, classes | self._words)):
            return False
        return (_LOADER in classes or "DataLoader" in self._words) and self._streams.has_only_seeded_loaders()

    def _note_replacement(self, step: Step) -> None:
        """Recognize `cfg.size = 4`, which does not depend on the assignments just before it."""
        match self.statement.node:
            case ast.Assign([ast.Attribute(owner) | ast.Subscript(owner, ast.Constant()) as target], value):
                is_plain = id(self._scopes[0].value(owner)) in self._stores.objects and len(self._scopes) == 1
                read = {part.id for part in ast.walk(value) if isinstance(part, ast.Name)}
                name = root_name(target)
                is_alone = all(each.isidentifier() for each in step.edits) and not step.binds and not self._calls
                has_few_steps = name in step.reads and len(history.made_by[name]) <= MANY_STEPS
                if is_plain and is_alone and has_few_steps and not read & step.edits and step.edits == {name}:
                    step.replaces = ast.unparse(target)
                    step.reads[name] = before_replacements(step.reads[name], step.replaces)


def _paths_among(values: Any) -> list[str]:
    return [
        os.fspath(value)
        for value in values
        if introspect.is_exactly(value, str, pathlib.PosixPath, pathlib.WindowsPath)
    ]


def _lineage_of(name: str) -> list[str]:
    return kinds.lineage(type(notebook.namespace.get(name)))


def _is_numbers(name: str) -> bool:
    return introspect.package_name(notebook.namespace.get(name)) in (
        "numpy",
        "pandas",
    ) or "torch.Tensor" in _lineage_of(name)


def _gives_samples(name: str) -> bool:
    """Whether a name holds a loader, or a dataset of any kind."""
    method = introspect.class_attribute(type(notebook.namespace.get(name)), "__getitem__")
    return origins.is_users_code(method) or any(each.endswith(("Dataset", "DataLoader")) for each in _lineage_of(name))


def _is_an_iterator(value: object) -> bool:
    """Whether it keeps a position that no survey shows. The user's own iterators keep theirs in attributes."""
    method = introspect.class_attribute(type(value), "__next__")
    return method is not introspect.MISSING and not origins.is_users_code(method)


def _open_figures() -> set[int]:
    return set(getattr(sys.modules.get("matplotlib.pyplot"), "get_fignums", list)())
