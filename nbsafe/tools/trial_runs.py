"""Run a loader on trial, and leave it, its dataset and every random generator as they were.

`__getitem__` may change its dataset: it scales a row in place, opens a handle or fills a cache. With workers that
harms only their copies. So the trial without workers runs in a worker too, as a plain loader on that worker's copy.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from nbsafe import compat
from nbsafe.checks import examination
from nbsafe.checks.subject import TRIAL, Subject
from nbsafe.findings import NbSafeError
from nbsafe.graph import kinds
from nbsafe.reporting import reporter
from nbsafe.transport.reach import reach_of


def tell_findings(loader: Any) -> None:
    """Trials tell nothing, since their paths are not the user's. So tell, or raise, beforehand."""
    subject = Subject.of(loader)
    subject.num_workers = subject.num_workers or 2
    report = examination.examine(subject)
    if errors := [finding for finding in report if finding.severity == "error"]:
        raise NbSafeError.of(examination.with_hidden_causes(subject, errors))
    reporter.tell(report, loader)


def trial_of(loader: Any, workers: int, **options: Any) -> Any:
    """A stock loader with the same parts. It has samplers of its own, since some count their epochs."""
    trial: Any = torch.utils.data.DataLoader.__new__(torch.utils.data.DataLoader)
    parts = vars(trial)
    parts.update(vars(loader))
    with contextlib.suppress(Exception):  # one that cannot be copied is used as it is
        kept = {id(loader.dataset): loader.dataset}
        parts["sampler"], parts["batch_sampler"] = copy.deepcopy((loader.sampler, loader.batch_sampler), kept)
    parts.update({TRIAL: True, "num_workers": workers, "persistent_workers": False, "_iterator": None})
    parts.update(
        prefetch_factor=(loader.prefetch_factor or 2) if workers else None, timeout=loader.timeout * bool(workers)
    )
    parts.update(options, check_worker_number_rationality=lambda: None)
    return trial


class _Alone(torch.utils.data.IterableDataset[Any]):
    """In a worker it runs a loader that has no workers, and yields what `use` makes of it."""

    def __init__(self, dataset: Any, options: dict[str, Any], use: Callable[[Any], Iterable[Any]]) -> None:
        self.dataset, self.options, self.use = dataset, options, use

    def __iter__(self) -> Iterator[Any]:
        # The dataset must take this for the main process.
        compat.private("torch.utils.data._utils:worker")._worker_info = None
        yield from self.use(torch.utils.data.DataLoader(self.dataset, **self.options))


def without_workers(loader: Any, indices: list[Any] | None, use: Callable[[Any], Iterable[Any]], **changes: Any) -> Any:
    """A loader that gives what `use` yields for one without workers.

    `indices` are those of its batches, or None for a stream.
    """
    options: dict[str, Any] = {"collate_fn": changes.pop("collate_fn", loader.collate_fn)}
    if indices is None:
        options |= {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    else:
        options |= (
            {"batch_size": None, "sampler": indices} if loader.batch_sampler is None else {"batch_sampler": indices}
        )
    carrier = torch.utils.data.DataLoader(_Alone(loader.dataset, options, use), None, collate_fn=_as_it_is)
    vars(carrier)["_DataLoader__multiprocessing_context"] = loader.multiprocessing_context
    return trial_of(carrier, 1, **changes)


def _as_it_is(result: Any) -> Any:
    return result


def first_indices(loader: Any, count: int) -> list[Any] | None:
    is_stream = isinstance(loader.dataset, torch.utils.data.IterableDataset)
    return None if is_stream else list(itertools.islice(trial_of(loader, 0)._index_sampler, count))


def generators_in(*roots: object) -> list[Any]:
    """Those of the process, and those that these objects hold."""
    reach = reach_of({str(number): root for number, root in enumerate(roots)})
    own = [node.obj for node in reach.nodes if kinds.is_generator(node.obj)]
    return [random, np.random, torch.default_generator, *own]


def seed(generators: list[Any], number: int) -> None:
    for generator in generators:
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(number).state
        else:
            (generator.manual_seed if isinstance(generator, torch.Generator) else generator.seed)(number)


@contextlib.contextmanager
def random_state_kept(loader: Any) -> Iterator[None]:
    parts = loader.dataset, loader.collate_fn, loader.sampler, loader.batch_sampler, loader.generator
    restorers = [_restorer(generator) for generator in generators_in(*parts)]
    on_gpus = torch.cuda.get_rng_state_all() if sys.modules["torch"].cuda.is_initialized() else []
    try:
        yield
    finally:
        for restore in restorers:
            restore()
        torch.cuda.set_rng_state_all(on_gpus)


def _restorer(generator: Any) -> Callable[[], object]:
    if isinstance(generator, np.random.Generator):
        state = generator.bit_generator.state
        return lambda: setattr(generator.bit_generator, "state", state)
    getter, setter = ("getstate", "setstate") if hasattr(generator, "getstate") else ("get_state", "set_state")
    saved = getattr(generator, getter)()
    return lambda: getattr(generator, setter)(saved)
