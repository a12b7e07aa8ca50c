"""The private names of other libraries that nbsafe relies on.

The tests resolve every name here, so a release that moves one fails there by name. At run time a torch
that lacks one of its names is left alone.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import multiprocessing
import sys
from typing import Any

_LOADER = "torch.utils.data.dataloader"
_UTILS = "torch.utils.data._utils"

TORCH_NAMES = (
    f"{_LOADER}:DataLoader._index_sampler",
    f"{_LOADER}:_InfiniteConstantSampler",
    f"{_LOADER}:_BaseDataLoaderIter._reset",
    f"{_LOADER}:_BaseDataLoaderIter._next_index",
    f"{_LOADER}:_BaseDataLoaderIter.__next__",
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
)
LOADER_ATTRIBUTES = ("_iterator", "_dataset_kind", "_IterableDataset_len_called")
# The positions of a worker loop's arguments, the same in torch and torchdata.
DATASET, INDEX_QUEUE, DATA_QUEUE, DONE_EVENT, COLLATE_FN, INIT_FN, WORKER_ID = 1, 2, 3, 4, 6, 9, 10
_WORKER_LOOP_PARAMETERS = {
    INDEX_QUEUE: "index_queue",
    DATA_QUEUE: "data_queue",
    DONE_EVENT: "done_event",
    COLLATE_FN: "collate_fn",
    INIT_FN: "init_fn",
    WORKER_ID: "worker_id",
}

PYTHON_NAMES = (
    "abc:_abc_init",
    "abc:_get_dump",
    "ctypes:_Pointer",
    "ctypes:c_int._type_",
    "multiprocessing.heap:BufferWrapper._heap._arenas",
    "multiprocessing.pool:Pool._handle_results",
    "multiprocessing.pool:Pool._join_exited_workers",
    "functools:_lru_cache_wrapper",
    "importlib._bootstrap:_exec",
    "importlib._bootstrap:_load_unlocked",
    "multiprocessing.connection:Connection._recv",
    "multiprocessing.process:_current_process._config",
    "multiprocessing.process:_parent_process",
    "multiprocessing.process:_ParentProcess",
    "multiprocessing.process:BaseProcess._bootstrap",
    "multiprocessing.process:BaseProcess._Popen",
    "multiprocessing.reduction:ForkingPickler._extra_reducers",
    "multiprocessing.resource_tracker:_resource_tracker._fd",
    "multiprocessing.util:_run_finalizers",
    "multiprocessing.util:_args_from_interpreter_flags",
    "os:environ._data",
    "random:_inst",
    "random:_urandom",
    "sys:_base_executable",
    "sys:_current_frames",
    "tarfile:_Stream",
    "threading:_DummyThread",
    "typing:_cleanups",
)
INSTANCE_ATTRIBUTES = {
    "queue": ("_reader", "_writer", "_thread", "_ignore_epipe", "_notempty", "_sem", "_wlock", "_rlock"),
    "bit generator": ("_seed_seq",),
    "structure": ("_fields_",),
    "array type": ("_length_",),
    "started process": ("_sentinel",),
    "event": ("_flag._semlock._is_zero",),
    "process": ("_target", "_args", "_popen", "_parent_pid", "_closed", "_start_method", "_identity", "_config"),
    "iterator without workers": ("_dataset_fetcher", "_base_seed", "_sampler_iter", "_num_yielded"),
    "sampler": ("_num_samples",),
    "context": ("_name",),
    "shared value": ("_lock", "_obj._wrapper"),
    "shared block": ("_fd",),
    "arena": ("_state",) if sys.platform == "win32" else ("fd",),
    "loader": ("_DataLoader__multiprocessing_context",),
    "typed storage": ("_untyped_storage",),
    "memmap": ("_mmap",),
    "abstract class": ("_abc_impl",),
    "enum": ("_member_map_",),
    "dispatcher": ("_clear_cache",),
    "namespace package": ("__spec__.submodule_search_locations._path",),
    "lzma file": ("_fp", "_buffer.raw._decomp_args"),
    "zip member": ("_pwd", "_fileobj._close", "_fileobj._file"),
    "compiler": ("_filename_map",),
    "magic": ("_ipython_magic_no_var_expand",),
    "frame": ("_mgr",),
    "categorical": ("_ndarray",),
    "image": ("_fp", "_size", "_mode"),
    "joined variable": ("_mastervar", "_dset._cdf"),
}
OTHER_NAMES = (
    "numpy.random.mtrand:_rand",
    "dill._dill:_locate_function",
    "dill._dill:_import_module",
    "torch._weights_only_unpickler:_get_user_allowed_globals",
    "torch:Tensor._version",
    "numba.core.dispatcher:Dispatcher._reduce_states",
    "netCDF4._netCDF4:_Variable",
    "pandas._config.config:_deprecated_options",
    "pandas._config.config:_registered_options",
)


def private(name: str) -> Any:
    """Return the object that `module:dotted.name` stands for."""
    module, _, path = name.partition(":")
    return functools.reduce(getattr, path.split("."), importlib.import_module(module))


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


def missing_from_torch() -> list[str]:
    """Return the names that nbsafe needs and the imported torch lacks."""
    missing = []
    for name in TORCH_NAMES:
        try:
            private(name)
        except (ImportError, AttributeError):
            missing.append(name)
    if missing:
        return missing
    candidates = filter(inspect.isfunction, vars(private(f"{_UTILS}:worker")).values())
    if not any(is_worker_loop(inspect.unwrap(function)) for function in candidates):
        missing.append("a worker loop with the known arguments")
    for owner, attributes in ("_MultiProcessingDataLoaderIter", ITERATOR_ATTRIBUTES), ("DataLoader", LOADER_ATTRIBUTES):
        functions = [inspect.unwrap(f) for f in vars(private(f"{_LOADER}:{owner}")).values() if inspect.isfunction(f)]
        used = {name for function in functions for name in function.__code__.co_names}
        missing += [f"{owner}.{name}" for name in attributes if name not in used]
    return missing
