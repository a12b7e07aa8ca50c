"""Look at objects without running their code.

`getattr`, `isinstance`, `vars` and `hash` can each end up in a user's property, proxy or metaclass.
Everything here reads the interpreter's own records instead.
"""

from __future__ import annotations

import ctypes
import dis
import functools
import itertools
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeGuard, TypeVar

MISSING: Any = object()
SCALARS = (type(None), bool, int, float, complex, str, bytes, range, type(Ellipsis))
SCALAR_IDS = frozenset(map(id, SCALARS))

_generic_dict = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_void_p)(
    ("PyObject_GenericGetDict", ctypes.pythonapi)
)
_TYPE_FIELDS = type.__dict__
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_LONGEST_WORD = 80
_Answer = TypeVar("_Answer")


def is_a(obj: object, kind: type | tuple[type, ...]) -> bool:
    return issubclass(type(obj), kind)


def is_exactly(obj: object, *kinds: type) -> bool:
    """Whether its class is one of these. `type(obj) in kinds` would run a metaclass's `__eq__`."""
    return id(type(obj)) in map(id, kinds)


def is_module(obj: object) -> TypeGuard[types.ModuleType]:
    return issubclass(type(obj), types.ModuleType)


def is_function(obj: object) -> TypeGuard[types.FunctionType]:
    """Whether it is a function that is written in Python."""
    return type(obj) is types.FunctionType


def is_array(obj: object) -> TypeGuard[Any]:
    return issubclass(type(obj), getattr(sys.modules.get("numpy"), "ndarray", ()))


def is_tensor(obj: object) -> TypeGuard[Any]:
    return issubclass(type(obj), getattr(sys.modules.get("torch"), "Tensor", ()))


def is_scalar(obj: object) -> bool:
    return id(type(obj)) in SCALAR_IDS


class Forgetting(weakref.finalize):  # type: ignore[type-arg]
    """A finalizer of nbsafe's own, which only keeps a table true."""


def forget_with(obj: object, table: dict[int, Any]) -> None:
    """Take an object's id out of a table when the object goes. A weak dict would hash it, and so run its code."""
    Forgetting(obj, table.pop, id(obj), None).atexit = False


def once_for_each_class(function: Callable[[type], _Answer]) -> Callable[[type], _Answer]:
    """Cache a function of a class by the class's id, for as long as the class lives. An answer must not hold it."""
    known: dict[int, _Answer] = {}

    @functools.wraps(function)
    def cached(cls: type) -> _Answer:
        if (key := id(cls)) not in known:
            known[key] = function(cls)
            forget_with(cls, known)
        return known[key]

    return cached


def type_field(cls: type, name: str) -> Any:
    return _TYPE_FIELDS[name].__get__(cls)


def mro(cls: type) -> tuple[type, ...]:
    return type_field(cls, "__mro__") or ()


def class_dict(cls: type) -> Mapping[str, Any]:
    found: Mapping[str, Any] = type_field(cls, "__dict__")
    return found


def class_attribute(cls: type, name: str) -> Any:
    for base in mro(cls):
        if name in (entries := class_dict(base)):
            return entries[name]
    return MISSING


def instance_dict(obj: object) -> dict[str, Any]:
    """Return the object's own `__dict__`, or a new empty dict if it has none."""
    if not type_field(type(obj), "__dictoffset__") or is_a(obj, type):
        return {}
    found: dict[str, Any] = _generic_dict(ctypes.py_object(obj), None)
    return found if type(found) is dict else dict(dict.items(found))


def members(cls: type) -> dict[str, Any]:
    """Return a class's own attributes and methods, less the notes that Python keeps there."""
    entries = list(class_dict(cls).items())
    return {name: member for name, member in entries if not name.startswith("__") or functions_in(member)}


def is_mutable(cls: type) -> bool:
    """Whether a class's attributes can be set."""
    flags = type_field(cls, "__flags__")
    return bool(flags & _HEAP_TYPE and not flags & _IMMUTABLE_TYPE)


@once_for_each_class
def is_compiled(cls: type) -> bool:
    """Whether no class statement made it. One from Rust or C++ may be a heap type, but its methods give it away."""
    if not is_mutable(cls):
        return True
    native = (
        m for m in class_dict(cls).values() if is_exactly(m, types.MethodDescriptorType, types.WrapperDescriptorType)
    )
    return any(method.__objclass__ is cls for method in native)


def slot_fields(cls: type) -> list[tuple[str, Any]]:
    """Return the name and descriptor of each field that `__slots__` gave a class or its bases."""
    slotted = (entries for entries in map(class_dict, mro(cls)) if "__slots__" in entries)
    return [field for entries in slotted for field in entries.items() if type(field[1]) is types.MemberDescriptorType]


def slots(obj: object) -> Iterator[tuple[str, Any]]:
    for name, member in slot_fields(type(obj)):
        try:
            yield name, member.__get__(obj)
        except (AttributeError, TypeError):
            continue


def attribute(obj: object, name: str) -> Any:
    """Return what is stored under `name` on the object or its class; a descriptor is returned, not run."""
    if is_a(obj, type):
        return class_attribute(obj, name)  # type: ignore[arg-type]
    found = instance_dict(obj).get(name, MISSING)
    return class_attribute(type(obj), name) if found is MISSING else found


def module_name(obj: object) -> str:
    """Return the `__module__` of a function or class, or of an instance's class."""
    if type(obj) is types.FunctionType:
        name = obj.__module__
    else:
        try:
            name = type_field(obj if is_a(obj, type) else type(obj), "__module__")  # type: ignore[arg-type]
        except AttributeError:
            return ""
    return name if is_a(name, str) else ""


def package_name(obj: object) -> str:
    return module_name(obj).partition(".")[0]


def package_of(module: object) -> str:
    """Return the first part of a module's name. `sys.modules` may have keys that are no strings."""
    return str(module).partition(".")[0]


def name_of_module(module: object) -> str:
    return str(instance_dict(module).get("__name__"))


def home_of(function: types.FunctionType) -> str:
    """Return the module whose globals a function has. A wrapper's `__module__` is that of what it wraps."""
    return str(function.__globals__.get("__name__"))


def library_of(obj: object) -> str:
    """Return the package of a module, a function or a class. It is empty for anything else."""
    if is_module(obj):
        return package_of(name_of_module(obj))
    return package_name(obj) if is_definition(obj) else ""


def qualified_name(obj: object) -> str:
    """Return the `__qualname__` of a function or class, or of an instance's class."""
    if type(obj) is types.FunctionType:
        return obj.__qualname__
    return str(type_field(obj if is_a(obj, type) else type(obj), "__qualname__"))  # type: ignore[arg-type]


def short_name(obj: object) -> str:
    return qualified_name(obj).rpartition(".")[2]


def is_definition(obj: object) -> bool:
    return type(obj) is types.FunctionType or is_a(obj, type)


def closure(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:
            continue


def defaults_of(function: types.FunctionType) -> list[Any]:
    return [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


def functions_in(member: object) -> list[types.FunctionType]:
    """Return the functions behind a class member: itself, or what a property or the like wraps."""
    wrapped: list[Any]
    if is_exactly(member, staticmethod, classmethod, types.MethodType):
        wrapped = [member.__func__]  # type: ignore[attr-defined]
    elif type(member) is property:
        wrapped = [member.fget, member.fset, member.fdel]
    elif type(member) is functools.cached_property:
        wrapped = [member.func]
    else:
        wrapped = [member]
    return [function for function in wrapped if type(function) is types.FunctionType]


def methods(cls: type) -> Iterator[types.FunctionType]:
    for member in list(class_dict(cls).values()):
        yield from functions_in(member)


def code_objects(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from code_objects(constant)


def code_signature(code: types.CodeType) -> tuple[Any, ...]:
    """Return what is equal for two code objects that do the same, wherever in a file they stand."""
    constants = tuple(code_signature(c) if type(c) is types.CodeType else repr(c) for c in code.co_consts)
    return code.co_code, constants, code.co_names, code.co_varnames


@dataclass(frozen=True)
class CodeNames:
    """The names in a function's code, its nested functions included."""

    global_reads: tuple[str, ...]
    global_writes: frozenset[str]
    attribute_writes: frozenset[str]
    imports: frozenset[str]
    words: frozenset[str]
    # The "train" of `split is "train"`, and of `"train" is split`.
    compared_with_is: tuple[str, ...]


@functools.lru_cache(maxsize=4096)
def code_names(code: types.CodeType) -> CodeNames:
    by_operation: dict[str, dict[str, None]] = {}
    words: set[str] = set()
    compared_with_is: list[str] = []
    for part in code_objects(code):
        words.update(part.co_names, part.co_freevars)
        for constant in part.co_consts:
            texts = constant if type(constant) is tuple else (constant,)
            words.update(text for text in texts if type(text) is str and len(text) < _LONGEST_WORD)
        steps = list(dis.get_instructions(part))
        compared_with_is += _strings_compared_with_is(steps)
        for instruction in steps:
            if instruction.opcode in dis.hasname:
                by_operation.setdefault(instruction.opname, {})[instruction.argval] = None

    def named_by(*operations: str) -> list[str]:
        return [name for operation in operations for name in by_operation.get(operation, ())]

    return CodeNames(
        global_reads=tuple(dict.fromkeys(named_by("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"))),
        global_writes=frozenset(named_by("STORE_GLOBAL", "DELETE_GLOBAL")),
        attribute_writes=frozenset(named_by("STORE_ATTR")),
        imports=frozenset(named_by("IMPORT_NAME")),
        words=frozenset(words),
        compared_with_is=tuple(compared_with_is),
    )


def _strings_compared_with_is(steps: list[dis.Instruction]) -> Iterator[str]:
    strings = [step for step in steps if step.opname == "LOAD_CONST" and type(step.argval) is str]
    for before, test in itertools.pairwise(steps):
        if test.opname == "IS_OP":
            yield from (each.argval for each in strings if each is before or _start(each) == _start(test))


def _start(step: dis.Instruction) -> object:
    return step.positions and (step.positions.lineno, step.positions.col_offset)


def words_of(obj: object) -> ctypes.Array[ctypes.c_size_t]:
    """Return a copy of a C object's struct, for settings that its type keeps but does not show."""
    count = type_field(type(obj), "__basicsize__") // ctypes.sizeof(ctypes.c_size_t)
    words: ctypes.Array[ctypes.c_size_t] = (ctypes.c_size_t * count).from_address(id(obj))
    return type(words).from_buffer_copy(words)
