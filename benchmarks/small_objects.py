"""What a list of small objects costs in each epoch, beside plain pickle. A tensor is compared with a numpy array.

python benchmarks/small_objects.py

Sending is all that the kernel does to make a payload, and loading is all that a worker does to open it. Each figure is
the least processor time of several turns, which the two sides take alternately in this one process.
"""

from __future__ import annotations

import dataclasses
import gc
import os
import pickle
import sys
import time
import types
from collections.abc import Callable
from multiprocessing import reduction
from typing import Any

import numpy as np
import torch

from nbsafe.base import receiver
from nbsafe.base.origins import notebook
from nbsafe.transport.payload import Payload

TURNS = 7
# Stands for multiprocessing as it starts a child, which here is this process.
TO_ITSELF = types.SimpleNamespace(ForkingPickler=reduction.ForkingPickler, DupFd=lambda number: Passed(os.dup(number)))


@dataclasses.dataclass
class Passed:
    number: int

    def detach(self) -> int:
        return self.number


@dataclasses.dataclass
class Sample:
    path: str
    label: int


def arrays(count: int) -> list[Any]:
    return [np.ones(8, np.float32) for _ in range(count)]


def samples(count: int) -> list[Sample]:
    return [Sample(f"images/{number}.jpg", number % 10) for number in range(count)]


# What nbsafe sends, and what plain pickle is given.
CASES = {
    "20,000 tensors": lambda: ([torch.ones(8) for _ in range(20_000)], arrays(20_000)),
    "100,000 arrays": lambda: (arrays(100_000),) * 2,
    "300,000 dataclasses": lambda: (samples(300_000),) * 2,
    "100,000 rows of one array": lambda: (list(np.ones((100_000, 8), np.float32)),) * 2,
}


def timed(work: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    gc.collect()
    start = time.process_time()
    result = work(*args)
    return time.process_time() - start, result


def with_pickle(items: list[Any]) -> tuple[float, float]:
    sending, pickled = timed(pickle.dumps, items)
    return sending, timed(pickle.loads, pickled)[0]


def with_nbsafe(items: list[Any]) -> tuple[float, float]:
    notebook.reset(vars(sys.modules["__main__"]), is_kernel=True)
    sending, payload = timed(Payload, {"dataset": items})
    parcel = pickle.loads(pickle.dumps(payload.for_child(TO_ITSELF)))
    loading, (loaded,) = timed(parcel.open)
    assert len(loaded) == len(items) and repr(loaded[-1]) == repr(items[-1])
    receiver.end()
    payload.release()
    return sending, loading


def main() -> None:
    # Going through torch's own objects in each collection would slow both sides alike, and so flatter the ratios.
    gc.freeze()
    print("| List | Sending | `dumps` | Ratio | Loading | `loads` | Ratio |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    for name, make in CASES.items():
        items, plain = make()
        turns = [(*with_nbsafe(items), *with_pickle(plain)) for _ in range(TURNS)]
        sending, loading, dumps, loads = map(min, zip(*turns, strict=True))
        pairs = (f"{1e3 * a:.0f} ms | {1e3 * b:.0f} ms | {a / b:.2f}" for a, b in ((sending, dumps), (loading, loads)))
        print(f"| {name} | {' | '.join(pairs)} |", flush=True)


if __name__ == "__main__":
    main()
