"""The sidecars of this kernel, and the stand-in modules through which pickle finds the kernel's own objects."""

from __future__ import annotations

import contextlib
import importlib
import importlib.machinery
import importlib.util
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nbsafe import introspect, origins
from nbsafe.introspect import MISSING, class_dict, instance_dict, is_a
from nbsafe.modules import SIDECAR_PACKAGE, stamp_of
from nbsafe.origins import notebook
from nbsafe.sidecar import fidelity, store
from nbsafe.sidecar.planning import Plan
from nbsafe.sidecar.statements import Statement, leaves, same_literal
from nbsafe.sidecar.text import Text

sidecars: dict[str, Sidecar] = {}
# Told of each new stand-in, so that other libraries go on sending its code by value.
observers: list[Callable[[types.ModuleType], None]] = []
_owners: dict[int, tuple[Sidecar, str]] = {}


class Sidecar:
    def __init__(self, name: str, path: Path, plan: Plan, text: Text) -> None:
        self.name, self.path, self.plan, self.text = name, path, plan, text
        self.definitions: dict[str, Any] = {}
        self._snapshots: dict[str, fidelity.Snapshot] = {}
        self._borrowed = {what: sidecars[module] for what, module in plan.borrowed.items()}
        # These read the notebook's namespace by a computed name, or differ from one process to the next.
        is_dynamic = plan.writes_globals or bool(plan.builtins & {"globals", "eval", "exec", "hash"})
        self._is_repeatable = not is_dynamic and all(
            fidelity.is_repeatable(s.node) for s in plan.statements if s.kind != "constant"
        )
        self._file_status = stamp_of(self.path)
        self.stand_in = self._make_stand_in()
        if earlier := sidecars.get(name):
            earlier._give_way(self)
        sidecars[name] = self
        sys.modules[name] = self.stand_in
        notebook.sidecar_modules.add(name)
        notebook.sidecar_lines[str(path)] = text.origins
        for observe in observers:
            observe(self.stand_in)

    @property
    def is_named(self) -> bool:
        return not self.name.startswith(SIDECAR_PACKAGE + ".")

    def adopt(self, statement: Statement, *, is_new: bool) -> None:
        """Make what a statement defined belong to this module."""
        for name in statement.names:
            made = notebook.namespace.get(name, MISSING)
            if made is not MISSING:
                setattr(self.stand_in, name, made)
            if not is_new and not fidelity.is_as_written(statement.node, made):
                self._is_repeatable = False
            # A named file copies its helpers, which stay with the sidecar that others import them from.
            stays = self.is_named and not is_new and id(made) in _owners
            if stays or not _claims_notebook(made):
                continue
            if type(made) is types.FunctionType and made.__name__ == "<lambda>":
                made.__qualname__ = name
            if instance_dict(made).get("__qualname__", getattr(made, "__qualname__", name)) != name:
                continue  # a decorator's wrapper or a second name, which pickle would not find under this one
            _set_module(made, self.name)
            self._point_at_file(made, statement)
            self.definitions[name] = made
            self._snapshots[name] = fidelity.Snapshot(made)
            _owners[id(made)] = self, name

    def difference(self) -> str | None:
        """Why importing the file would not give what the kernel has, or None if it would."""
        namespace, plan = notebook.namespace, self.plan
        if plan.lacks:
            return f"it lacks {', '.join(sorted(plan.lacks))}"
        if not self._file_is_intact():
            return "its file was changed or deleted"
        expected = {entry.name: entry.value() for entry in plan.imports if entry.module != "__future__"}
        expected |= {name: self.definitions.get(name) for statement in plan.definitions for name in statement.names}
        expected |= {name: lender.definitions.get(name) for name, lender in self._borrowed.items()}
        changed = [name for name, value in expected.items() if namespace.get(name, MISSING) is not value]
        changed += filter(origins.hides_builtin, plan.builtins)
        changed += [name for name, value in plan.constants.items() if not same_literal(namespace.get(name), value)]
        changed += [name for name, then in self._snapshots.items() if not then.matches(self.definitions[name])]
        if changed:
            return f"{min(changed)} has changed since it was written"
        return next(filter(None, (lender.difference() for lender in self._borrowed.values())), None)

    def is_faithful(self) -> bool:
        """Whether workers may import this sidecar in place of getting its code by value."""
        return (
            sidecars.get(self.name) is self
            and self._is_repeatable
            and all(lender.is_faithful() for lender in self._borrowed.values())
            and self.difference() is None
        )

    def with_lenders(self) -> list[Sidecar]:
        return [*(sidecar for lender in self._borrowed.values() for sidecar in lender.with_lenders()), self]

    def restore_file(self) -> None:
        """Write the file again if it was deleted under the live kernel."""
        if not self.is_named and not self.path.exists():
            with contextlib.suppress(store.SidecarError):
                store.write_unnamed(self.text.source)

    def _file_is_intact(self) -> bool:
        status = stamp_of(self.path)
        return status is not None and (status == self._file_status or store.read(self.path) == self.text.source)

    def _make_stand_in(self) -> types.ModuleType:
        spec = importlib.util.spec_from_file_location(self.name, self.path)
        assert spec is not None
        module = importlib.util.module_from_spec(spec)
        if not self.is_named:
            setattr(importlib.import_module(SIDECAR_PACKAGE), self.name.partition(".")[2], module)
        # typing.get_type_hints and dataclasses look names up in the module's own dict.
        names = {entry.name for entry in self.plan.imports} | self.plan.constants.keys() | self.plan.borrowed.keys()
        vars(module).update({name: notebook.namespace[name] for name in names if name in notebook.namespace})
        return module

    def share_names(self, names: set[str]) -> None:
        """Add the notebook's code and modules of these names to the stand-in, for annotations that use them."""
        for name in names - self.definitions.keys():
            value = notebook.namespace.get(name, MISSING)
            if is_a(value, (type, types.ModuleType)) or introspect.package_name(value) in ("typing", "types"):
                setattr(self.stand_in, name, value)

    def _point_at_file(self, made: Any, statement: Statement) -> None:
        """From Python 3.13, `inspect.getsource` finds a class by this line of its module's file."""
        if sys.version_info >= (3, 13) and is_a(made, type):
            lines = [leaf for leaf in leaves(statement.node) if getattr(leaf, "name", None) == made.__name__]
            wanted = [(statement.cell.number, Statement(statement.cell, n, "other", ()).first_line) for n in lines]
            for line, origin in self.text.origins.items():
                if origin in wanted:
                    type.__setattr__(made, "__firstlineno__", line)
                    break

    def _give_way(self, successor: Sidecar) -> None:
        """Hand the module's name over, and leave this run's objects a name under which they still pickle."""
        name: str = "__main__"
        if successor.text.source == self.text.source:
            name = _EarlierRun(self.name)
            sys.modules[name] = self.stand_in
            for observe in observers:
                observe(types.ModuleType(name))
        for made in self.definitions.values():
            if owner_of(made) is self:
                _set_module(made, name)
                del _owners[id(made)]


class _EarlierRun(str):
    """A module's name that leads to another entry of `sys.modules` than the equal plain string does.

    A cell that is run again unchanged makes a second class with the same module and name, and pickle refuses
    a class that its name does not lead back to. Under this name it finds the first run's stand-in, and it
    writes the plain name, which is right for both.
    """

    __slots__ = ()

    def __hash__(self) -> int:
        return object.__hash__(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return str, ("".join(self),)


def owner_of(definition: object) -> Sidecar | None:
    found = _owners.get(id(definition))
    return found[0] if found else None


def locate(definition: object) -> tuple[Sidecar, str] | None:
    """The sidecar and the dotted name under which a worker can import this function or class."""
    if id(definition) in _owners:
        return _owners[id(definition)]
    sidecar = sidecars.get(introspect.module_name(definition))
    if sidecar is None:
        return None
    first, *rest = introspect.qualified_name(definition).split(".")
    found = sidecar.definitions.get(first)
    for part in rest:
        member = class_dict(found).get(part) if is_a(found, type) else None  # type: ignore[arg-type]
        found = member.__func__ if type(member) is staticmethod else member
    return (sidecar, introspect.qualified_name(definition)) if found is definition else None


def _claims_notebook(made: object) -> bool:
    if introspect.is_definition(made):
        return introspect.module_name(made) == "__main__" or origins.is_notebook_code(made)
    claimed = instance_dict(made).get("__module__")  # such as an lru_cache or a TypeVar
    return is_a(claimed, str) and (claimed == "__main__" or str(claimed) in notebook.sidecar_modules)


def _set_module(made: Any, module: str) -> None:
    if not is_a(made, type):
        made.__module__ = module
        return
    first_line = class_dict(made).get("__firstlineno__")
    type.__setattr__(made, "__module__", module)
    if first_line is not None:  # assigning the module deletes it
        type.__setattr__(made, "__firstlineno__", first_line)
    prefix = made.__qualname__ + "."
    for member in list(class_dict(made).values()):
        for inner in [member] if is_a(member, type) else introspect.functions_in(member):
            if _claims_notebook(inner) and introspect.qualified_name(inner).startswith(prefix):
                _set_module(inner, module)
