"""Patch each library once it is imported, so that loading nbsafe imports none of them."""

from __future__ import annotations

import functools
import sys
import types
import warnings

from nbsafe.base import compat
from nbsafe.base.patching import Patches
from nbsafe.base.settings import settings
from nbsafe.handles import openings
from nbsafe.loader import fastai
from nbsafe.processes import patches as process_patches
from nbsafe.sidecar import other_picklers
from nbsafe.state import process_settings
from nbsafe.state.witness import witness
from nbsafe.transport import shared_values


def install(patches: Patches) -> None:
    witness.install(patches, _may_spawn)
    for package in ("multiprocessing", "multiprocess"):
        patches.when_imported(package, functools.partial(process_patches.install, patches))
    patches.when_imported("multiprocessing.shared_memory", functools.partial(shared_values.install, patches))
    patches.when_imported("torch", functools.partial(_patch_torch, patches))
    other_picklers.install(patches)
    fastai.install(patches)
    process_settings.watch_dll_folders(patches)
    for module in openings.NOTED:
        patches.when_imported(module, functools.partial(openings.note_constructor, patches, module))


def _may_spawn() -> bool:
    """Whether workers are likely to be spawned, so that libraries need snapshots.

    If this turns out wrong, a new interpreter shows what has changed in the libraries, which takes a few seconds once.
    """
    return settings.repair and compat.default_start_method() != "fork"


def _patch_torch(patches: Patches, torch: types.ModuleType) -> None:
    if missing := compat.missing_from_torch():
        warnings.warn(
            f"nbsafe does not know torch {getattr(torch, '__version__', '')}, which lacks {missing[0]}. Loaders "
            "behave as they do without nbsafe; %%worker_safe still works. Upgrade nbsafe.",
            stacklevel=2,
        )
        if (early := sys.modules.get("nbsafe.workers.pool")) is not None:
            early.pool.close()
        return
    from nbsafe.loader import patches as loader_patches

    loader_patches.install(patches, sys.modules["torch.utils.data.dataloader"])
