"""Run a loader on trial, and leave it and every random generator as they were."""

from __future__ import annotations

import contextlib
import copy
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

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
