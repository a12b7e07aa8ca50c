"""`%load_ext nbsafe` and `%unload_ext nbsafe`."""

from __future__ import annotations

import os
from typing import Any

from nbsafe.base.origins import notebook
from nbsafe.base.patching import Patches
from nbsafe.loader.activation import install
from nbsafe.notebook import cells, commands, display, hook, marked_cells, marks, options
from nbsafe.sidecar import checkpoints, store

# One object for good, since `%reload_ext` runs the package's `__init__` again but not this module.
_patches = Patches()


def load_ipython_extension(shell: Any) -> None:
    _patches.undo()
    notebook.reset(shell.user_global_ns, is_kernel=True, folder=os.path.abspath(shell.starting_dir))
    for root in store.roots_in_use():
        store.make_importable(root)
    try:
        for part in (options, cells, marks, marked_cells, commands, display, hook):
            part.install(_patches, shell)
        checkpoints.install(_patches)
        install(_patches)
    except BaseException:
        _patches.undo()
        raise


def unload_ipython_extension(shell: Any) -> None:
    """Undo the patches. Sidecars stay, with the stand-in modules that let their classes be pickled."""
    _patches.undo()
