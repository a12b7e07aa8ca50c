"""PyTorch DataLoader workers that work in notebooks. Start with `%load_ext nbsafe`."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from nbsafe.base.findings import Finding, NbSafeError, Report

if TYPE_CHECKING:
    from nbsafe.handles import register_reopener
    from nbsafe.notebook.extension import load_ipython_extension as load_ipython_extension
    from nbsafe.notebook.extension import unload_ipython_extension as unload_ipython_extension
    from nbsafe.tools.cache import cache
    from nbsafe.tools.check import check
    from nbsafe.tools.compare import compare
    from nbsafe.tools.frozen import frozen
    from nbsafe.tools.per_worker import per_worker
    from nbsafe.tools.profile import profile
    from nbsafe.tools.scan import scan
    from nbsafe.tools.tune import tune
    from nbsafe.tools.update import update

__version__ = "0.4.0"
__all__ = [
    "Finding",
    "NbSafeError",
    "Report",
    "cache",
    "check",
    "compare",
    "frozen",
    "per_worker",
    "profile",
    "register_reopener",
    "scan",
    "tune",
    "update",
]

# Imported on first use: workers import this package and must not import IPython, and the checker not torch.
_HOMES = {
    "cache": "nbsafe.tools.cache",
    "frozen": "nbsafe.tools.frozen",
    "check": "nbsafe.tools.check",
    "compare": "nbsafe.tools.compare",
    "per_worker": "nbsafe.tools.per_worker",
    "profile": "nbsafe.tools.profile",
    "scan": "nbsafe.tools.scan",
    "tune": "nbsafe.tools.tune",
    "update": "nbsafe.tools.update",
    "register_reopener": "nbsafe.handles",
    "load_ipython_extension": "nbsafe.notebook.extension",
    "unload_ipython_extension": "nbsafe.notebook.extension",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'nbsafe' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
