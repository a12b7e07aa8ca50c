"""Attributes, items and calls of the notebook's own classes and functions."""

from __future__ import annotations

import abc
import ast

from nbsafe.cli.flow import containers, handles, library
from nbsafe.cli.flow.loaders import Loaders
from nbsafe.cli.flow.memory import Memory
from nbsafe.cli.flow.values import (
    UNKNOWN,
    Arguments,
    Class,
    Collection,
    Constant,
    Function,
    Handle,
    Imported,
    Instance,
    Method,
    Scope,
    Slots,
    Super,
    Value,
    either,
    options,
    sequence,
)
from nbsafe.cli.results import Place

_DEEPEST_CALL = 16


class Objects(abc.ABC):
    def __init__(self) -> None:
        self.memory = Memory()
        self.loaders = Loaders()
        self.globals: Slots = {}
        self.instances: list[Instance] = []
        self.entered: set[ast.AST] = set()
        self.stack: list[Scope] = []

    @abc.abstractmethod
    def call(self, callee: Value, arguments: Arguments) -> Value: ...

    @abc.abstractmethod
    def run_body(self, function: Function, scope: Scope) -> Value: ...

    def attribute(self, held: Value, name: str, place: Place) -> Value:
        return either(self._attribute(value, name, place) for value in options(held))

    def _attribute(self, value: Value, name: str, place: Place) -> Value:
        found: Value | None = None
        match value:
            case Imported():
                return imported(f"{value.name}.{name}")
            case Instance() if name == "__dict__":
                return Collection(value.attributes, is_mapping=True)
            case Instance() if name in value.attributes:
                return value.attributes[name]
            case Instance(cls=Class() as cls):
                found = self._bind(cls.member(name), value, place)
            case Super(instance=Instance(cls=Class() as cls)):
                found = self._bind(cls.member(name, value.after), value.instance, place)
            case Class():
                found = self._bind(value.member(name), value, place)
            case Handle():
                found = handles.attribute_of(value, name)
            case Collection(is_mapping=True) if not hasattr(dict, name):
                found = value.items.get(name)  # as in EasyDict and OmegaConf
        return found or Method(value, name)

    def _bind(self, member: Value | None, receiver: Instance | Class, place: Place) -> Value | None:
        if not isinstance(member, Function) or "staticmethod" in member.decorators:
            return member
        if "classmethod" in member.decorators:
            return Method(receiver.cls if isinstance(receiver, Instance) else receiver, member.name, member)
        if isinstance(receiver, Class):
            return member
        if member.decorators & {"property", "cached_property"}:
            return self.call_function(member, Arguments(place, [receiver]))
        return Method(receiver, member.name, member)

    def set_attribute(self, held: Value, name: str, value: Value | None) -> None:
        for owner in options(held):
            if isinstance(owner, Instance):
                self.memory.store(owner.attributes, name, value)
            elif isinstance(owner, Class):
                self.memory.store(owner.members, name, value)
            elif isinstance(owner, Collection) and owner.is_mapping:
                self.memory.store(owner.items, name, value)

    def item(self, value: Value, key: Value, place: Place) -> Value:
        if isinstance(value, Collection):
            return either(containers.item_of(value, option) for option in options(key))
        if isinstance(value, Handle):
            return handles.item_of(value, key)
        if isinstance(value, (Imported, Class)):
            # `Dataset[int]` as a base class.
            return value if isinstance(key, (Imported, Class, Collection)) else UNKNOWN
        # A look at one sample is what opens a lazily opened file in the kernel.
        return self.call_own_method(value, "__getitem__", Arguments(place, [key]))

    def call_own_method(self, value: Value, name: str, arguments: Arguments) -> Value:
        member = value.cls.member(name) if isinstance(value, Instance) and isinstance(value.cls, Class) else None
        return self.call_function(member, arguments.after(value)) if isinstance(member, Function) else UNKNOWN

    def call_function(self, function: Function, arguments: Arguments) -> Value:
        # A wrapper may build another of its own kind, so one re-entry is followed.
        if len(self.stack) > _DEEPEST_CALL or sum(scope.function is function for scope in self.stack) > 1:
            return UNKNOWN
        self.entered.add(function.node)
        self.stack.append(Scope(function.place.cell, function.scope, _parameters(function, arguments), function))
        try:
            return self.run_body(function, self.stack[-1])
        finally:
            self.stack.pop()

    def instantiate(self, cls: Class, arguments: Arguments) -> Instance:
        instance = Instance(cls)
        self.instances.append(instance)
        if cls.member("__init__"):
            self.call_own_method(instance, "__init__", arguments)
            return instance
        fields = [name for base in reversed(cls.lineage) if isinstance(base, Class) for name in base.fields]
        if not fields:
            self.initialise_by_library(instance, cls.library_bases, arguments)
            return instance
        given = arguments.named(dict.fromkeys(fields))
        for name in fields:
            default = None if arguments.may_have_more else cls.member(name)
            instance.attributes[name] = given.get(name, default or UNKNOWN)
        self.call_own_method(instance, "__post_init__", Arguments(arguments.place))
        return instance

    def initialise_by_library(self, instance: Instance, bases: list[Imported], arguments: Arguments) -> None:
        if any(map(library.is_loader_class, bases)):
            self.loaders.build(instance, arguments)
            return
        for base in bases:
            for name, value in library.kept_by(base, arguments).items():
                self.memory.store(instance.attributes, name, value)


def imported(name: str) -> Value:
    name = name.removeprefix("builtins.")
    return Constant(library.CONSTANTS[name]) if name in library.CONSTANTS else Imported(name)


def _parameters(function: Function, arguments: Arguments) -> Slots:
    spec = function.node.args
    positional = [parameter.arg for parameter in (*spec.posonlyargs, *spec.args)]
    given = arguments.named(positional)
    names: Slots = {}
    for name in [*positional, *(parameter.arg for parameter in spec.kwonlyargs)]:
        names[name] = given.pop(name, UNKNOWN if arguments.may_have_more else function.defaults.get(name, UNKNOWN))
    if spec.vararg:
        names[spec.vararg.arg] = sequence(arguments.positional[len(positional) :])
    if spec.kwarg:
        names[spec.kwarg.arg] = Collection(dict(given), True, not arguments.may_have_more)
    return names
