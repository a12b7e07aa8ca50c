"""Be told before and after each import.

A finder on `sys.meta_path` would have to stand in for every module's loader, which libraries notice. So the
step of importlib that runs a module is wrapped. This file's name matters: `warnings` passes over the frames of
a file whose name holds "importlib" and "_bootstrap", so a library's `stacklevel=2` still names its importer.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib import _bootstrap
from typing import Any

from nbsafe.base import modules
from nbsafe.base.patching import Patches


class _Thread(threading.local):
    is_importing = False
    # In a child: whether it runs a module of the user's whose output the notebook has shown already.
    is_repeating = False


this_thread = _Thread()


def around_library_imports(patches: Patches, watch: Callable[[str], AbstractContextManager[None]]) -> None:
    """Run each import of a library inside `watch(name)`.

    The imports that a library makes as it is imported are a part of its own.
    """

    def wrapped(stock: Callable[..., Any]) -> Callable[..., Any]:
        def load(spec: Any, *module: Any) -> Any:
            __tracebackhide__ = True
            with contextlib.ExitStack() as around:
                file = spec.origin if spec.has_location else ""
                if not this_thread.is_importing and not (file and modules.is_own_file(spec.name, spec, file)):
                    around.enter_context(watch(spec.name))
                    this_thread.is_importing = True
                    around.callback(setattr, this_thread, "is_importing", False)
                return stock(spec, *module)

        return load

    # The second one is what `importlib.reload` calls.
    for name in ("_load_unlocked", "_exec"):
        patches.set(_bootstrap, name, wrapped(getattr(_bootstrap, name)))
