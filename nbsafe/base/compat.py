"""The private names of torch that nbsafe relies on. A torch that lacks one is left alone.

`tests/test_compat.py` resolves them, and lists those of Python and other libraries.
"""

from __future__ import annotations

import contextlib
import inspect
import multiprocessing
import pkgutil
import sys
import threading

_LOADER = "torch.utils.data.dataloader"
_UTILS = "torch.utils.data._utils"

TORCH_NAMES = (
    f"{_LOADER}:DataLoader._index_sampler",
    f"{_LOADER}:_InfiniteConstantSampler",
    f"{_LOADER}:_BaseDataLoaderIter._reset",
    f"{_LOADER}:_BaseDataLoaderIter._next_index",
    f"{_LOADER}:_BaseDataLoaderIter.__next__",
    f"{_LOADER}:_MultiProcessingDataLoaderIter._get_data",
    f"{_LOADER}:_MultiProcessingDataLoaderIter._next_data",
    f"{_UTILS}.worker:_ResumeIteration",
    f"{_LOADER}:_MultiProcessingDataLoaderIter._try_get_data",
    f"{_LOADER}:_MultiProcessingDataLoaderIter._shutdown_workers",
    f"{_UTILS}.worker:_worker_info",
    f"{_UTILS}.worker:ExceptionWrapper",
    f"{_UTILS}.fetch:_MapDatasetFetcher.fetch",
    f"{_UTILS}.fetch:_IterableDatasetFetcher.fetch",
    f"{_UTILS}.collate:collate",
    f"{_UTILS}.collate:collate_tensor_fn",
    f"{_UTILS}.collate:default_collate_fn_map",
    f"{_UTILS}.signal_handling:_set_worker_pids",
    f"{_UTILS}.signal_handling:_set_worker_signal_handlers",
    "torch._utils:ExceptionWrapper.reraise",
    "torch._utils:KeyErrorMessage",
    "torch:Tensor._make_subclass",
    "torch._C:DisableTorchFunction",
    "torch._C:TensorBase",
    "torch._C:_len_torch_function_stack",
    "torch._C:_len_torch_dispatch_stack",
)
# Attributes that `__init__` gives to an iterator with workers, and to a loader.
ITERATOR_ATTRIBUTES = (
    "_shutdown",
    "_workers",
    "_workers_status",
    "_workers_done_event",
    "_worker_result_queue",
    "_index_queues",
    "_task_info",
    "_dataset",
    "_collate_fn",
    "_num_workers",
    "_prefetch_factor",
    "_auto_collation",
    "_data_queue",
    "_pin_memory",
    "_pin_memory_thread",
    "_pin_memory_thread_done_event",
)
LOADER_ATTRIBUTES = ("_iterator", "_dataset_kind", "_IterableDataset_len_called")
# The positions of a worker loop's arguments, the same in torch and torchdata.
DATASET, INDEX_QUEUE, DATA_QUEUE, DONE_EVENT, COLLATE_FN, BASE_SEED, INIT_FN, WORKER_ID = 1, 2, 3, 4, 6, 8, 9, 10
_WORKER_LOOP_PARAMETERS = {
    INDEX_QUEUE: "index_queue",
    DATA_QUEUE: "data_queue",
    DONE_EVENT: "done_event",
    COLLATE_FN: "collate_fn",
    BASE_SEED: "base_seed",
    INIT_FN: "init_fn",
    WORKER_ID: "worker_id",
}


def default_start_method() -> str:
    """Return the method that will be used, found without fixing it as `get_start_method()` would."""
    return multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]


def is_worker_loop(function: object) -> bool:
    """Return whether a function is the loop of torch's or torchdata's workers, going by its parameters."""
    code = getattr(function, "__code__", None)
    if code is None:
        return False
    names = code.co_varnames[: code.co_argcount]
    return all(names[at : at + 1] == (name,) for at, name in _WORKER_LOOP_PARAMETERS.items())


def without_debugger() -> contextlib.AbstractContextManager[object]:
    """Keep the debugger out of the processes that the block starts.

    They would wait for the front end to attach to them, which JupyterLab and VS Code never do.
    """
    return getattr(sys.modules.get("pydevd"), "skip_subprocess_arg_patch", contextlib.nullcontext)()


def keep_running_under_debugger(thread: threading.Thread) -> None:
    """Keep the debugger from suspending a thread when it pauses a cell. The thread might hold a lock just then."""
    vars(thread)["pydev_do_not_trace"] = True


def missing_from_torch() -> list[str]:
    """Return the names that nbsafe needs and the imported torch lacks."""
    missing = []
    for name in TORCH_NAMES:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            missing.append(name)
    if missing:
        return missing
    candidates = filter(inspect.isfunction, vars(pkgutil.resolve_name(f"{_UTILS}:worker")).values())
    if not any(is_worker_loop(inspect.unwrap(function)) for function in candidates):
        missing.append("a worker loop with the known arguments")
    for owner, attributes in ("_MultiProcessingDataLoaderIter", ITERATOR_ATTRIBUTES), ("DataLoader", LOADER_ATTRIBUTES):
        functions = [
            inspect.unwrap(f)
            for f in vars(pkgutil.resolve_name(f"{_LOADER}:{owner}")).values()
            if inspect.isfunction(f)
        ]
        used = {name for function in functions for name in function.__code__.co_names}
        missing += [f"{owner}.{name}" for name in attributes if name not in used]
    return missing
