"""What a library's own functions do with a name that has changed, read from their bytecode.

Two questions need it. A flag that says "initialised" must not be carried without what it stands for. And a
value that cannot be carried is worth a word only if a worker would read it, and not make its own.
"""

from __future__ import annotations

import dis
import functools
import types
from collections.abc import Iterable
from typing import Any

from nbsafe.base import introspect, modules
from nbsafe.base.introspect import code_names, instance_dict, is_a, is_module
from nbsafe.state.holders import Change, Holder
from nbsafe.state.snapshot import Snapshot

_STORING_CALLS = frozenset({"setdefault", "append", "add", "update", "insert"})


def _functions_in(value: Any) -> list[types.FunctionType]:
    """Return a class's methods, or the function behind any other value."""
    members: Iterable[Any] = introspect.class_dict(value).values() if is_a(value, type) else [value]
    unwrapped = [instance_dict(member).get("__wrapped__", member) if callable(member) else member for member in members]
    return [function for member in unwrapped for function in introspect.functions_in(member)]


@functools.lru_cache(maxsize=1024)
def _functions_beside(holder: Holder) -> list[types.FunctionType]:
    """Return the functions of the module that an object belongs to."""
    home = holder.obj if is_module(holder.obj) else modules.loaded(introspect.module_name(holder.obj))
    scope = instance_dict(home)
    return [each for value in list(scope.values()) for each in _functions_in(value) if each.__globals__ is scope]


def _writes(function: types.FunctionType, name: str) -> bool:
    if name not in function.__code__.co_names:
        return False
    names = code_names(function.__code__)
    return name in names.global_writes or name in names.attribute_writes


def is_flag(change: Change) -> bool:
    return type(change.key) is str and introspect.is_exactly(change.new, bool, int) and bool(change.new)


def names_set_with(change: Change) -> set[str]:
    """Return the other names in the functions that assign this one."""
    writers = [function for function in _functions_beside(change.holder) if _writes(function, change.name)]
    return {name for function in writers for name in function.__code__.co_names} - {change.name}


def is_set_on_first_use(change: Change) -> bool:
    """Return whether a flag only notes that the library has set itself up, as in `if not _done: ...; _done = True`.

    A switch looks much the same. But its setter does nothing else, or the library acts on it somewhere else.
    """
    functions, name = _functions_beside(change.holder), change.name
    # Compiled code cannot be read. A private flag of its own stands for something that it has set up in C.
    if modules.is_compiled(change.holder.obj):
        return change.new is True and name.startswith("_")
    writers = [function for function in functions if _writes(function, name)]
    called = {word for function in functions for word in function.__code__.co_names}
    if not names_set_with(change) or not all(w.__name__ in called and _sets_up_once(w, name) for w in writers):
        return False
    setting_up = {writer.__name__ for writer in writers}
    readers = [each.__code__ for each in functions if name in each.__code__.co_names and each not in writers]
    return all(setting_up.intersection(code.co_names) or not _branches(code) for code in readers)


def _sets_up_once(writer: types.FunctionType, flag: str) -> bool:
    code = writer.__code__
    takes_nothing = set(code.co_varnames[: code.co_argcount]) <= {"self", "cls"}
    return takes_nothing and any(i.argval == flag and i.opname.startswith("LOAD") for i in dis.get_instructions(code))


def _branches(code: types.CodeType) -> bool:
    return any("JUMP" in instruction.opname for instruction in dis.get_instructions(code))


@functools.lru_cache(maxsize=256)
def is_needed(name: str, snapshot: Snapshot, words: frozenset[str], *, is_attribute: bool) -> bool:
    """Return whether code that starts from these words may read a name, and nothing on the way makes its value."""
    by_name: dict[str, list[types.FunctionType]] = {}
    for holder in (holder for holder in snapshot.holders if not holder.place.steps):
        for key, value in holder.contents().items():
            for function in _functions_in(value):
                is_method = is_a(value, type) and not function.__name__.startswith("__")
                by_name.setdefault(function.__name__ if is_method else key, []).append(function)
    waiting, readers = list(words), []
    while waiting:
        for function in by_name.pop(waiting.pop(), ()):
            names = [word for code in introspect.code_objects(function.__code__) for word in code.co_names]
            waiting += names
            if name in names:
                readers.append(function)
    makes_its_own = any(_writes(reader, name) if is_attribute else _stores_an_item(reader) for reader in readers)
    return (bool(readers) or name in words) and not makes_its_own


def _stores_an_item(function: types.FunctionType) -> bool:
    stores = any(instruction.opname == "STORE_SUBSCR" for instruction in dis.get_instructions(function))
    return stores or not _STORING_CALLS.isdisjoint(function.__code__.co_names)
