"""Objects that can never cross to another process, each with a fix that is right for it."""

from __future__ import annotations

import ctypes
import io
import re
import sys
import types

from nbsafe import handles
from nbsafe.base import introspect, origins
from nbsafe.base.introspect import instance_dict, is_a, is_function, is_tensor
from nbsafe.base.reductions import PER_WORKER, Refusal
from nbsafe.graph import kinds, memory
from nbsafe.graph.walk import Node
from nbsafe.handles import files
from nbsafe.handles.reopening import writable
from nbsafe.transport import objects, type_hints
from nbsafe.transport.objects import has_hidden_state as has_hidden_state

GPU_FIX = "Keep the dataset's tensors and models on the CPU with .cpu(), and move each batch in the training loop."
_EMPTYING_MODE = re.compile(r"w[bt+]*([:|]\w*)?")
_RUNNING = "It is a computation in progress, which cannot be copied."
_GENERATOR = _RUNNING, "Keep list(...) of it, or call the generator's function inside the dataset's __iter__."
_POOL = (
    "Its threads or processes exist only in the notebook's process.",
    "Remove it from the dataset: workers already load in parallel. Or: " + PER_WORKER,
)
_KNOWN: dict[str, tuple[str, str, str]] = {
    "builtins.generator": ("generator", *_GENERATOR),
    "builtins.async_generator": ("async generator", *_GENERATOR),
    "builtins.coroutine": ("coroutine", _RUNNING, "Await it in the notebook and keep its result."),
    "builtins.frame": ("frame", _RUNNING, "Keep the values that you need from it."),
    "builtins.traceback": ("traceback", _RUNNING, "Keep its text: traceback.format_tb(...)."),
    "_csv.reader": (
        "csv reader",
        _RUNNING,
        "Keep list(reader), or make the reader inside the dataset's __iter__.",
    ),
    "h5py._objects.ObjectID": (
        "part of an h5py file",
        "It is open only here.",
        "Keep dict(...) of attributes, or the group.",
    ),
    "threading.Thread": ("thread", "A thread runs only in the process that started it.", PER_WORKER),
    "subprocess.Popen": ("subprocess", "It is a child of the notebook's process.", PER_WORKER),
    "concurrent.futures._base.Executor": ("executor", *_POOL),
    "multiprocessing.managers.BaseManager": (
        "manager",
        "It looks after a process of the notebook's.",
        "Keep only what it made, such as manager.dict().",
    ),
    "multiprocessing.pool.Pool": ("pool", *_POOL),
    "torch.utils.data.dataloader._BaseDataLoaderIter": (
        "DataLoader iterator",
        _RUNNING,
        "Keep the loader or its dataset, and call iter() where it is used.",
    ),
}


class Blocked(Exception):
    """Objects that workers need cannot cross. Each comes with where it was found."""

    def __init__(self, causes: list[tuple[Node, Refusal]]) -> None:
        super().__init__("; ".join(f"{node.path}: {refusal}" for node, refusal in causes))
        self.causes = causes


def known_obstacle(cls: type) -> Refusal | None:
    words = kinds.look_up(cls, _KNOWN)
    return Refusal(*words) if words else None


def kind_of(obj: object) -> str:
    package, name = introspect.package_name(obj).lstrip("_"), introspect.short_name(obj)
    return name if package in ("builtins", "main__", "nbsafe__") else f"{package} {name}"


def unpicklable(obj: object, error: BaseException | None = None) -> Refusal:
    reason = f"It cannot be pickled ({type(error).__name__}: {error})." if error else "It cannot be pickled."
    return Refusal(kind_of(obj), reason, PER_WORKER)


def of_a_whole_pickle(error: Exception) -> Refusal:
    """Explain an error that pickle raised itself, and so names no object."""
    if isinstance(error.__cause__, RecursionError):
        fix = "Store it flat, such as a list of nodes that refer to each other by position."
        return Refusal("deeply nested data", "It is nested too deeply to be pickled.", fix)
    fix = "Create that object in the worker: in worker_init_fn, or on first use in __getitem__."
    return Refusal("an object", f"It cannot be pickled ({error}).", fix)


def made_for_fork(obj: object) -> Refusal | None:
    """Refuse a lock from the fork context, which has no name by which a spawned process could open it."""
    locks = [obj, *(instance_dict(part).get("_lock", part) for part in instance_dict(obj).values())]
    names = [getattr(instance_dict(lock).get("_semlock"), "name", "") for lock in locks]
    if sys.platform == "win32" or None not in names:
        return None
    return Refusal(
        f"multiprocessing {introspect.short_name(obj)}",
        "A SemLock created in a fork context cannot be opened by a spawned process.",
        'Make it with multiprocessing.get_context("spawn"), or after set_start_method("spawn").',
    )


def reopens_for_writing(obj: object) -> Refusal | None:
    """Refuse a library's object whose `__setstate__` would open its file with a mode that empties it."""
    setter = introspect.class_attribute(type(obj), "__setstate__")
    if not is_function(setter) or origins.is_users_code(setter):
        return None
    modes = [value for name, value in instance_dict(obj).items() if str(name).endswith("mode") and type(value) is str]
    # One that knows of this goes over to appending.
    if any(map(_EMPTYING_MODE.fullmatch, modes)) and "a" not in introspect.code_names(setter.__code__).words:
        return writable(kind_of(obj), 'mode "r"')
    return None


def may_be_opened_again(handle: object, refusal: Refusal) -> bool:
    """Whether a refused handle's own line can run again in a worker, and neither lose nor miss data.

    Of those that write, only one that shows a mode which keeps its file can.
    """
    if not refusal.holds_writes:
        return True
    if raw := files.raw_file(handle):
        return raw.mode.startswith("a") and is_a(handle, (io.FileIO, io.BufferedIOBase, io.TextIOWrapper))
    return "numpy.memmap" in kinds.lineage(type(handle)) and instance_dict(handle).get("mode") == "r+"


def on_a_device(obj: object) -> str:
    """Return the device of a tensor that is not in main memory, else the empty string."""
    if not is_tensor(obj):
        return ""
    with memory.without_tensor_hooks():
        device = sys.modules["torch"]._C.TensorBase.device.__get__(obj)
    return "" if device.type in ("cpu", "meta") else str(device)


def device_refusal(device: str) -> Refusal | None:
    reason = "That device's memory cannot be shared with another process."
    if device.startswith("cuda"):
        if sys.platform != "win32":
            return None
        reason = "On Windows, sharing it with workers can zero the notebook's own copy."
    return Refusal(f"tensor on {device}", reason, GPU_FIX, rule="gpu-tensor")


def foreseen(obj: object) -> Refusal | None:
    """Return what pickling `obj` itself is sure to run into, told from its type and without trying."""
    cls = type(obj)
    if reopener := handles.reopener_for(cls):
        try:
            reopener(obj)
        except Refusal as refusal:
            return refusal
        return None
    if is_a(obj, (type, types.FunctionType, types.ModuleType)) or kinds.is_stand_in(cls) or objects.reducer_for(cls):
        return None
    if introspect.short_name(cls) in (*type_hints.NAMED, "CField"):
        return None
    if kinds.belongs_to_multiprocessing(cls):
        return made_for_fork(obj)
    if device := on_a_device(obj):
        return device_refusal(device)
    is_a_pointer = is_a(obj, (ctypes.c_void_p, ctypes.c_char_p, ctypes.c_wchar_p, ctypes._Pointer))
    return (
        known_obstacle(cls)
        or reopens_for_writing(obj)
        or (unpicklable(obj) if is_a_pointer or has_hidden_state(cls) else None)
    )
