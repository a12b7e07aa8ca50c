"""The patches of multiprocessing, and of its twin `multiprocess`: how a process starts, and how messages pickle."""

from __future__ import annotations

import contextlib
import functools
import importlib
import operator
import os
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from nbsafe.base import compat, introspect, origins
from nbsafe.base.findings import NbSafeError
from nbsafe.base.origins import notebook
from nbsafe.base.patching import Patches
from nbsafe.base.reductions import Call
from nbsafe.base.settings import settings
from nbsafe.sidecar import other_picklers

Start = Callable[[Any], None]
is_a_loaders_worker = False
# The children that messages may go to, with whether each was forked.
_children: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def install(patches: Patches, package: types.ModuleType) -> None:
    """Patch `multiprocessing` or `multiprocess`."""
    process, spawn, reduction = (
        importlib.import_module(f"{package.__name__}.{name}") for name in ("process", "spawn", "reduction")
    )
    patches.set(process.BaseProcess, "start", _starter(package, process.BaseProcess.start))
    patches.set(spawn, "get_preparation_data", _without_main(spawn.get_preparation_data))
    patches.when_imported(f"{package.__name__}.pool", functools.partial(_patch_pools, patches))
    earlier = getattr(reduction.ForkingPickler, "reducer_override", None)

    def reducer_override(pickler: Any, obj: object) -> Any:
        if (
            other_picklers.sent_by_dill
            and callable(obj)
            and settings.repair
            and not hasattr(pickler, "_nbsafe_has_told")
        ):
            vars(pickler)["_nbsafe_has_told"] = True
            return _after_globals_for_dill(package, obj)
        reduced = _reduce_notebook_code(package, obj) if callable(obj) and settings.repair else NotImplemented
        if reduced is NotImplemented and settings.repair and origins.is_notebook_code(type(obj)):
            from nbsafe.transport import messages

            reduced = messages.reduce_instance(pickler, obj)
        return earlier(pickler, obj) if earlier and reduced is NotImplemented else reduced

    patches.set(reduction.ForkingPickler, "reducer_override", reducer_override)


def _patch_pools(patches: Patches, module: types.ModuleType) -> None:
    from nbsafe.processes import pools

    pools.install(patches, module)


def _works_for_a_pool(process: Any) -> bool:
    target = getattr(process, "_target", None)
    home = getattr(getattr(target, "func", target), "__module__", None)
    return str(home).endswith((".pool_worker", "concurrent.futures.process"))


def _with_own_offsets(process: Any) -> None:
    """Give a pool's forked worker a position of its own in every open file, so that others do not move it."""
    from nbsafe.workers import file_offsets

    process._target = functools.partial(file_offsets.run_with_own, file_offsets.of_open_files(), process._target)


def start_loader_worker(stock: Start, process: Any, method: str) -> None:
    """Start a loader's worker. `loader/patches.py` replaces this once torch is imported."""
    stock(process)


def _starter(package: Any, stock: Start) -> Start:
    """Return the one wrapper of `BaseProcess.start`."""

    @functools.wraps(stock)
    def start(process: Any) -> None:
        method = getattr(process, "_start_method", None) or package.get_start_method()
        # Other contexts, such as loky's, have their own way of sending code.
        if not settings.repair or method not in ("fork", "spawn", "forkserver") or process._popen is not None:
            return stock(process)
        with compat.without_debugger(), _children_allowed(package):
            if compat.is_worker_loop(getattr(process, "_target", None)):
                return start_loader_worker(stock, process, method)
            _children[process] = method == "fork"
            if method == "fork":
                if _works_for_a_pool(process):
                    _with_own_offsets(process)
                return stock(process)
            from nbsafe.processes import spawning

            return spawning.start(package, process, stock, is_a_pools=_works_for_a_pool(process))

    return start


@contextlib.contextmanager
def _children_allowed(package: Any) -> Iterator[None]:
    """Let a loader's worker start a process, which as a daemon it may not. nbsafe ends that process with the worker.

    It stays a daemon for the rest of the time, since joblib and others then know to start none unasked.
    """
    config = package.current_process()._config
    is_lifted = config.get("daemon") and is_a_loaders_worker
    if is_lifted:
        config["daemon"] = False
    try:
        yield
    finally:
        if is_lifted:
            config["daemon"] = True


def _without_main(stock: Callable[[str], dict[str, Any]]) -> Callable[[str], dict[str, Any]]:
    """Keep a spawned child from importing the notebook's `__main__`.

    `%reset -f` deletes `__main__.__spec__`, and some editors set a `__file__` that spawn would run.
    """

    @functools.wraps(stock)
    def get_preparation_data(name: str) -> dict[str, Any]:
        main = vars(sys.modules["__main__"])
        main.setdefault("__spec__", None)
        data = stock(name)
        if main is notebook.namespace:
            data.pop("init_main_from_path", None)
            data.pop("init_main_from_name", None)
        return data

    return get_preparation_data


def _after_globals_for_dill(package: Any, obj: object) -> Any:
    """Send the functions that dill has just pickled along with a message, since dill sends none of their globals."""
    reductions = []
    for function in list(other_picklers.sent_by_dill):
        with contextlib.suppress(NbSafeError):  # It may have been pickled for a file.
            reductions.append(_reduce_notebook_code(package, function))
    functions = [Call(reduced[0], *reduced[1]) for reduced in reductions if reduced is not NotImplemented]
    return (operator.getitem, ((*functions, obj), -1)) if functions else _reduce_notebook_code(package, obj)


def _reduce_notebook_code(package: Any, obj: object) -> Any:
    """Reduce a function or class in a message to another process, if that one could not find it by name."""
    if introspect.module_name(obj) == "builtins" and introspect.is_definition(obj):
        return NotImplemented
    from nbsafe.processes import spawning
    from nbsafe.transport import messages

    if not messages.needs_help(obj) or package.context.get_spawning_popen() is not None:
        return NotImplemented
    forked = {is_forked for child, is_forked in list(_children.items()) if _is_running(child)}
    if False in forked:
        return spawning.reduce_for_them(obj, or_by_name=True in forked)
    if not notebook.is_kernel:
        return messages.reduce_from_child(obj, only_to_parent=False) if messages.is_from_a_cell(obj) else NotImplemented
    # A queue may be filled before its readers are started. A forked one has the code, and finds it by name.
    method = package.get_start_method(allow_none=True) or package.get_all_start_methods()[0]
    if forked or method == "fork" or package.parent_process() is not None:
        return NotImplemented
    return spawning.reduce_for_them(obj, or_by_name=True)


def _is_running(child: Any) -> bool:
    """Return whether a child has not been seen to end. Polling from another thread would race with its owner."""
    if child._parent_pid != os.getpid() or child._closed:
        return False
    return child._popen is None or child._popen.returncode is None
