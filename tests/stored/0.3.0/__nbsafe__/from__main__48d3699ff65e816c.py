"""Written by %%worker_safe. Checkpoints may name this file: do not edit or rename it."""

import functools
import os
from types import SimpleNamespace

from __nbsafe__.from__main__38f1d97b53b0d5b3 import Base


import builtins as _builtins


class _Builtins(dict):
    def __missing__(self, name):
        if name not in ['cfg']:
            raise KeyError(name)
        return __getattr__(name)


__builtins__ = _Builtins(vars(_builtins))


def _run(names, source):
    try:
        exec(source, globals())
    except BaseException:
        for half_made in names:
            globals().pop(half_made, None)
        raise
    return globals()


def _importable(function, name):
    """Let pickle find a closure by this name."""
    function.__module__, function.__qualname__ = __name__, name
    return function


class Chain(Base):
    def forward(self, x):
        for step in self.steps:
            x = step(x)
        return x


def steps_lambda_3874(x):
    return x * cfg.scale


@functools.cache
def _load():
    return _run(
        ['cfg', 'steps', 'chain', 'steps_lambda_0dd4', 'steps_lambda_9d98'],
        'cfg = SimpleNamespace(scale=int(os.environ.get("FIRST_SCALE", 1)))\n'
        'cfg.scale += 1\n'
        'steps = [steps_lambda_3874, *(lambda x, by=by: x + by for by in (2, 3))]\n'
        'chain = Chain(steps)\n'
        'steps_lambda_0dd4 = _importable(steps[1], "steps_lambda_0dd4")\n'
        'steps_lambda_9d98 = _importable(steps[2], "steps_lambda_9d98")\n'
    )


_LOADERS = {
    "cfg": _load,
    "steps": _load,
    "chain": _load,
    "steps_lambda_0dd4": _load,
    "steps_lambda_9d98": _load,
}


def __getattr__(name):
    """Make the data when it is first asked for."""
    if name in _LOADERS:
        try:
            return _LOADERS[name]()[name]
        except AttributeError as error:  # Python would take this for a missing name.
            raise ImportError(f"{name} could not be made: {error}") from error
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
