"""Written by %%worker_safe layers. Running one of its cells again replaces this file."""
# nbsafe-sha256: 3a853ccb95245328

import functools

import torch

# ruff: noqa: F822
__all__ = ["weight", "Doubling", "doubling"]

weight = torch.tensor(2.0)


class Doubling(torch.nn.Module):
    def __init__(self, step=None):
        super().__init__()
        self.step = step

    def forward(self, x):
        return self.step(x)


def doubling_lambda_587f(x):
    return weight * x


@functools.cache
def _load():
    doubling = Doubling(doubling_lambda_587f)
    return {"doubling": doubling}


_LOADERS = {"doubling": _load}
_LEFT_OUT = {
    "noise": (
        "noise is not in the sidecar, because `noise = torch.rand(1)` (cell 3, line "
        "3) draws random numbers that no seed repeats. Fix: call torch.manual_seed(0)"
        " just before that statement, and run both again."
    ),
}


def __getattr__(name):
    """Make the data when it is first asked for."""
    if name in _LOADERS:
        try:
            return _LOADERS[name]()[name]
        except AttributeError as error:  # Python would take this for a missing name.
            raise ImportError(f"{name} could not be made: {error}") from error
    if name in _LEFT_OUT:
        raise ImportError(_LEFT_OUT[name])
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
