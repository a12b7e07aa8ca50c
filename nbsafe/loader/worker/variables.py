"""The variables of a worker's frames, on their way to the debugger in the kernel.

A value comes back as a copy. A large part of the dataset need not come back, since the kernel has it too.
"""

from __future__ import annotations

import contextlib
import copyreg
import functools
import io
import pickle
import reprlib
import types
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from nbsafe.base import introspect, origins
from nbsafe.base.introspect import MISSING, instance_dict
from nbsafe.graph.walk import Node
from nbsafe.loader.worker.batch_sending import BatchPickler
from nbsafe.transport import objects
from nbsafe.transport.reach import reach_of

# The second is enough for a photograph as a tensor of floats.
_LARGEST_PART_OF_THE_DATASET, _LARGEST_VALUE, _MOST_BYTES = 1 << 20, 64 << 20, 128 << 20
_short = reprlib.Repr()
_short.maxother = _short.maxstring = 400
# The steps to an object from the dataset or from a global, each a kind and a label.
Path = tuple[tuple[str, Any], ...]


class Described:
    """Stands in for a variable that could not be copied. It has its `repr`, and its attributes."""

    def __init__(self, text: str, why: str, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes, __text__=text, __why__=why)

    def __repr__(self) -> str:
        return "{__text__} (only its repr: {__why__})".format_map(vars(self))

    def _refuse(self, *args: object) -> NoReturn:
        raise TypeError(
            f"This value stayed in the worker, because {vars(self)['__why__']}. To look at it, put breakpoint() "
            "there, or load that sample in a cell."
        )

    __getitem__ = __call__ = __iter__ = _refuse


@dataclass
class Variable:
    """A variable's pickle if it has one. Else it has its `repr`, its attributes and its place in the dataset."""

    text: str
    pickled: bytes | None = None
    why: str = "it could not be loaded in the notebook"
    attributes: dict[str, Variable] = field(default_factory=dict)
    path: Path | None = None
    kind: tuple[str, int | None] = ("", None)

    def value(self, dataset: object) -> Any:
        with contextlib.suppress(Exception):
            return pickle.loads(self.pickled or b"")
        attributes = {name: each.value(dataset) for name, each in self.attributes.items()}
        own = MISSING if self.path is None else _follow(self.path, dataset)
        if own is MISSING or _kind_of(own) != self.kind:
            return Described(self.text, self.why, attributes)
        if origins.is_users_code(type(own)) and attributes and not hasattr(own, "__del__"):
            # The worker may have assigned other attributes than the kernel's object has.
            with contextlib.suppress(TypeError):
                instance_dict(twin := object.__new__(type(own))).update(attributes)
                return twin
        return own


def _kind_of(value: Any) -> tuple[str, int | None]:
    """Return what must be equal in the kernel for its object to stand for the worker's."""
    length = None
    with contextlib.suppress(Exception):
        length = None if origins.is_users_code(type(value)) else len(value)
    return introspect.short_name(value), length


def _follow(path: Path, dataset: object) -> Any:
    found: Any = dataset
    with contextlib.suppress(Exception):
        for step, label in path:
            if step == "global":
                found = origins.notebook.namespace[label]
            else:
                found = found[label] if step == "item" else introspect.attribute(found, label)
        return found
    return MISSING


def _path_of(node: Node) -> Path | None:
    if node.parent is None:
        return ()
    if node.step == "global":
        return (("global", node.label),)
    start = _path_of(node.parent)
    return (*start, (node.step, node.label)) if start is not None and node.step_in_code else None


class _Bounded(io.BytesIO):
    """A buffer that refuses to grow beyond a limit."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self.limit = limit

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self.limit:
            raise OverflowError
        return super().write(data)


class _ByValue(BatchPickler):
    """Pickles by value alone, since the worker may be gone by the time that the user looks."""

    limit = 0

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, torch.Tensor):
            if obj.numel() * obj.element_size() > self.limit:
                raise OverflowError
            return obj.detach().cpu().clone().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        # In the kernel, a copy's `__del__` or `__setstate__` might delete the folder that the original uses.
        hooks = objects.overrides(type(obj), "__setstate__", "__reduce__", "__reduce_ex__")
        if hasattr(type(obj), "__del__") or any(map(origins.is_users_code, hooks)):
            raise TypeError
        return super().reducer_override(obj)


class Copier:
    """Copies the variables of one traceback, as far as there is room."""

    def __init__(self) -> None:
        self._bytes_left = _MOST_BYTES

    @functools.cached_property
    def _nodes(self) -> dict[int, Node]:
        worker = torch.utils.data.get_worker_info()
        return {id(node.obj): node for node in reversed(reach_of({"": worker.dataset}).nodes)} if worker else {}

    def variable(self, value: Any, *, with_attributes: bool = True) -> Variable:
        made = Variable(f"<{introspect.short_name(value)} object>")
        with contextlib.suppress(Exception):
            made.text = _short.repr(value)
        path = _path_of(self._nodes[id(value)]) if id(value) in self._nodes else None
        limit = min(self._bytes_left, _LARGEST_VALUE if path is None else _LARGEST_PART_OF_THE_DATASET)
        try:
            # With this protocol an array is written from its own memory, and so is refused without a copy.
            pickler = _ByValue(output := _Bounded(limit), 5)
            pickler.dispatch_table, pickler.limit = copyreg.dispatch_table, limit
            pickler.dump(value)
        except OverflowError:
            made.why = "it is too large to copy"
        except Exception:
            made.why = "it cannot be copied"
        else:
            self._bytes_left -= output.tell()
            made.pickled = output.getvalue()
            return made
        made.path, made.kind = path, _kind_of(value)
        attributes = dict(instance_dict(value)) if with_attributes and not isinstance(value, types.ModuleType) else {}
        if path is not None and not origins.is_users_code(type(value)):
            attributes = {}
        with contextlib.suppress(Exception):
            if hasattr(type(value), "shape") and not origins.is_users_code(type(value)):
                attributes["shape"] = value.shape
                attributes["dtype"] = value.dtype
        made.attributes = {name: self.variable(each, with_attributes=False) for name, each in attributes.items()}
        return made
