"""A quick look at a value, to tell after the next statement whether that statement changed it in place.

A survey is taken around every statement of a notebook, so it has a small budget and holds no reference to
what it saw. It gives each object inside the value a mark, which changes when the object does. Where the
budget runs out, or an object keeps its state in C, the survey says so, and its reader has to be careful.
"""

from __future__ import annotations

import collections
import ctypes
import itertools
import sys
import types
import zlib
from dataclasses import dataclass, field
from typing import Any

from nbsafe import introspect, origins
from nbsafe.graph import edges, kinds
from nbsafe.introspect import SCALAR_IDS, instance_dict, is_a

_MOST_EDGES, _SAMPLE, _BYTES_SAMPLED = 1200, 48, 4096
# Arrays and lists are read whole up to this size in all, which takes some milliseconds.
_MOST_BYTES = 16 << 20
# Their objects belong to the process, and change as it runs whatever the notebook does.
_NOT_ENTERED = frozenset(
    {"logging", "threading", "_thread", "weakref", "multiprocessing", "asyncio", "IPython", "ipykernel", "nbsafe"}
    | {"typing", "abc", "_abc", "tqdm", "matplotlib", "traitlets"}
)
# numpy draws 128 bits from the system for a generator that was given no seed.
_LARGEST_SEED = 1 << 96


@dataclass
class Survey:
    marks: dict[int, int] = field(default_factory=dict)
    # False if a change could have gone unseen.
    is_whole: bool = True
    has_unseeded_generator: bool = False
    # The ids of the weights that have a gradient.
    trained: set[int] = field(default_factory=set)
    bytes_left: int = _MOST_BYTES

    def can_afford(self, size: int) -> bool:
        if is_affordable := size <= self.bytes_left:
            self.bytes_left -= size
        return is_affordable


def survey(value: object, code: list[Any] | None = None) -> Survey:
    """`code` is given the notebook's functions and classes that the value holds."""
    found, budget = Survey(), _MOST_EDGES
    waiting = collections.deque([value])
    while waiting and budget > 0:
        obj = waiting.popleft()
        if id(obj) in found.marks or id(type(obj)) in SCALAR_IDS or kinds.is_a_value(obj):
            continue
        if code is not None and origins.is_notebook_code(obj):
            code.append(obj)
        held, extra = _look_into(obj, found)
        found.marks[id(obj)] = hash((extra, *map(_brief, held)))
        budget -= len(held) + 4
        waiting += [inner for inner in held if id(type(inner)) not in SCALAR_IDS]
    found.is_whole &= not waiting
    return found


def _brief(value: Any) -> object:
    """A number counts by its value, since the next one may well get the address of the last."""
    kind = type(value)
    return (value, kind.__name__) if kind is str or kind is int or kind is float else id(value)


def _look_into(obj: Any, found: Survey) -> tuple[list[Any], object]:
    """What the object holds, and whatever else belongs to its mark."""
    if type(obj) is types.FunctionType:
        if not (origins.is_notebook_code(obj) or "<locals>" in obj.__code__.co_qualname):
            return [], None
        defaults = [*(obj.__defaults__ or ()), *(obj.__kwdefaults__ or {}).values()]
        return [*defaults, *(value for _, value in introspect.closure(obj)), *vars(obj).values()], id(obj.__code__)
    if is_a(obj, type):
        members = list(introspect.class_dict(obj).items()) if origins.is_notebook_code(obj) else []
        # The function behind deferred annotations holds the class's whole namespace, in which Python keeps its notes.
        members = [(name, value) for name, value in members if not name.startswith("__annotate")]
        held = [value for name, value in members if not name.startswith("__") or introspect.functions_in(value)]
        return [*held, *filter(origins.is_notebook_code, introspect.mro(obj)[1:])], None
    package = introspect.package_name(obj)
    if is_a(obj, types.ModuleType) or package in _NOT_ENTERED:
        return [], None
    if (mark := _mark_of_numbers(obj, found)) is not None:
        return [], mark
    items, size = edges.contents(obj, _SAMPLE)
    own = [type(obj)] if origins.is_notebook_code(type(obj)) else []
    attributes = [value for _, name, value in edges.attributes(obj) if not kinds.is_private_cache(obj, name)]
    if package == "torch" and "_sampler_iter" in instance_dict(obj):  # a loader's iterator
        return [], instance_dict(obj).get("_num_yielded")
    if is_a(obj, getattr(sys.modules.get("torch.nn"), "Module", ())):
        # Its dozen tables of hooks would use up the budget before the weights were reached.
        attributes = [value for value in attributes if not (is_a(value, dict) and not dict.__len__(value))]
        _mark_weights(obj, found)
    is_native = not size and not attributes and introspect.type_field(type(obj), "__basicsize__") > 3 * 8
    found.is_whole &= size <= _SAMPLE and not (is_native and package != "builtins")
    is_long_list = type(obj) is list and size > _SAMPLE and found.can_afford(8 * size)
    # The copy is safe from a thread that changes the list's size.
    addresses = zlib.crc32(introspect.addresses_in(obj.copy())) if is_long_list else 0
    return [*own, *attributes, *(item for _, _, item in items)], (size, addresses)


def _mark_weights(model: Any, found: Survey) -> None:
    """All of them, whatever the budget, since training must never go unseen."""
    if id(instance_dict(model)) in found.marks:
        return
    layers = [model]
    for layer in layers:
        held = instance_dict(layer)
        found.marks[id(held)] = id(layer)
        layers += [inner for inner in held.get("_modules", {}).values() if id(instance_dict(inner)) not in found.marks]
        for tensor in itertools.chain(held.get("_parameters", {}).values(), held.get("_buffers", {}).values()):
            found.marks[id(tensor)] = hash(_mark_of_numbers(tensor, found))


def _mark_of_numbers(obj: Any, found: Survey) -> object:
    """For an array, a tensor or a random generator; None for anything else."""
    np, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    if is_a(obj, getattr(np, "ndarray", ())) and np is not None and not edges.is_object_array(obj):
        array = np.ndarray.view(obj, np.ndarray)
        # Reading a mapped file would bring it into memory.
        is_read = array.flags.writeable and not kinds.views_a_mapping(obj) and not array.dtype.hasobject
        if is_read and found.can_afford(array.nbytes):
            return array.shape, array.dtype.str, zlib.crc32(array.tobytes("A"))
        step = max(1, array.size * array.itemsize // _BYTES_SAMPLED) | 1
        found.is_whole &= step == 1 or not array.flags.writeable
        return array.shape, array.dtype.str, array.flat[::step].tobytes() if is_read else None
    if is_a(obj, getattr(torch, "Tensor", ())) and torch is not None:
        with torch._C.DisableTorchFunction():
            if obj.is_leaf and obj.requires_grad and obj.grad is not None:
                found.trained.add(id(obj))
            is_plain = obj.layout == torch.strided and not obj.is_nested
            address = obj.data_ptr() if is_plain and introspect.is_exactly(obj, torch.Tensor, torch.nn.Parameter) else 0
            # A change through `.data` leaves the version as it was, and so shows only in the numbers.
            is_read = address and obj.is_cpu and obj.numel() and obj.requires_grad
            first = ctypes.string_at(address, obj.element_size()) if is_read else None
            return 0 if obj.is_inference() else obj._version, obj.requires_grad, address, first
    if kinds.is_generator(obj):
        entropy = getattr(getattr(getattr(obj, "bit_generator", None), "seed_seq", None), "entropy", 0)
        found.has_unseeded_generator |= type(entropy) is int and entropy > _LARGEST_SEED
        return kinds.generator_state(obj)
    return None
