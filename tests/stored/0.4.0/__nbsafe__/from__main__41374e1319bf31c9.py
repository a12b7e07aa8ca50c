"""Written by %%worker_safe. Checkpoints may name this file: do not edit or rename it."""

from types import SimpleNamespace

from __nbsafe__.from__main__38f1d97b53b0d5b3 import Base


def _importable(function, name):
    """Let pickle find a closure by this name."""
    function.__module__, function.__qualname__ = __name__, name
    return function


class Chain(Base):
    def forward(self, x):
        for step in self.steps:
            x = step(x)
        return x


cfg = SimpleNamespace(scale=2)


def steps_lambda_3874(x):
    return x * cfg.scale


steps = [steps_lambda_3874, *(lambda x, by=by: x + by for by in (2, 3))]
chain = Chain(steps)
steps_lambda_0dd4 = _importable(steps[1], "steps_lambda_0dd4")
steps_lambda_9d98 = _importable(steps[2], "steps_lambda_9d98")
