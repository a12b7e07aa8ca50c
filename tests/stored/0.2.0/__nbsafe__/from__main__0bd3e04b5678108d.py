"""Definitions from a notebook, written by %%worker_safe.

The file is named after its text and checkpoints may refer to it: do not edit or rename
it.
Made on first use, so that importing stays cheap: cfg, steps.
"""

import builtins as _builtins
from functools import cache as _once
from types import SimpleNamespace

from __nbsafe__.from__main__d6e94cf658028b88 import Base


class _Builtins(dict):
    """Lets the functions below ask for those names too."""

    def __missing__(self, name):
        if name not in _MAKERS and name not in _LEFT_OUT:
            raise KeyError(name)
        return __getattr__(name)


__builtins__ = _Builtins(vars(_builtins))


def _importable(function, name):
    """Let pickle find a closure by this name."""
    function.__module__, function.__qualname__ = __name__, name
    globals()[name] = function


class Chain(Base):
    def forward(self, x):
        for step in self.steps:
            x = step(x)
        return x


@_once
def _make_cfg():
    global cfg
    cfg = SimpleNamespace(scale=1)
    cfg.scale += 1


def steps_lambda_3874(x):
    return x * cfg.scale


@_once
def _make_steps():
    global steps
    _make_cfg()
    steps = [steps_lambda_3874, *(lambda x, by=by: x + by for by in (2, 3))]
    _importable(steps[1], "steps_lambda_0dd4")
    _importable(steps[2], "steps_lambda_9d98")


_MAKERS = {
    "cfg": _make_cfg,
    "steps": _make_steps,
    "steps_lambda_0dd4": _make_steps,
    "steps_lambda_9d98": _make_steps,
}
_LEFT_OUT = {}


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
