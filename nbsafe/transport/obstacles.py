"""Objects that can never cross to another process, each with a fix that is right for it."""

from __future__ import annotations

import copyreg
import ctypes
import struct
import sys
import types
from typing import Any

import cloudpickle

from nbsafe import handles, introspect
from nbsafe.graph import kinds
from nbsafe.introspect import MISSING, class_attribute, class_dict, instance_dict, is_a, type_field
from nbsafe.reductions import PER_WORKER, Refusal
from nbsafe.transport import c_structures, objects

_RUNNING = "It is a computation in progress, which cannot be copied."
_GENERATOR = _RUNNING, "Keep list(...) of it, or call the generator's function inside the dataset's __iter__."
_POOL = (
    "Its threads or processes exist only in the notebook's process.",
    "Remove it from the dataset: workers already load in parallel. Or: " + PER_WORKER,
)
_KNOWN: dict[tuple[str, str], tuple[str, str, str]] = {
    ("builtins", "generator"): ("generator", *_GENERATOR),
    ("builtins", "async_generator"): ("async generator", *_GENERATOR),
    ("builtins", "coroutine"): ("coroutine", _RUNNING, "Await it in the notebook and keep its result."),
    ("builtins", "frame"): ("frame", _RUNNING, "Keep the values that you need from it."),
    ("builtins", "traceback"): ("traceback", _RUNNING, "Keep its text: traceback.format_tb(...)."),
    ("_csv", "reader"): (
        "csv reader",
        _RUNNING,
        "Keep list(reader), or make the reader inside the dataset's __iter__.",
    ),
    ("threading", "Thread"): ("thread", "A thread runs only in the process that started it.", PER_WORKER),
    ("subprocess", "Popen"): ("subprocess", "It is a child of the notebook's process.", PER_WORKER),
    ("concurrent.futures._base", "Executor"): ("executor", *_POOL),
    ("multiprocessing.managers", "BaseManager"): (
        "manager",
        "It looks after a process of the notebook's.",
        "Keep only what it made, such as manager.dict().",
    ),
    ("multiprocessing.pool", "Pool"): ("pool", *_POOL),
    ("torch.utils.data.dataloader", "_BaseDataLoaderIter"): (
        "DataLoader iterator",
        _RUNNING,
        "Keep the loader or its dataset, and call iter() where it is used.",
    ),
}


def known_obstacle(cls: type) -> Refusal | None:
    return next((Refusal(*_KNOWN[name]) for name in kinds.lineage(cls) if name in _KNOWN), None)


def kind_of(obj: object) -> str:
    package, name = introspect.package_name(obj).lstrip("_"), introspect.short_name(obj)
    return name if package in ("builtins", "main__", "nbsafe__") else f"{package} {name}"


def unpicklable(obj: object, error: BaseException | None = None) -> Refusal:
    reason = f"It cannot be pickled ({type(error).__name__}: {error})." if error else "It cannot be pickled."
    return Refusal(kind_of(obj), reason, PER_WORKER)


def made_for_fork(obj: object) -> Refusal | None:
    """A lock from the fork context has no name by which a spawned process could open it."""
    attributes = instance_dict(obj)
    locks = [obj, *(instance_dict(held).get("_lock", held) for held in attributes.values())]
    if sys.platform == "win32" or not any(
        getattr(instance_dict(lock).get("_semlock"), "name", "") is None for lock in locks
    ):
        return None
    return Refusal(
        f"multiprocessing {introspect.short_name(obj)}",
        "A SemLock created in a fork context cannot be opened by a spawned process.",
        'Make it with multiprocessing.get_context("spawn"), or after set_start_method("spawn").',
    )


def on_a_device(obj: object) -> str:
    """The device of a tensor that is not in main memory, else the empty string."""
    torch = sys.modules.get("torch")
    if torch is None or not is_a(obj, torch.Tensor):
        return ""
    with torch._C.DisableTorchFunction():
        device = torch._C.TensorBase.device.__get__(obj)
    return "" if device.type in ("cpu", "meta") else str(device)


def device_refusal(device: str) -> Refusal | None:
    if device.startswith("cuda") and sys.platform != "win32":
        return None
    reason = (
        "On Windows, sharing it with workers can zero the notebook's own copy."
        if device.startswith("cuda")
        else ("That device's memory cannot be shared with another process.")
    )
    return Refusal(f"tensor on {device}", reason, GPU_FIX, rule="gpu-tensor")


GPU_FIX = "Keep the dataset's tensors and models on the CPU with .cpu(), and move each batch in the training loop."


def foreseen(obj: object) -> Refusal | None:
    """What pickling `obj` itself is sure to run into, told from its type and without trying."""
    cls = type(obj)
    if reopener := handles.reopener_for(cls):
        try:
            reopener(obj)
        except Refusal as refusal:
            return refusal
        return None
    if c_structures.is_made_from_fields(obj) or kinds.is_stand_in(cls):
        return None
    if introspect.is_definition(obj) or is_a(obj, types.ModuleType) or objects.reducer_for(cls):
        return None
    if kinds.belongs_to_multiprocessing(cls):
        return made_for_fork(obj)
    if device := on_a_device(obj):
        return device_refusal(device)
    if ("_ctypes", "_CData") in kinds.lineage(cls) and _is_a_pointer(obj):
        return unpicklable(obj)
    return known_obstacle(cls) or (unpicklable(obj) if has_hidden_state(cls) else None)


def _is_a_pointer(obj: Any) -> bool:
    return issubclass(type(obj), (ctypes.c_void_p, ctypes.c_char_p, ctypes.c_wchar_p, ctypes._Pointer))


def has_hidden_state(cls: type) -> bool:
    """The test that `object.__reduce_ex__` makes: the object has C fields and no way to save them."""
    tables: list[Any] = [copyreg.dispatch_table, cloudpickle.Pickler.dispatch_table]
    if issubclass(cls, (list, dict, type, types.BuiltinFunctionType)) or any(
        k is cls for table in tables for k in table
    ):
        return False
    hooks = ("__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs__", "__getnewargs_ex__")
    if any(class_attribute(cls, name) is not class_dict(object).get(name, MISSING) for name in hooks):
        return False
    members = [
        member
        for base in introspect.mro(cls)
        if "__slots__" in class_dict(base)
        for member in class_dict(base).values()
    ]
    pointers = sum(type(member) is types.MemberDescriptorType for member in members)
    pointers += (type_field(cls, "__dictoffset__") > 0) + (type_field(cls, "__weakrefoffset__") > 0)
    return bool(type_field(cls, "__basicsize__") > object.__basicsize__ + pointers * struct.calcsize("P"))
