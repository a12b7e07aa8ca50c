"""Written by %%worker_safe layers. Running one of its cells again replaces this file."""
# nbsafe-sha256: c348eb659a6309ef

import functools
import pathlib
import pickle

import torch

# ruff: noqa: F822
__all__ = ["Doubling", "same", "weight", "doubling"]


_KEPT = {}


def _kept(file, **names):
    """Load values that `--keep` stored. They are pickles: use only your own."""
    path = pathlib.Path(__file__).with_name("layers.data") / file
    if not path.is_file():
        raise ImportError(f"{path} is missing. Copy its folder too, or run the cell again.")

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name):
            first, *rest = name.split(".")
            return functools.reduce(getattr, rest, names[first])

    if file not in _KEPT:
        with path.open("rb") as stream:
            _KEPT[file] = Unpickler(stream).load()
    return _KEPT[file]


class Doubling(torch.nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step
    def forward(self, x):
        return self.step(x) * weight


def same(x):
    return x


weight = _kept("ba0f2a1aa4df2fd1.pkl", Doubling=Doubling, same=same)["weight"]


@functools.cache
def _load():
    doubling = _kept("ba0f2a1aa4df2fd1.pkl", Doubling=Doubling, same=same)["doubling"]
    return {"doubling": doubling}


_LOADERS = {"doubling": _load}
_LEFT_OUT = {
    "noise": (
        "noise is not in the sidecar, because `noise = torch.rand(1)` (cell 3, line "
        "12) draws random numbers that no seed repeats. Fix: store the values, by "
        "making the first line of cell 3 `%%worker_safe layers --keep weight doubling"
        " noise`. Or call torch.manual_seed(0) just before it, in its cell."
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
