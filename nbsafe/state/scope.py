"""Which imported state is watched, and which of it is data. These are the only lists of names in this package.

Each entry says whose state belongs to one process, so that it would be wrong or useless in another.
"""

from __future__ import annotations

import functools
import sys
import types

from nbsafe import introspect
from nbsafe.graph import edges, kinds

_UNWATCHED = (
    # The interpreter's own records, and what `process_settings.py` carries by other means.
    *("sys", "importlib", "_frozen_importlib", "_frozen_importlib_external", "zipimport", "encodings", "linecache"),
    *(
        "inspect",
        "typing",
        "typing_extensions",
        "abc",
        "re",
        "time",
        "tempfile",
        "warnings",
        "_warnings",
        "_py_warnings",
    ),
    *("logging", "posix", "nt", "sysconfig", "site", "_strptime", "_colorize"),
    # Threads, processes and event loops.
    *(
        "threading",
        "asyncio",
        "concurrent",
        "subprocess",
        "signal",
        "atexit",
        "weakref",
        "multiprocessing",
        "multiprocess",
    ),
    # The notebook, its kernel and nbsafe.
    *("__main__", "__mp_main__", "__nbsafe__", "nbsafe", "IPython", "ipykernel", "ipywidgets", "traitlets", "zmq"),
    *("tornado", "jupyter_client", "comm", "debugpy", "matplotlib_inline", "psutil", "cloudpickle", "loguru"),
    # Compilers and devices. Their tables have twins in C, and hold nothing of a dataset's.
    *("numba", "llvmlite", "triton", "torchgen", "torch._dynamo", "torch._inductor", "torch._functorch", "torch._ops"),
    *("torch.library", "torch._library", "torch.jit", "torch._jit_internal", "torch.cuda", "torch.xpu", "torch.mps"),
    *("torch.distributed", "torch.multiprocessing", "torch.optim", "torch.autograd", "torch.onnx", "torch.ao"),
    *("torch._refs", "torch._prims", "torch._decomp", "torch._subclasses", "torch._higher_order_ops", "torch._export"),
)
_UNWATCHED_PREFIXES = tuple(f"{name}." for name in _UNWATCHED)
# Every process uses these all the time, and their private state is caches and flags with twins in C.
_FOUNDATIONS = frozenset({*sys.stdlib_module_names, "torch", "numpy"})
_RESOURCES = frozenset(
    {("threading", name) for name in ("Thread", "Event", "Condition", "Semaphore")}
    | {("_thread", "lock"), ("_thread", "RLock"), ("_queue", "SimpleQueue")}
    | {("asyncio.events", "AbstractEventLoop"), ("concurrent.futures._base", "Executor")}
    | {
        ("multiprocessing.pool", "Pool"),
        ("multiprocessing.synchronize", "SemLock"),
        ("tqdm.std", "TqdmDefaultWriteLock"),
    }
)
_OF_THE_KERNEL = frozenset({"nbsafe", "IPython", "ipykernel", "ipywidgets", "matplotlib_inline", "logging"})


@functools.lru_cache(maxsize=16384)
def is_watched(module: str) -> bool:
    return not f"{module}.".startswith(_UNWATCHED_PREFIXES)


def is_foundation(package: str) -> bool:
    return package in _FOUNDATIONS


def is_resource(value: object, depth: int = 2) -> bool:
    """Whether it is a thread, a lock, a pool or an event loop, or a plain container of nothing else."""
    if introspect.is_exactly(value, list, tuple, set, dict):
        items = [item for step, _, item in edges.contents(value, 16)[0] if step == "item" and item is not None]
        return bool(items) and depth > 0 and all(is_resource(item, depth - 1) for item in items)
    return not introspect.is_definition(value) and not _RESOURCES.isdisjoint(kinds.lineage(type(value)))


def is_the_kernels(value: object) -> bool:
    """A function goes by its globals, since a wrapper claims the module of what it wraps."""
    home = (
        str(value.__globals__.get("__name__")) if type(value) is types.FunctionType else introspect.module_name(value)
    )
    return home.partition(".")[0] in _OF_THE_KERNEL and not kinds.is_stand_in(type(value))
