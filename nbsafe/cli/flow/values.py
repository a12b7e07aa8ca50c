"""What the checker knows about a value."""

from __future__ import annotations

import ast
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from nbsafe.cli.results import Place

_MOST_OPTIONS = 32


class Value:
    """Of this class itself there is only `UNKNOWN`."""


UNKNOWN = Value()
Slots = dict[Any, Value]


@dataclass(frozen=True)
class Constant(Value):
    value: Any


NONE = Constant(None)


@dataclass(frozen=True)
class Imported(Value):
    """A builtin, or anything from a module, by its dotted name."""

    name: str

    @property
    def short_name(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def package(self) -> str:
        return self.name.rpartition(".")[0].partition(".")[0]


@dataclass(frozen=True)
class Either(Value):
    """One of several values, by a condition that only a run would decide."""

    options: tuple[Value, ...]


@dataclass(eq=False)
class Scope:
    cell: int
    parent: Scope | None = None
    names: Slots = field(default_factory=dict)
    # The function whose call this is, or which this class body or comprehension is in.
    function: Function | None = None
    is_class_body: bool = False
    # Names declared `global` or `nonlocal`, with the scope that holds them.
    outer_names: dict[str, Scope] = field(default_factory=dict)
    returned: list[Value] = field(default_factory=list)

    def find(self, name: str) -> Value | None:
        scope: Scope | None = self.outer_names.get(name, self)
        while scope is not None and name not in scope.names:
            scope = scope.parent
        return scope.names[name] if scope else None

    def place(self, node: ast.expr | ast.stmt) -> Place:
        return Place(self.cell, node.lineno)


@dataclass(eq=False)
class Definition(Value):
    name: str
    place: Place
    node: ast.AST
    # Made inside a function, so pickle cannot name it even from a sidecar.
    is_local: bool
    has_sidecar: bool = field(default=False, kw_only=True)


@dataclass(eq=False)
class Function(Definition):
    node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
    scope: Scope
    defaults: Slots
    decorators: frozenset[str] = frozenset()
    owner: Class | None = None


@dataclass(eq=False)
class Class(Definition):
    bases: list[Value]
    members: Slots
    # Annotated names, in order: the parameters of a dataclass or a named tuple.
    fields: list[str]

    def __post_init__(self) -> None:
        inherited = [cls for base in self.bases for cls in (base.lineage if isinstance(base, Class) else [base])]
        # A shared base comes after all the classes that derive from it.
        self.lineage: list[Value] = [self, *reversed(dict.fromkeys(reversed(inherited)))]

    def member(self, name: str, after: Class | None = None) -> Value | None:
        classes = self.lineage[self.lineage.index(after) + 1 :] if after in self.lineage else self.lineage
        return next((cls.members[name] for cls in classes if isinstance(cls, Class) and name in cls.members), None)

    @property
    def library_bases(self) -> list[Imported]:
        return [base for base in self.lineage if isinstance(base, Imported)]


@dataclass(eq=False)
class Instance(Value):
    cls: Class | Imported
    attributes: Slots = field(default_factory=dict)


@dataclass(eq=False)
class Collection(Value):
    """A list, tuple or set by position, or a dict by key. If not `is_exact`, the items are only samples."""

    items: Slots = field(default_factory=dict)
    is_mapping: bool = False
    is_exact: bool = True


class UnknownKey:
    def __repr__(self) -> str:
        return "..."


@dataclass(eq=False)
class Handle(Value):
    kind: str
    place: Place
    # For a handle that is open for writing: the way to open it for reading.
    how_to_read: str = ""
    # The handle that this is a part of, as an HDF5 dataset is of its file.
    source: Handle | None = None
    state: Slots = field(default_factory=dict)

    @property
    def is_closed(self) -> bool:
        return "closed" in self.state or (self.source is not None and self.source.is_closed)


@dataclass(frozen=True)
class Method(Value):
    """An attribute of `receiver`: a function of the notebook's, or else only its name."""

    receiver: Value
    name: str
    function: Function | None = None


@dataclass(frozen=True)
class Super(Value):
    instance: Instance
    after: Class


@dataclass
class Arguments:
    place: Place
    positional: list[Value] = field(default_factory=list)
    keywords: dict[str, Value] = field(default_factory=dict)
    # After `*unknown` or `**unknown`, a parameter that is not seen to be given may be given all the same.
    may_have_more: bool = False

    @property
    def values(self) -> list[Value]:
        return [*self.positional, *self.keywords.values()]

    def get(self, position: int, name: str, default: Value = UNKNOWN) -> Value:
        if position < len(self.positional):
            return self.positional[position]
        return self.keywords.get(name, UNKNOWN if self.may_have_more else default)

    def named(self, parameters: Iterable[str]) -> dict[str, Value]:
        return dict(zip(parameters, self.positional, strict=False)) | self.keywords

    def after(self, *first: Value) -> Arguments:
        return Arguments(self.place, [*first, *self.positional], self.keywords, self.may_have_more)


def options(value: Value) -> tuple[Value, ...]:
    return value.options if isinstance(value, Either) else (value,)


def either(values: Iterable[Value]) -> Value:
    distinct = tuple(dict.fromkeys(option for value in values for option in options(value)))
    if len(distinct) > _MOST_OPTIONS:
        return Either((*distinct[: _MOST_OPTIONS - 1], UNKNOWN))
    return Either(distinct) if len(distinct) > 1 else distinct[0] if distinct else UNKNOWN


def sequence(values: Iterable[Value], *, is_exact: bool = True) -> Collection:
    return Collection(dict(enumerate(values)), is_exact=is_exact)


def text_of(value: Value) -> str:
    return value.value if isinstance(value, Constant) and isinstance(value.value, str) else ""


def key_of(value: Value) -> Hashable:
    return value.value if isinstance(value, Constant) else UnknownKey()
