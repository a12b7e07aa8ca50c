"""In a worker: send batches to the kernel.

A queue pickles in its feeder thread, which on a failure prints and drops the batch, and torch then waits for
it for ever. Here a batch is pickled before it is queued, so that an error can go in its place.
"""

from __future__ import annotations

import contextlib
import ctypes
import io
import pickle
import sys
from collections.abc import Callable
from multiprocessing import reduction
from typing import Any

import torch
from torch.multiprocessing import reductions

from nbsafe import introspect, origins, receiver
from nbsafe.findings import NbSafeError
from nbsafe.loader.worker import current_samples
from nbsafe.loader.worker.failures import WorkerFailure
from nbsafe.reductions import Call
from nbsafe.transport import messages, obstacles, tokens
from nbsafe.transport.reach import reach_of
from nbsafe.workers import crashes
from nbsafe.workers.child.output import Output

_OF_EVERY_TENSOR = frozenset(
    map(id, (*vars(reductions).values(), torch.Tensor, torch.UntypedStorage, torch.TypedStorage))
)
_SMALL_MESSAGE = 2048
# Up to this size, copying a tensor through the pipe costs less than making shared memory and passing its handle.
LARGEST_COPIED = 128 << 10


class _BatchPickler(reduction.ForkingPickler):
    is_forked = False
    latest: object = None

    def reducer_override(self, obj: Any) -> Any:
        self.latest = obj
        if isinstance(obj, torch.Tensor):
            return self._reduce_tensor(obj)
        if type(obj) is torch.UntypedStorage:
            return _reduce_storage(obj)
        if id(obj) in _OF_EVERY_TENSOR or obj is _storage_with:
            return NotImplemented
        if not callable(obj) or not messages.needs_help(obj):
            return messages.reduce_instance(self, obj) if origins.is_notebook_code(type(obj)) else NotImplemented
        if self.is_forked and not tokens.known(obj) and _is_found_by_name(obj):
            return NotImplemented
        return messages.reduce_from_child(obj, only_to_parent=True)

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        """Sharing a tensor moves its whole storage, so one sample would take all of the dataset along."""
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
    if storage.nbytes() > LARGEST_COPIED or storage.device.type != "cpu" or storage.is_shared():
        return NotImplemented
    return _storage_with, (ctypes.string_at(storage.data_ptr(), storage.nbytes()),)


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
    pickler = _BatchPickler(output)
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
    if isinstance(culprit, torch.Tensor) and (culprit.is_cuda or not culprit.is_cpu):
        fix = "Return tensor.cpu(), and move the batch to the device in the training loop."
    elif node and isinstance(node.obj, torch.Tensor) and node.obj.requires_grad:
        fix = "Return tensor.detach(), or compute it under torch.no_grad()."
    else:
        fix = (
            "Return plain data from __getitem__ and collate_fn: list(...) of a generator, what a file holds, and so on."
        )
    return NbSafeError(f"{what} cannot be sent from a worker to the notebook: {error}\nFix: {fix}")


class Returns:
    """Takes the place of the result queue in torch's loop."""

    def __init__(
        self, results: Any, done: Any, output: Output, before_sending: Callable[[], None], *, is_forked: bool
    ) -> None:
        self._before_sending = before_sending
        self._results, self._done, self._output, self._is_forked = results, done, output, is_forked
        results._ignore_epipe = True
        results._reader.close()

    def put(self, message: tuple[Any, Any]) -> None:
        # What was printed for a batch is there to be shown by the time that the batch arrives.
        self._before_sending()
        self._output.flush()
        if self._done.is_set():
            return
        try:
            pickled = dumps(message, is_forked=self._is_forked)
        except NbSafeError as error:
            failure = WorkerFailure.plain(
                f"{error}\nThe batch held {current_samples.in_hand()}." if current_samples.in_hand() else error
            )
            if type(message[0]) is not int:
                self._output.event("failure", pickle.dumps(failure))
                return
            pickled = pickle.dumps((message[0], failure))
        results = self._results
        if sys.platform == "win32" or len(pickled) > _SMALL_MESSAGE or results._thread is not None:
            results.put(Call(pickle.loads, pickled))
            return
        # The pipe has room for it, so it needs no feeder thread.
        results._sem.acquire()
        with contextlib.suppress(BrokenPipeError), results._wlock:
            results._writer.send_bytes(pickled)

    def cancel_join_thread(self) -> None:
        self._results.cancel_join_thread()

    def close(self) -> None:
        self._results.close()

    def finish(self, seconds: float) -> bool:
        """Whether the feeder thread has ended."""
        self._results.close()
        if (feeder := self._results._thread) is not None:
            feeder.join(seconds)
            if feeder.is_alive():
                return False
        self._results._writer.close()
        return True
