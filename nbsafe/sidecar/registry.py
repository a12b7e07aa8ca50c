"""The sidecars of this kernel, and the stand-in modules through which pickle finds the kernel's own objects.

The kernel never runs a sidecar that it wrote. A marked class claims the sidecar as its module, and
`sys.modules` holds a stand-in of that name whose attributes are the notebook's own objects.
"""

from __future__ import annotations

import ast
import importlib
import importlib.machinery
import importlib.util
import re
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

from nbsafe.base import introspect, origins
from nbsafe.base.introspect import class_dict, instance_dict, is_a
from nbsafe.base.modules import SIDECAR_PACKAGE, stamp_of
from nbsafe.base.origins import notebook
from nbsafe.base.reporting import say
from nbsafe.sidecar import fidelity, store, supplies
from nbsafe.sidecar.linking import Program
from nbsafe.sidecar.planning import Plan
from nbsafe.sidecar.text import Text
from nbsafe.syntax.statements import first_line

sidecars: dict[str, Sidecar] = {}
# Told of each new stand-in, so that other libraries go on sending its code by value.
observers: list[Callable[[types.ModuleType], None]] = []
_owners: dict[int, tuple[Sidecar, str]] = {}
_TAKES_BY_VALUE = re.compile(r"^nbsafe|multiprocess|cloudpickle|dill|^inspect")


class Sidecar:
    """One sidecar of this kernel, which may not have been written yet."""

    def __init__(self, name: str, program: Program, plan: Plan, text: Text) -> None:
        self.name, self.plan, self.text = name, plan, text
        self.path = store.path_for(name)
        self.is_written = self.is_known_to_differ = False
        # The functions and classes that claim this module, by their names in it.
        self.definitions: dict[str, Any] = {}
        self._borrowed = {what: sidecars[module] for what, module in plan.borrowed.items()}
        self._diverged = program.diverged(plan.on_import.names)
        self._likeness = fidelity.Likeness(plan, self._diverged)
        # What its functions read from unmarked cells, and the id of each definition that its own cells made.
        self._supplied = {name: program.supplied[name].text for name in plan.read_later & program.supplied.keys()}
        self._made = {name: made for member in program.steps_of for name, made in member.definitions.items()}
        self._file_status: tuple[int, int] | None = None
        self._earlier = sidecars.get(name)
        self.stand_in = self._make_stand_in()
        sidecars[name], sys.modules[name] = self, self.stand_in
        notebook.sidecar_modules.add(name)
        for observe in observers:
            observe(self.stand_in)

    @property
    def is_named(self) -> bool:
        return not self.name.startswith(SIDECAR_PACKAGE + ".")

    def adopt(self) -> None:
        """Make the functions and classes in the file claim it. Those of unmarked cells stay where they are."""
        steps = self.plan.held
        candidates = {name: notebook.namespace.get(name) for name in steps if steps[name][0].is_definition}
        for name, made in (candidates | self.plan.functions).items():
            is_marked = name not in steps or steps[name][0].is_marked
            has_another_home = not is_marked and owner_of(made) not in (None, self._earlier)
            is_replaced = self._made.get(name, id(made)) != id(made)
            if name in self.plan.borrowed or not _claims_notebook(made) or has_another_home or is_replaced:
                continue
            if name in self.plan.functions:
                made.__qualname__ = name  # type: ignore[union-attr]
            if instance_dict(made).get("__qualname__", getattr(made, "__qualname__", name)) != name:
                continue  # It is a decorator's wrapper or a second name, which pickle would not find under this one.
            _set_module(made, self.name)
            self._point_at_file(made)
            self.definitions[name] = vars(self.stand_in)[name] = made
            _owners[id(made)] = self, name

    def write(self) -> None:
        """Write the file if that has not been done, or if an unnamed one has been deleted since."""
        if self.is_written and (self.is_named or self.path.exists()):
            return
        self.path = (
            store.write_named(self.name, self.text.source) if self.is_named else store.write_unnamed(self.text.source)
        )
        self.is_written, self._file_status = True, stamp_of(self.path)
        self.stand_in.__file__ = str(self.path)
        is_reformatted = store.read(self.path) != self.text.source
        notebook.sidecar_lines[str(self.path)] = {} if is_reformatted else self.text.origins
        if earlier := self._earlier:
            self._earlier = None
            earlier.release(earlier.definitions, is_in_the_file=earlier.text.source == self.text.source)

    def withdraw(self) -> None:
        """Give up a draft, so that its definitions are free for the next one."""
        self.release(self.definitions, is_in_the_file=False)
        if not self.is_written:
            del sidecars[self.name], sys.modules[self.name]
            if self._earlier:
                sidecars[self.name], sys.modules[self.name] = self._earlier, self._earlier.stand_in
                self._earlier.adopt()

    def release(self, names: Iterable[str], *, is_in_the_file: bool) -> None:
        """Leave definitions that the notebook has replaced a module name under which their instances still pickle."""
        leaving = {name: made for name in list(names) if owner_of(made := self.definitions[name]) is self}
        module = "__main__"
        if is_in_the_file and leaving:
            module = PrivateName(self.name)
            sys.modules[module] = earlier = types.ModuleType(module)
            vars(earlier).update(vars(self.stand_in), __name__=module, **leaving)
            for observe in observers:
                observe(earlier)
        for made in leaving.values():
            _set_module(made, module)
            del _owners[id(made)]

    def outdated_names(self) -> list[str]:
        """Return the definitions that the notebook has replaced, and the globals that it has changed, since."""
        replaced = [name for name, made in self._made.items() if id(notebook.namespace.get(name)) != made]
        now = {name: supplies.take(name) for name in self._supplied.keys() & self.plan.held.keys()}
        changed = [name for name, supply in now.items() if supply and supply.text != self._supplied[name]]
        return sorted({*replaced, *changed})

    def tell_if_outdated(self, name: str) -> None:
        """Say once that a class which is being saved would open with an earlier value of a global."""
        if not self.is_known_to_differ and (changed := self.plan.read_later.intersection(self.outdated_names())):
            self.is_known_to_differ = True
            say(
                f"{', '.join(sorted(changed))} changed after the cell that marks {name} ran, so a script that "
                f"opens a saved {name} gets the earlier value. Run that cell again, then build and save the object."
            )

    def difference(self) -> str | None:
        """Say why importing the file would not give what the kernel has. Return None if it would."""
        if lacks := self.plan.missing.keys() & self.plan.read_later:
            return f"it lacks {', '.join(sorted(lacks))}"
        status = stamp_of(self.path) if self.is_written else None
        is_touched = status != self._file_status
        if status is None or (
            is_touched and store.meaning_of(store.read(self.path)) != store.meaning_of(self.text.source)
        ):
            return "its file was changed or deleted"
        if changed := self._likeness.changed_names() or self.outdated_names() or [*self._diverged]:
            return f"{min(changed)} has changed since it was written"
        return next(filter(None, (lender.difference() for lender in self._borrowed.values())), None)

    def is_faithful(self) -> bool:
        """Whether workers may import this sidecar in place of getting its code by value."""
        return (
            sidecars.get(self.name) is self
            and self._likeness.is_repeatable
            and all(lender.is_faithful() for lender in self._borrowed.values())
            and self.difference() is None
        )

    @property
    def constants(self) -> list[str]:
        return self._likeness.constants

    def with_lenders(self) -> list[Sidecar]:
        return [*(sidecar for lender in self._borrowed.values() for sidecar in lender.with_lenders()), self]

    def _make_stand_in(self) -> types.ModuleType:
        module = _StandIn(self.name)
        spec = importlib.util.spec_from_file_location(self.name, self.path)
        vars(module).update(__spec__=spec, __file__=str(self.path), __loader__=spec and spec.loader)
        if not self.is_named:
            importlib.import_module(SIDECAR_PACKAGE)
        # typing.get_type_hints and dataclasses look names up in the module's own dict.
        sources = {step.statement.cell.source for step in self.plan.steps}
        for name in notebook.namespace.keys() & re.findall(r"\w+", "\n".join(sources)):
            value = notebook.namespace[name]
            if is_a(value, (type, types.ModuleType)) or introspect.package_name(value) in ("typing", "types"):
                vars(module)[name] = value
        return module

    def _point_at_file(self, made: Any) -> None:
        """Give a class its line in the file, by which `inspect.getsource` finds it from Python 3.13 on."""
        if sys.version_info >= (3, 13) and is_a(made, type):
            found = [
                node for node in ast.walk(ast.parse(self.text.source)) if getattr(node, "name", "") == made.__name__
            ]
            for node in [node for node in found if isinstance(node, ast.ClassDef)][-1:]:
                type.__setattr__(made, "__firstlineno__", first_line(node))


class _StandIn(types.ModuleType):
    """The module that `sys.modules` has for a sidecar. It gives the notebook's own objects."""

    def __getattribute__(self, name: str) -> Any:
        sidecar = None if name.startswith("__") else sidecars.get(super().__getattribute__("__name__"))
        if sidecar is None:
            return super().__getattribute__(name)
        if (made := sidecar.definitions.get(name)) is not None and owner_of(made) is sidecar:
            sidecar.write()
            # pickle looks a name up as it saves an object. These take the notebook's code by value instead.
            if not _TAKES_BY_VALUE.search(str(sys._getframe(1).f_globals.get("__name__"))):
                sidecar.tell_if_outdated(name)
            return made
        if name in notebook.namespace and (
            name in sidecar.plan.held or name in sidecar.plan.missing or made is not None
        ):
            return notebook.namespace[name]
        return super().__getattribute__(name) if made is None else made


def release_replaced() -> None:
    """Take the definitions that their names no longer hold out of their sidecars.

    A checkpoint then loads with the new definition, as if nothing were marked.
    """
    for sidecar in sidecars.values():
        held = sidecar.definitions.keys() & sidecar.plan.held.keys()
        sidecar.release(
            [name for name in held if notebook.namespace.get(name) is not sidecar.definitions[name]],
            is_in_the_file=sidecar.is_written,
        )


class PrivateName(str):
    """A module's name that leads to another entry of `sys.modules` than the equal plain string does.

    A cell that is run again makes a second class with the same module and name, and pickle refuses a class
    that its name does not lead back to. Under this name it finds the first class, and it writes the plain name.
    """

    __slots__ = ()

    def __hash__(self) -> int:
        return object.__hash__(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return str, ("".join(self),)


def named(name: str) -> Sidecar | None:
    """Return the sidecar that `%%worker_safe name` has written in this kernel, if any."""
    found = sidecars.get(name)
    return found if found and found.is_named and found.is_written else None


def owner_of(definition: object) -> Sidecar | None:
    found = _owners.get(id(definition))
    return found[0] if found else None


def locate(definition: object) -> tuple[Sidecar, str] | None:
    """Return the sidecar and the dotted name under which a worker can import this function or class."""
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
    line = class_dict(made).get("__firstlineno__")
    type.__setattr__(made, "__module__", module)
    if line is not None:  # assigning the module deletes it
        type.__setattr__(made, "__firstlineno__", line)
    prefix = made.__qualname__ + "."
    for member in list(class_dict(made).values()):
        for inner in filter(introspect.is_definition, introspect.functions_in(member) or [member]):
            if _claims_notebook(inner) and introspect.qualified_name(inner).startswith(prefix):
                _set_module(inner, module)
