"""The lists of library names that nbsafe cannot do without, each entry with its reason.

A name stands for a package or a module, and for all that is below it.
"""

from __future__ import annotations

import sys

# They run the notebook, and so have no counterpart in a worker. Nothing of theirs is watched or sent.
OF_THE_KERNEL = frozenset(
    {"nbsafe", "IPython", "ipykernel", "ipywidgets", "matplotlib_inline", "jupyter_client", "comm"}
    # The debugger, which patches `os` and `threading` while it is on.
    | {"debugpy", "pydevd", "_pydevd_bundle", "_pydev_bundle"}
)

# Their data describes one process, and would be wrong in another. Only the user's patches of them are carried.
OF_THE_PROCESS = frozenset(
    # The interpreter's own records.
    {"sys", "importlib", "zipimport", "encodings", "linecache", "inspect", "typing", "typing_extensions", "abc", "re"}
    | {"posix", "nt", "sysconfig", "site", "_strptime", "_colorize"}
    # What `state/process_settings.py` carries by other means, and logging, whose records go to the kernel.
    | {"time", "tempfile", "warnings", "_warnings", "_py_warnings", "logging", "loguru"}
    # Threads, processes and event loops.
    | {"threading", "_thread", "asyncio", "concurrent", "subprocess", "signal", "atexit", "weakref", "psutil"}
    | {"multiprocessing", "multiprocess", "torch.multiprocessing", "torch.distributed"}
    # Devices and compilers, whose tables have twins in C.
    | {"torch.cuda", "torch.xpu", "torch.mps", "torch.library", "torch.jit", "torch.optim", "torch.autograd"}
)

# They are not looked at at all.
NOT_WATCHED = frozenset(
    OF_THE_KERNEL
    # The notebook's own code, which is sent by value.
    | {"__main__", "__mp_main__", "__nbsafe__"}
    # The kernel's plumbing, and the part of importlib that nbsafe patches.
    | {"traitlets", "zmq", "tornado", "cloudpickle", "_frozen_importlib", "_frozen_importlib_external"}
    # The insides of compilers: hundreds of modules, which would cost time at every epoch, and which no dataset uses.
    | {"numba", "llvmlite", "triton", "torchgen", "torch._dynamo", "torch._inductor", "torch._functorch", "torch._ops"}
    | {"torch._library", "torch._jit_internal", "torch.onnx", "torch.ao", "torch._refs", "torch._prims"}
    | {"torch._decomp", "torch._subclasses", "torch._higher_order_ops", "torch._export"}
)

# Every process uses these all the time, and their private state is caches and flags with twins in C.
FOUNDATIONS = frozenset({*sys.stdlib_module_names, "torch", "numpy"})

# The classes whose instances hold no data, and which a library makes again in each process that needs them.
RESOURCES = frozenset(
    {"threading.Thread", "threading.Event", "threading.Condition", "threading.Semaphore"}
    | {"_thread.lock", "_thread.RLock", "_queue.SimpleQueue", "tqdm.std.TqdmDefaultWriteLock"}
    | {"asyncio.events.AbstractEventLoop", "concurrent.futures._base.Executor"}
    | {"multiprocessing.pool.Pool", "multiprocessing.synchronize.SemLock"}
)

# Nearly every dataset in a notebook that imports one of these uses it, and each takes seconds to import.
IMPORTED_AHEAD = ("torch", "torchvision")

# The beginnings of environment variables that compiled code reads as it loads, unseen by Python.
READ_BY_NATIVE_CODE = (
    *("LD_", "DYLD_", "PYTHON", "LC_", "LANG", "OMP_", "MKL_", "OPENBLAS_", "TORCH_", "ATEN_"),
    *("HDF5_", "GDAL_", "PROJ_", "OPENCV_", "NPY_"),
)


def is_among(module: str, names: frozenset[str]) -> bool:
    """Return whether a module, or a package that it is a part of, is in one of these lists."""
    while module and module not in names:
        module = module.rpartition(".")[0]
    return bool(module)
