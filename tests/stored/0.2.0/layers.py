"""Definitions from a notebook, written by %%worker_safe layers.

Running that cell again replaces this file, unless the file has been edited.
Made on first use, so that importing stays cheap: weight, doubling.
"""
# nbsafe-sha256: 4c9567283522d60a

import builtins as _builtins
from functools import cache as _once

import torch

__all__ = ["weight", "Doubling", "doubling"]


class _Builtins(dict):
    """Lets the functions below ask for those names too."""

    def __missing__(self, name):
        if name not in _MAKERS and name not in _LEFT_OUT:
            raise KeyError(name)
        return __getattr__(name)


__builtins__ = _Builtins(vars(_builtins))


class Doubling(torch.nn.Module):
    def __init__(self, step=None):
        super().__init__()
        self.step = step

    def forward(self, x):
        return self.step(x)


@_once
def _make_weight():
    global weight
    weight = torch.tensor(2.0)


def doubling_lambda_587f(x):
    return weight * x


@_once
def _make_doubling():
    global doubling
    _make_weight()
    doubling = Doubling(doubling_lambda_587f)


_MAKERS = {"weight": _make_weight, "doubling": _make_doubling}
_LEFT_OUT = {
    "noise": (
        "noise is not in the sidecar, because `noise = torch.rand(1)` (cell 3, line "
        "3) draws random numbers that no seed repeats. Fix: call torch.manual_seed(0)"
        " just before that statement, and run both again."
    ),
}


def __getattr__(name):
    """Make a name when it is first asked for."""
    if name in _LEFT_OUT:
        raise ImportError(_LEFT_OUT[name])
    if name not in _MAKERS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        _MAKERS[name]()
    except BaseException:
        for half_made in _MAKERS:
            if not _MAKERS[half_made].cache_info().currsize:
                globals().pop(half_made, None)
        raise
    return globals()[name]
