"""Watch each top-level statement as it runs, and add what it did to the history.

The text alone misses too much: `configure(cfg)` changes `cfg`, and `steps.append(x)` changes every pipeline
that holds `steps`. So the values that a statement can reach are surveyed before and after it. A name counts
as changed if any object inside its value has. Where a survey cannot see everything, the text decides, and
errs towards keeping a statement: one too many makes a file longer, and one too few makes it wrong.
"""

from __future__ import annotations

import ast
import dataclasses
import os
import pathlib
import sys
import types
import weakref
from collections import deque
from collections.abc import Iterable
from typing import Any

from nbsafe import introspect, modules, origins
from nbsafe.graph import kinds
from nbsafe.history import effects, flaws, lambdas, statements
from nbsafe.history.imports import Import, imports_in
from nbsafe.history.recorder import IPYTHONS_NAME, recorder
from nbsafe.history.statements import Statement, root_name, running_nodes
from nbsafe.history.steps import Flaw, Step, flaw_of, history
from nbsafe.history.survey import survey
from nbsafe.introspect import code_names, instance_dict, is_a, is_scalar
from nbsafe.origins import notebook

_IMPORT_PATH = "<sys.path>"
# What a cell sets in these is about the notebook's own process.
_NO_SETTINGS = frozenset({"sys", "os", "warnings", "logging", "matplotlib", "IPython", "nbsafe", "multiprocessing"})
_MOST_NAMED_FILES = 24
_HOMES_OF_DATA = frozenset({"builtins", "collections", "numpy", "pandas"})


def is_changeable(name: str) -> bool:
    value = notebook.namespace.get(name)
    return not is_scalar(value) and not kinds.is_a_value(value) and not _library_of(name)


def _library_of(name: str) -> str:
    """The package of the module, or of the imported function or class, that a name stands for."""
    value = notebook.namespace.get(name)
    if is_a(value, types.ModuleType):
        return str(instance_dict(value).get("__name__")).partition(".")[0]
    is_imported = introspect.is_definition(value) and not origins.is_notebook_code(value)
    return introspect.package_name(value) if is_imported else ""


class Run:
    """One statement, from just before it runs until just after."""

    def __init__(self, statement: Statement) -> None:
        self.statement, node = statement, statement.node
        self.code = statements.compiled(node)
        is_lazy = sys.version_info >= (3, 14) or any(entry.name == "annotations" for entry in history.futures)
        self.uses = statements.uses_of(node, self.code, lazy_annotations=is_lazy)
        self.parts = list(running_nodes(node))
        targets = [
            p for p in self.parts if isinstance(p, (ast.Attribute, ast.Subscript)) and not isinstance(p.ctx, ast.Load)
        ]
        self.stored = set(map(root_name, targets)) & self.uses.at_once
        self.bare_calls = [p.value for p in self.parts if isinstance(p, ast.Expr) and isinstance(p.value, ast.Call)]
        self.receivers = {root_name(call) for call in self.bare_calls if isinstance(call.func, ast.Attribute)}
        self.names, self.words = set(self.uses.at_once), set(code_names(self.code).words)
        # The code that is sure to be called, as far as names can tell.
        self.called = [self.code]

    def begin(self) -> None:
        computes = (ast.Call, ast.Attribute, ast.Subscript, ast.BinOp, ast.For, ast.comprehension, ast.With)
        is_decorated = any(getattr(part, "decorator_list", None) for part in self.parts)
        if is_decorated or (any(isinstance(part, computes) for part in self.parts) and not self._only_defines()):
            self._follow_calls()
        else:
            recorder.note_unseen_changes(self.statement, self.names)
        self._known = {key for name in self.names & recorder.surveys.keys() for key in recorder.surveys[name].marks}
        self._streams, self._settings = effects.stream_states(), self._library_settings()
        self._path, self._environment = list(sys.path), dict(instance_dict(os.environ)["_data"])
        self._figures, self._watch = _open_figures(), effects.watching()
        self.effects = self._watch.__enter__()

    def _only_defines(self) -> bool:
        return self.statement.kind == "definition" and not any(isinstance(part, ast.Call) for part in self.parts)

    def _follow_calls(self) -> None:
        """Add the globals of the notebook's code that the statement may call."""
        looked: set[str] = set()
        classes: list[type] = []
        # A lambda in the statement may be called at once, as a sort key is.
        self.names |= self.uses.later & notebook.namespace.keys() if self.statement.kind != "definition" else set()
        functions: dict[types.FunctionType, None] = {}
        while new := self.names - looked:
            looked |= new
            code: list[Any] = []
            recorder.note_unseen_changes(self.statement, new, code)
            classes += [found for found in code if is_a(found, type)]
            methods = {method for cls in classes for method in introspect.methods(cls)}
            free = [found for found in code if not is_a(found, type) and found not in methods]
            while more := [f for f in (*free, *self._methods_named(classes)) if f not in functions]:
                for function in more:
                    functions[function] = None
                    names = code_names(function.__code__)
                    self.names.update(names.global_reads if origins.is_notebook_code(function) else ())
                    self.words |= names.words
                    is_sure = not function.__name__.startswith("__") or "init" in function.__name__
                    self.called += introspect.code_objects(function.__code__) if is_sure else ()

    def _methods_named(self, classes: list[type]) -> list[types.FunctionType]:
        """Those that the code names, and those that Python or a library's base class calls."""
        return [
            method
            for cls in classes
            for name, member in introspect.class_dict(cls).items()
            if name.startswith("__") or name in self.words or _is_inherited(cls, name)
            for method in introspect.functions_in(member)
        ]

    def _library_settings(self) -> dict[str, object]:
        """For a statement that is nothing but a call into a library: what that call could set."""
        node = self.statement.node
        package = _library_of(root_name(node.value)) if isinstance(node, ast.Expr) and self.bare_calls else ""
        if not package or package in _NO_SETTINGS or "__main__" in package:
            return {}
        callee = effects.resolve(notebook.namespace, ast.unparse(self.bare_calls[0].func).split("."))
        held = [callee.__self__] if type(callee) is types.MethodType else []
        functions = introspect.functions_in(callee)
        for depth in range(2):
            values = [f.__globals__.get(name) for f in functions for name in f.__code__.co_names]
            held += [value for value in values if not introspect.is_definition(value)]
            functions = [value for value in values if type(value) is types.FunctionType][: 16 * (1 - depth)]
        scalars = list(filter(is_scalar, held))
        return {package: (recorder.native_settings(), scalars, [list(survey(value).marks.values()) for value in held])}

    def _calls_native_code(self) -> bool:
        if not self._settings or not self._settings.keys().isdisjoint((*sys.stdlib_module_names, "torch", "numpy")):
            return False
        callee = effects.resolve(notebook.namespace, ast.unparse(self.bare_calls[0].func).split("."))
        return (
            callable(callee)
            and not introspect.functions_in(callee)
            and not is_a(callee, type)
            and not instance_dict(callee).get("__wrapped__")
        )

    def finish(self, *, has_failed: bool) -> list[Step]:
        self._watch.__exit__(None, None, None)
        node, namespace = self.statement.node, notebook.namespace
        self.has_shown_a_value = id(namespace.get("_")) != recorder.bindings.get("_", id(None))
        rebound = recorder.rebound()
        written = set() if has_failed else set(self.statement.names) & namespace.keys()
        binds = rebound | (written if statements.is_simple(node) else set())
        if isinstance(node, ast.AugAssign):
            binds = rebound
        # A branch or a loop may have bound a name to an object at the same address, or not have run at all.
        kept = {name for name in written - binds if not is_scalar(namespace[name]) or isinstance(node, ast.AugAssign)}
        code: list[Any] = []
        for name in binds:
            recorder.surveys.pop(name, None)
        edits, changed = recorder.look_again(self.names | binds | kept, code)
        unsure = {name for name in self.receivers & recorder.surveys.keys() if not recorder.surveys[name].is_whole}
        unsure |= self._edited_beyond_a_sample() - binds
        flaw = flaws.of_text(self.statement, self.uses.at_once)
        flaw = flaws.failed(self.statement) if has_failed else flaw or self._flaw_in_running(binds, changed)
        # Looking at a sample may fill a cache, and showing it must not spoil the dataset.
        self.merely_read = edits - binds - self._acted_on() | unsure - edits
        edits = edits - self.merely_read if flaw else edits | unsure
        edits |= kept | set(filter(is_changeable, self.stored))
        # Whatever is done with a file or an iterator may move it on, which no survey shows.
        edits |= {name for name in self.uses.at_once - binds if _is_an_iterator(namespace.get(name))}
        step = Step(
            self.statement, frozenset(binds), frozenset(edits), frozenset(self.stored | self.receivers), flaw=flaw
        )
        step.reads = self.versions(self.names | kept)
        step.reads_input = "read" in self.effects.kinds or not self.words.isdisjoint(("environ", "getenv"))
        step.variables = frozenset(self.words & recorder.variables_set)
        step.lambdas = {at: weakref.ref(f) for at, f in lambdas.made_by(self.statement, code, self._known).items()}
        self._add_state_outside_names(step)
        added = self.add_steps(step)
        for name in binds - namespace.keys():
            del history.made_by[name]
        return added

    def _edited_beyond_a_sample(self) -> set[str]:
        """The data that is too large to survey, if the statement's text says that it may change an item."""
        large = {n for n in self.uses.at_once & recorder.surveys.keys() if not recorder.surveys[n].is_whole}
        data = {name for name in large if introspect.package_name(notebook.namespace.get(name)) in _HOMES_OF_DATA}
        called = [step for call in self.bare_calls for step in history.made_by.get(root_name(call), [])[:1]]
        nodes = [self.statement.node, *(step.statement.node for step in called if step.is_definition)]
        return data if data and any(map(statements.stores_into_what_it_is_given, nodes)) else set()

    def _acted_on(self) -> set[str]:
        """The names that the statement does more with than index, call, measure or iterate."""
        harmless: set[ast.AST] = set()
        for part in self.parts:
            match part:
                case ast.Call(ast.Name("len" | "iter" | "print" | "list" | "enumerate" | "tqdm"), arguments):
                    harmless.update(arguments)
                case (
                    ast.Subscript(seen, ctx=ast.Load())
                    | ast.For(iter=seen)
                    | ast.comprehension(iter=seen)
                    | ast.Call(seen)
                ):
                    harmless.add(seen)
        named = {part.id for part in self.parts if isinstance(part, ast.Name) and part not in harmless}
        handed = {
            key
            for name in (named | (self.names - self.uses.at_once)) & recorder.surveys.keys()
            for key in recorder.surveys[name].marks
        }
        return {name for name, seen in recorder.surveys.items() if not handed.isdisjoint(seen.marks)}

    def _flaw_in_running(self, binds: set[str], changed: set[int]) -> Flaw | None:
        values = [notebook.namespace.get(name) for name in self.names]
        texts = [os.fspath(v) for v in values if introspect.is_exactly(v, str, pathlib.PosixPath, pathlib.WindowsPath)]  # type: ignore[arg-type]
        if len(self.called) > 1 or any(isinstance(part, ast.Call) for part in self.parts):
            self.effects.add_named_files([text for text in (*texts, *self.words) if "." in text][:_MOST_NAMED_FILES])
        surveys = [recorder.surveys[name] for name in (self.names | binds) & recorder.surveys.keys()]
        if any(key in changed or key not in self._known for seen in surveys for key in seen.trained):
            return flaws.trains(self.statement)
        if _open_figures() - self._figures:
            self.effects.kinds.add("picture")
        if flaw := flaws.of_effects(self.statement, self.effects):
            return flaw
        if function := effects.calls_in(self.called)[1]:
            return flaws.differs_each_time(self.statement, function)
        if (
            any(recorder.surveys[name].has_unseeded_generator for name in binds & recorder.surveys.keys())
            and "default_rng" in self.words
        ):
            return flaws.differs_each_time(self.statement, "numpy.random.default_rng")
        sources = flaws.sets_gone_through(self.statement.node)
        sources += [argument for call in self.bare_calls if _keeps_order(call) for argument in call.args]
        if any(self._may_be_set_of_strings(source, binds | self.receivers) for source in sources):
            return flaws.set_order(self.statement)
        return None

    def _may_be_set_of_strings(self, source: ast.expr, binds: set[str]) -> bool:
        is_combined = isinstance(source, ast.BinOp)
        while isinstance(source, ast.BinOp):
            source = source.left
        makers = ("set", "frozenset", "keys") if is_combined else ("set", "frozenset")
        is_spelled = isinstance(source, (ast.Set, ast.SetComp)) or (
            isinstance(source, ast.Call) and statements.last_name(source) in makers
        )
        live = notebook.namespace.get(getattr(source, "id", ""))
        # A set that has no name is gone by now, so what was made from it has to tell whether it held strings.
        samples = (
            [notebook.namespace.get(name) for name in binds]
            if is_spelled
            else [live] * introspect.is_exactly(live, set, frozenset)
        )
        return any(map(kinds.starts_with_text, samples))

    def _add_state_outside_names(self, step: Step) -> None:
        """The random generators, the import path, the environment and libraries' settings."""
        moved = {name for name, state in effects.stream_states().items() if self._streams.get(name, state) != state}
        # numpy imports its generator only when a statement first names it.
        moved |= {"<numpy>"} if "<numpy>" not in self._streams and effects.has_numpy_drawn() else set()
        seeds = effects.calls_in(self.called)[0] if self.bare_calls or moved else set()
        if self.statement.kind == "import":
            # The names are right whatever was drawn. A later draw is not, since a sidecar makes its imports first.
            for stream in moved:
                history.add(
                    Step(self.statement, edits=frozenset([stream]), flaw=flaws.unseeded(self.statement, stream))
                )
            moved = set()
        seeded = (seeds & effects.stream_states().keys()) | set(filter(effects.is_freshly_seeded, moved))
        for stream in sorted(moved - seeded):
            step.reads[stream] = history.made_by.get(stream, [])
            if not step.reads[stream] or flaw_of(step.reads[stream]):
                step.flaw = step.flaw or flaws.unseeded(self.statement, stream)
        step.binds |= seeded
        step.edits |= moved
        now = instance_dict(os.environ)["_data"]
        recorder.variables_set.update(os.fsdecode(name) for name, _ in now.items() - self._environment.items())
        if step.flaw or flaw_of(step.needs) or moved or seeded or self.statement.kind == "import":
            return
        if added := {entry for entry in sys.path if entry not in self._path and type(entry) is str and entry}:
            recorder.folders_added.update(os.path.abspath(entry) + os.sep for entry in added)
            step.edits |= {_IMPORT_PATH}
        packages = set(map(_library_of, self.stored)) | {
            p for p, state in self._library_settings().items() if state != self._settings.get(p, state)
        }
        if not (packages or step.edits or step.reads_input or self.has_shown_a_value) and self._calls_native_code():
            packages = set(self._settings)
            path = ast.unparse(self.bare_calls[0].func)
            # The methods of a list or a dict are compiled too, but a library's snapshot sees what they do.
            if not is_a(effects.resolve(notebook.namespace, path.split(".")[:-1]), (list, dict, set, deque)):
                recorder.hidden_settings[path] = min(packages), self.statement
        step.edits |= {f"<settings of {package}>" for package in packages - _NO_SETTINGS - {""}}

    def versions(self, names: Iterable[str]) -> dict[str, list[Step]]:
        """The steps behind these names, and behind the settings of the libraries among them."""
        wanted = [*names, *settings_behind(names)]
        found = {name: history.made_by[name] for name in wanted if name in history.made_by}
        for name in self.uses.at_once - found.keys():
            is_new = name in self.statement.names and not IPYTHONS_NAME.fullmatch(name)
            if origins.hides_builtin(name) and not is_new and name != "get_ipython":
                found[name] = [Step(self.statement, flaw=flaws.no_source(name))]
        return found

    def add_steps(self, step: Step) -> list[Step]:
        node = self.statement.node
        step.later, step.annotated = self.uses.later, self.uses.annotated
        step.omitted = tuple(filter(statements.only_shows, statements.inner_statements(node)))
        steps = [step]
        if isinstance(node, (ast.Import, ast.ImportFrom)) and not step.flaw:
            steps = list(self._imports(step))
        elif step.flaw or flaw_of(step.needs):
            steps += self._what_survives(step)
        for each in steps:
            history.add(each)
        return steps

    def _imports(self, step: Step) -> Iterable[Step]:
        for entry in imports_in(self.statement.node):
            if entry.module == "__future__":
                history.futures.add(entry)
                continue
            starred = step.binds or {
                n for n in notebook.namespace if Import(entry.module, n, n).value() is notebook.namespace[n]
            }
            for each in [Import(entry.module, name, name) for name in starred] if entry.name == "*" else [entry]:
                earlier = [other.imported for other in history.made_by.get(each.name, [])]
                # `import a.b` and `import a.c` are both needed.
                adds = earlier and all(
                    other and not other.attribute and not other.is_renamed for other in (*earlier, each)
                )
                yield _import_step(step, each, is_edit=bool(adds))

    def _what_survives(self, step: Step) -> list[Step]:
        """Of a statement that cannot be repeated: the modules that it imported, and what an `if` or `try` defined."""
        node, survivors = self.statement.node, []
        if statements.blocks(node) and self.statement.kind != "other" and step.flaw != flaws.failed(self.statement):
            omitted = tuple(filter(statements.is_side_effect, statements.leaves(node)))
            rest = Run(dataclasses.replace(self.statement, node=statements.without(node, omitted)))
            lost = {name for leaf in omitted for name in statements.bound_names(leaf)}
            if omitted and not lost & rest.uses.at_once:
                binds = step.binds.intersection(statements.bound_names(rest.statement.node)) - lost
                survivors.append(
                    Step(
                        self.statement,
                        binds,
                        reads=rest.versions(rest.uses.at_once),
                        later=rest.uses.later,
                        omitted=omitted,
                    )
                )
        for name in step.binds.difference(*(other.binds for other in survivors)):
            held = instance_dict(notebook.namespace.get(name))
            if is_a(notebook.namespace.get(name), types.ModuleType) and held.get("__spec__"):
                survivors.append(_import_step(step, Import(held["__name__"], "", name), is_edit=False))
        return survivors


def _keeps_order(call: ast.Call) -> bool:
    """Whether it adds its argument's items to a list or a dict, in the order in which they come."""
    match call.func:
        case ast.Attribute(ast.Name(receiver), "update" | "extend"):
            return is_a(notebook.namespace.get(receiver), (list, dict))
    return False


def _import_step(whole: Step, entry: Import, *, is_edit: bool) -> Step:
    name = frozenset([entry.name])
    step = Step(whole.statement, frozenset() if is_edit else name, name, imported=entry)
    if modules.file_of(sys.modules.get(entry.module)).startswith(tuple(recorder.folders_added)):
        step.reads[_IMPORT_PATH] = history.made_by[_IMPORT_PATH]
    return step


def _is_an_iterator(value: object) -> bool:
    """The user's own keep their position in attributes, which a survey does show."""
    method = introspect.class_attribute(type(value), "__next__")
    return method is not introspect.MISSING and not origins.is_users_code(method)


def _open_figures() -> set[int]:
    pyplot = sys.modules.get("matplotlib.pyplot")
    return set(pyplot.get_fignums()) if hasattr(pyplot, "get_fignums") and pyplot else set()


def _is_inherited(cls: type, name: str) -> bool:
    return any(
        name in introspect.class_dict(base) for base in introspect.mro(cls) if not origins.is_notebook_code(base)
    )


def settings_behind(names: Iterable[str]) -> set[str]:
    return {f"<settings of {_library_of(name)}>" for name in names} & history.made_by.keys()
