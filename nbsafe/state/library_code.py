"""What a library's own functions do with a name that has changed, read from their bytecode.

Two questions need it. A flag that says "initialised" must not be carried without what it stands for. And a
value that cannot be carried is worth a word only if a worker would read it, and not make its own.
"""

from __future__ import annotations

import dis
import types
from collections.abc import Iterable
from typing import Any

from nbsafe import introspect, modules
from nbsafe.introspect import code_names, instance_dict, is_a
from nbsafe.state.snapshot import Change, Snapshot, noted

_STORING_CALLS = frozenset({"setdefault", "append", "add", "update", "insert"})


def _functions_in(namespace: Iterable[Any]) -> list[types.FunctionType]:
    members = [
        m for value in namespace for m in (introspect.class_dict(value).values() if is_a(value, type) else [value])
    ]
    unwrapped = [instance_dict(member).get("__wrapped__", member) if callable(member) else member for member in members]
    return [function for member in unwrapped for function in introspect.functions_in(member)]


def _functions_beside(change: Change) -> list[types.FunctionType]:
    """Those of the module that the changed name belongs to."""
    owner = change.holder.obj
    home = owner if is_a(owner, types.ModuleType) else modules.loaded(introspect.module_name(owner))
    scope = instance_dict(home)
    return [function for function in _functions_in(list(scope.values())) if function.__globals__ is scope]


def _writes(function: types.FunctionType, name: str) -> bool:
    if name not in function.__code__.co_names:
        return False
    names = code_names(function.__code__)
    return name in names.global_writes or name in names.attribute_writes


def is_flag(change: Change) -> bool:
    return type(change.key) is str and introspect.is_exactly(change.new, bool, int) and bool(change.new)


@noted
def names_set_with(change: Change) -> frozenset[str]:
    """The other names in the functions that assign this one."""
    writers = [function for function in _functions_beside(change) if _writes(function, change.name)]
    return frozenset(name for function in writers for name in function.__code__.co_names) - {change.name}


@noted
def is_set_on_first_use(change: Change) -> bool:
    """Whether only functions like `def init(): if not _done: ...; _done = True` set it, which the library calls
    itself.
    """
    functions, name = _functions_beside(change), change.name
    # Compiled code cannot be read. A private flag of its own stands for something that it has set up in C.
    if modules.is_compiled(change.holder.obj):
        return change.new is True and name.startswith("_")
    writers = [function for function in functions if _writes(function, name)]
    called = {word for function in functions for word in function.__code__.co_names}
    return bool(writers) and all(
        writer.__name__ in called
        and set(writer.__code__.co_varnames[: writer.__code__.co_argcount]) <= {"self", "cls"}
        and any(i.argval == name and i.opname.startswith("LOAD") for i in dis.get_instructions(writer))
        for writer in writers
    )


def is_needed(change: Change, snapshot: Snapshot, words: frozenset[str]) -> bool:
    """Whether code that starts from these words may read the changed name, and nothing on the way assigns it."""
    by_name: dict[str, list[types.FunctionType]] = {}
    for holder in (holder for holder in snapshot.holders if not holder.place.steps):
        for name, value in holder.seen.items():
            for function in _functions_in([value]):
                is_called_by_its_class = is_a(value, type) and function.__name__.startswith("__")
                by_name.setdefault(
                    function.__name__ if is_a(value, type) and not is_called_by_its_class else name, []
                ).append(function)
    waiting, readers = list(words), []
    while waiting:
        for function in by_name.pop(waiting.pop(), ()):
            names = [name for code in introspect.code_objects(function.__code__) for name in code.co_names]
            waiting += names
            readers += [function] * (change.name in names)
    return (bool(readers) or change.name in words) and not any(_makes_its_own(reader, change) for reader in readers)


def _makes_its_own(function: types.FunctionType, change: Change) -> bool:
    if type(change.key) is str:
        return _writes(function, change.name)
    stores = any(instruction.opname == "STORE_SUBSCR" for instruction in dis.get_instructions(function))
    return stores or not _STORING_CALLS.isdisjoint(function.__code__.co_names)
