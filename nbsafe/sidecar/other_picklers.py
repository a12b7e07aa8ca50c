"""Keep marking from making anything stale.

loky, joblib, Dask, Ray and the cache of Hugging Face `datasets` take `__main__` code by value, with today's
globals. They would take a sidecar's by name, and so get the constants that its file spells out.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import types
import weakref
from typing import Any

from nbsafe.base import introspect
from nbsafe.base.introspect import is_function
from nbsafe.base.origins import is_notebook_code, notebook
from nbsafe.base.patching import Patches
from nbsafe.sidecar import registry

_CLOUDPICKLES = ("cloudpickle", "joblib.externals.cloudpickle", "ray.cloudpickle", "pyspark.cloudpickle")
# The notebook's functions that dill has pickled during this cell. It names `__main__` for their globals.
sent_by_dill: weakref.WeakSet[types.FunctionType] = weakref.WeakSet()


def install(patches: Patches) -> None:
    for name in _CLOUDPICKLES:
        patches.when_imported(name, functools.partial(_tell_cloudpickle, patches))
    patches.when_imported("dill._dill", functools.partial(_tell_dill, patches))


def _tell_cloudpickle(patches: Patches, cloudpickle: Any) -> None:
    if not hasattr(cloudpickle, "register_pickle_by_value"):
        return
    registered: dict[str, types.ModuleType] = {}

    def register(stand_in: types.ModuleType) -> None:
        with contextlib.suppress(ValueError):  # a cell took it out of sys.modules
            cloudpickle.register_pickle_by_value(stand_in)
            registered[stand_in.__name__] = stand_in

    def unregister_all() -> None:
        for stand_in in registered.values():
            with contextlib.suppress(ValueError):
                cloudpickle.unregister_pickle_by_value(stand_in)

    for sidecar in registry.sidecars.values():
        register(sidecar.stand_in)
    patches.add_to(registry.observers, register)
    patches.on_undo(unregister_all)


def _tell_dill(patches: Patches, dill: Any) -> None:
    if (locate := getattr(dill, "_locate_function", None)) is None:
        return

    def locate_unless_marked(obj: object, *args: Any, **options: Any) -> Any:
        # With `recurse`, dill sends the globals itself.
        if is_function(obj) and is_notebook_code(obj) and args and not getattr(args[0], "_recurse", True):
            sent_by_dill.add(obj)
        return str(introspect.module_name(obj)) not in notebook.sidecar_modules and locate(obj, *args, **options)

    def import_main_if_marked(name: str, safe: bool = False) -> Any:
        # dill looks a function's module up to see whether its globals are that module's, and else copies them all.
        return sys.modules["__main__"] if safe and str(name) in notebook.sidecar_modules else find(name, safe)

    find = dill._import_module
    patches.set(dill, "_locate_function", locate_unless_marked)
    patches.set(dill, "_import_module", functools.wraps(find)(import_main_if_marked))
