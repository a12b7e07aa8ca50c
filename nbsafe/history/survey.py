"""A quick look at a value, to tell after the next statement whether that statement changed it in place.

Every notebook pays for this, so it takes well under a millisecond and holds no reference to what it saw. It never
reads the memory of an array or a tensor, which is slow, and ends the kernel if that memory has gone. Each object
inside the value gets a mark, which changes when the object does. The survey also says where it could not see.
"""

from __future__ import annotations

import collections
import sys
import types
import weakref
from dataclasses import dataclass, field
from typing import Any

from nbsafe import introspect, origins
from nbsafe.graph import edges, kinds, memory
from nbsafe.introspect import SCALAR_IDS, instance_dict, is_a

# The budget counts what the objects hold, and this much more for each of them.
_BUDGET, _COST_OF_AN_OBJECT = 400, 12
_LONGEST_SEEN_WHOLE, _SAMPLE = 64, 6
_CONTAINERS = frozenset(map(id, (dict, list, tuple, set, collections.OrderedDict)))
# Their objects belong to the process, and change as it runs whatever the notebook does.
_NOT_ENTERED = frozenset(
    {"logging", "threading", "_thread", "weakref", "multiprocessing", "asyncio", "IPython", "ipykernel", "nbsafe"}
    | {"typing", "abc", "_abc", "tqdm", "matplotlib", "traitlets"}
)


@dataclass
class Survey:
    """What was seen of one value. Its parts are known by their ids, and the memory of an array by its address."""

    marks: dict[int, int] = field(default_factory=dict)
    # The parts in which a change could go unseen.
    blind: set[int] = field(default_factory=set)
    # The containers that hold objects which were not reached. They may be another value's, if this came from it.
    unexplored: set[int] = field(default_factory=set)
    # The other values that were put into it whole, and that may lie among those objects.
    given: set[int] = field(default_factory=set)
    # The parts that training changes.
    weights: set[int] = field(default_factory=set)
    classes: set[str] = field(default_factory=set)
    code: list[weakref.ref[Any]] = field(default_factory=list)
    has_text: bool = False
    has_compiled_state: bool = False
    has_unseeded_generator: bool = False

    def holds_any(self, parts: set[int]) -> bool:
        return not (
            self.marks.keys().isdisjoint(parts)
            and self.unexplored.isdisjoint(parts)
            and self.given.isdisjoint(parts)
            and self.weights.isdisjoint(parts)
        )

    def notebook_code(self) -> list[Any]:
        """Return the notebook's functions and classes that the value holds."""
        return [found for alive in self.code if (found := alive()) is not None]


def survey(value: object) -> Survey:
    found, budget = Survey(), _BUDGET
    waiting, holders = collections.deque([value]), []
    while waiting and budget > 0:
        obj = waiting.popleft()
        if id(obj) in found.marks:
            continue
        if id(type(obj)) in _CONTAINERS and not obj:  # Each layer of a model has a dozen.
            found.marks[id(obj)] = 0
            continue
        held, extra = _look_into(obj, found)
        found.marks[id(obj)] = hash((extra, *map(brief, held)))
        if held:
            budget -= len(held) + _COST_OF_AN_OBJECT
            waiting += [inner for inner in held if id(type(inner)) not in SCALAR_IDS]
            holders.append(obj)
    if waiting:
        found.unexplored.add(id(value))
        # Values that merely have one class, or one constant, do not change together.
        found.blind.update(id(obj) for obj in holders if not introspect.is_definition(obj) or obj is value)
    return found


def brief(value: Any) -> object:
    """Stand for an object by its id, but for a number by its value: the next may get the address of the last."""
    kind = type(value)
    return hash((value, kind, value == -1)) if kind is str or kind is int or kind is float else id(value)


def _look_into(obj: Any, found: Survey) -> tuple[list[Any], object]:
    """Return what the object holds, and whatever else belongs to its mark."""
    cls = type(obj)
    if id(cls) in _CONTAINERS:
        return _items(obj, len(obj), found), len(obj)
    if introspect.is_definition(obj):
        return _parts_of_code(obj, found), None
    package = introspect.package_name(obj)
    if is_a(obj, types.ModuleType) or package in _NOT_ENTERED or kinds.is_a_value(obj):
        return [], None
    names = kinds.lineage(cls)
    found.classes.update(names)
    found.has_text |= package == "pandas" and "String" in names[0]
    if (mark := _mark_of_numbers(obj, names, found)) is not None:
        return [], mark
    if "pandas.core.indexes.base.Index" in names or "pandas.Index" in names:  # It never changes.
        return [], None
    if "torch.utils.data.dataloader._BaseDataLoaderIter" in names:
        return [], instance_dict(obj).get("_num_yielded")
    if "torch.nn.modules.module.Module" in names and any(map(instance_dict(obj).get, ("_parameters", "_modules"))):
        found.weights.add(id(obj))
    held = [value for _, name, value in edges.attributes(obj) if not kinds.is_private_cache(obj, name)]
    if size := edges.contents(obj, 1)[1]:
        held += _items(obj, size, found)
    elif package not in ("builtins", "types", "collections", "pandas") and introspect.is_compiled(cls):
        found.blind.add(id(obj))
        found.has_compiled_state = True
    if origins.is_notebook_code(cls):
        held.append(cls)
    return held, size


def _items(container: Any, size: int, found: Survey) -> list[Any]:
    is_long = size > _LONGEST_SEEN_WHOLE
    items = [item for _, _, item in edges.contents(container, _SAMPLE if is_long else None)[0]]
    found.has_text = found.has_text or any(type(item) is str for item in items[:2])
    if is_long:
        found.blind.add(id(container))
        if not all(map(edges.is_flat, items)):
            found.unexplored.add(id(container))
    return items


def _parts_of_code(code: Any, found: Survey) -> list[Any]:
    if origins.is_notebook_code(code):
        found.code.append(weakref.ref(code))
    elif "<locals>" not in introspect.qualified_name(code):
        return []
    if type(code) is not types.FunctionType:
        members = introspect.members(code)
        # The function behind deferred annotations holds the class's whole namespace, where Python keeps its notes.
        return [*(members[name] for name in members if "__annotate" not in name), *introspect.mro(code)[1:]]
    defaults = [*(code.__defaults__ or ()), *(code.__kwdefaults__ or {}).values()]
    return [*defaults, *(value for _, value in introspect.closure(code)), *vars(code).values()]


def _mark_of_numbers(obj: Any, names: list[str], found: Survey) -> object:
    """Mark an array, a tensor or a random generator. It is None for anything else."""
    if "numpy.ndarray" in names and not edges.is_object_array(obj):
        plain = sys.modules["numpy"].ndarray
        whole = obj
        while is_a(base := plain.base.__get__(whole), plain):
            whole = base
        address = plain.__array_interface__.__get__(whole)["data"][0]
        mark = plain.shape.__get__(obj), plain.dtype.__get__(obj).str
        found.has_text |= plain.dtype.__get__(obj).kind in "US"
    elif "torch.Tensor" in names:
        torch = sys.modules["torch"]
        with torch._C.DisableTorchFunction():
            has_memory = introspect.is_exactly(obj, torch.Tensor, torch.nn.Parameter) and memory.is_dense(obj)
            address = obj.untyped_storage().data_ptr() if has_memory else 0
            mark = 0 if obj.is_inference() else obj._version, obj.requires_grad
            if obj.requires_grad:
                found.weights.add(id(obj))
    elif kinds.is_generator(obj):
        found.has_unseeded_generator |= kinds.was_given_no_seed(obj)
        return kinds.generator_state(obj)
    else:
        return None
    # Views of one block of memory share this part, and so change together.
    found.marks[address or id(obj)] = 0
    found.blind.add(address or id(obj))
    return mark, address
