"""Patch each library once it is imported, so that loading nbsafe imports none of them."""

from __future__ import annotations

import functools
import sys
import types
import warnings

from nbsafe import compat
from nbsafe.integration import peers, starting
from nbsafe.patching import Patches


def install(patches: Patches) -> None:
    for package in ("multiprocessing", "multiprocess"):
        patches.when_imported(package, functools.partial(starting.install, patches))
    patches.when_imported("torch", functools.partial(_patch_torch, patches))
    peers.install(patches)


def _patch_torch(patches: Patches, torch: types.ModuleType) -> None:
    if missing := compat.missing_from_torch():
        warnings.warn(
            f"nbsafe does not know torch {getattr(torch, '__version__', '')}, which lacks {missing[0]}. Loaders "
            "behave as they do without nbsafe; %%worker_safe still works. Upgrade nbsafe.",
            stacklevel=2,
        )
        return
    from nbsafe.integration import loaders

    loaders.install(patches, sys.modules["torch.utils.data.dataloader"])
