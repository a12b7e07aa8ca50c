"""In a worker: pickle a batch for the kernel, through shared memory where that pays and there is room."""

from __future__ import annotations

import contextlib
import ctypes
import io
import os
import pickle
import shutil
import sys
from collections.abc import Callable
from multiprocessing import reduction
from typing import Any

import torch
from torch.multiprocessing import reductions

from nbsafe.base import introspect, origins, receiver
from nbsafe.base.findings import NbSafeError
from nbsafe.graph import memory
from nbsafe.transport import finalizers, messages, obstacles, tokens
from nbsafe.transport.reach import reach_of
from nbsafe.workers import crashes

_OF_EVERY_TENSOR = frozenset(
    map(id, (*vars(reductions).values(), torch.Tensor, torch.UntypedStorage, torch.TypedStorage))
)
_MARGIN = 8
# Up to this size, copying a tensor through the pipe costs less than making shared memory and passing its handle.
LARGEST_COPIED = 128 << 10


class BatchPickler(reduction.ForkingPickler):
    """Pickles what a worker sends to the kernel."""

    is_forked = False
    latest: object = None

    def reducer_override(self, obj: Any) -> Any:
        self.latest = obj
        if isinstance(obj, torch.Tensor):
            return self._reduce_tensor(obj)
        if type(obj) is torch.UntypedStorage:
            return _reduce_storage(obj)
        if id(obj) in _OF_EVERY_TENSOR or obj is _storage_with or obj is _received:
            return NotImplemented
        if not callable(obj) or not messages.needs_help(obj):
            if not origins.is_users_code(type(obj)):
                return NotImplemented
            return finalizers.for_the_kernel(obj, messages.reduce_instance(self, obj), self.dispatch_table)
        if self.is_forked and not tokens.known(obj) and _is_found_by_name(obj):
            return NotImplemented
        return messages.reduce_from_child(obj, only_to_parent=True)

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        """Reduce a copy of a tensor that views the dataset's memory, and leave any other to torch.

        Sharing a tensor moves its whole storage, so one sample would take all of the dataset along.
        """
        if sys.platform == "win32" and tensor.is_cuda:
            raise RuntimeError("Windows cannot share a CUDA tensor between processes.")
        if tensor.layout != torch.strided or tensor.is_nested or not tensor.is_cpu or tensor.requires_grad:
            return NotImplemented
        with torch._C.DisableTorchFunction():
            # torch's reducer forgets these two flags, and the values would come back with the wrong sign.
            is_lazy = tensor.is_conj() or tensor.is_neg()
            address = tensor.untyped_storage().data_ptr()
            if not is_lazy and not any(address in span for span in receiver.current.memory_spans):
                return NotImplemented
            copy = torch.Tensor._make_subclass(type(tensor), tensor.detach().clone())
        vars(copy).update(vars(tensor))
        reducer = self.dispatch_table.get(type(copy))
        return reducer(copy) if reducer else copy.__reduce_ex__(pickle.DEFAULT_PROTOCOL)


def _reduce_storage(storage: torch.UntypedStorage) -> Any:
    """Send a large storage through shared memory, and by value if that or the descriptors for it run short."""
    if storage.device.type != "cpu":
        return NotImplemented
    if storage.is_shared() or (storage.nbytes() > LARGEST_COPIED and can_share(storage.nbytes())):
        with contextlib.suppress(RuntimeError, OSError):
            return _received, reductions.reduce_storage(storage)
    return _storage_with, (bytes(memory.bytes_at(storage.data_ptr(), storage.nbytes())),)


def can_share(size: int) -> bool:
    """Whether shared memory has room for a block, with some to spare for the other workers."""
    with contextlib.suppress(OSError):
        if sys.platform == "linux" and shutil.disk_usage("/dev/shm").free < _MARGIN * size:
            return False
    return not _are_descriptors_short()


def _are_descriptors_short() -> bool:
    """Whether half of those that this process may open are in use. A new one gets the lowest free number."""
    if sys.platform == "win32":
        return False
    try:
        os.close(lowest := os.open(os.devnull, os.O_RDONLY))
    except OSError:
        return True
    return 0 < os.sysconf("SC_OPEN_MAX") < 2 * lowest


def _received(rebuild: Callable[..., torch.UntypedStorage], args: tuple[Any, ...]) -> torch.UntypedStorage:
    """Rebuild a shared storage in the kernel, and copy it if descriptors run short, since each holds one."""
    storage = rebuild(*args)
    return storage.clone() if _are_descriptors_short() else storage


def _storage_with(content: bytes) -> torch.UntypedStorage:
    storage = torch.UntypedStorage(len(content))
    ctypes.memmove(storage.data_ptr(), content, len(content))
    return storage


def _is_found_by_name(definition: Any) -> bool:
    found: Any = sys.modules.get(definition.__module__)
    for part in definition.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is definition


def dumps(message: object, *, is_forked: bool) -> bytes:
    output = io.BytesIO()
    pickler = BatchPickler(output)
    pickler.is_forked = is_forked
    try:
        pickler.dump(message)
    except Exception as error:
        raise _cannot_return(message, pickler.latest, error) from None
    return output.getvalue()


def _cannot_return(message: Any, culprit: object, error: Exception) -> NbSafeError:
    if advice := crashes.advice_for(error):
        return NbSafeError(f"A batch could not be sent to the notebook: {error}\n{advice}")
    reach = reach_of({"batch": message[1] if type(message) is tuple else message}, exhaustive=True, follow_code=False)
    node = next((node for node in reach.nodes if node.obj is culprit), None)
    node = node or next((node for node in reach.nodes if obstacles.foreseen(node.obj)), None)
    what = f"{node.path} ({introspect.short_name(node.obj)})" if node else "Something in the batch"
    # On some devices it is the tensor's storage that fails.
    if getattr(culprit, "is_cuda", False) is True or (node and obstacles.on_a_device(node.obj)):
        fix = "Return tensor.cpu(), and move the batch to the device in the training loop."
    elif node and isinstance(node.obj, torch.Tensor) and node.obj.requires_grad:
        fix = "Return tensor.detach(), or compute it under torch.no_grad()."
    else:
        fix = (
            "Return plain data from __getitem__ and collate_fn: list(...) of a generator, what a file holds, and so on."
        )
    return NbSafeError(f"{what} cannot be sent from a worker to the notebook: {error}\nFix: {fix}")
