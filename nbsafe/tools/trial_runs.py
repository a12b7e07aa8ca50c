"""Run a loader on trial, and leave it, its dataset and every random generator as they were.

A trial is a stock loader with the same parts, whose sampler gives errands in place of indices. `__getitem__` may
change its dataset: it scales a row in place, opens a handle or fills a cache. In a worker that harms only a copy.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import re
from collections.abc import Iterable, Iterator
from pkgutil import resolve_name
from typing import Any

import torch

from nbsafe.base import origins
from nbsafe.base.findings import BadArgument, NbSafeError
from nbsafe.base.reporting import reporter
from nbsafe.checks import examination
from nbsafe.checks.subject import TRIAL, Subject, in_code, is_loader, loader_in
from nbsafe.graph import generators, kinds, memory
from nbsafe.loader.errands import Errand
from nbsafe.loader.worker import private_copies
from nbsafe.transport.reach import reach_of
from nbsafe.workers.memory import available


def loader_for(target: Any, tool: str, batch_size: int) -> Any:
    """Return the loader that was given, or one for the dataset that was."""
    if is_loader(target):
        return target
    is_dataset = hasattr(target, "__getitem__") or isinstance(target, torch.utils.data.IterableDataset)
    if isinstance(target, type) or not is_dataset:
        raise BadArgument(f"nbsafe.{tool} needs a DataLoader or a dataset, not {type(target).__name__}")
    return torch.utils.data.DataLoader(target, batch_size)


@contextlib.contextmanager
def trying(target: Any, tool: str) -> Iterator[tuple[str, Any]]:
    """Yield a loader's name and the loader, for a block of trials, and put every generator back afterwards."""
    name, loader = origins.name_of(target, "the DataLoader"), loader_in(target, tool)
    # Trials tell nothing, since their paths are not the user's. So tell, or raise, beforehand.
    subject = Subject.of(target)
    subject.num_workers = subject.num_workers or 2
    _refuse_what_would_be_changed(subject, tool)
    report = examination.examine(subject)
    if errors := [finding for finding in report if finding.severity == "error"]:
        raise NbSafeError.of(examination.with_hidden_causes(subject, errors))
    reporter.tell(report)
    parts = {part: getattr(loader, part) for part in ("dataset", "collate_fn", "sampler", "batch_sampler", "generator")}
    put_back = generators.keep((generators.shared() | generators.in_reach(reach_of(parts))).values())
    on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    try:
        yield name, loader
    finally:
        put_back()
        torch.cuda.set_rng_state_all(on_gpus)


def _refuse_what_would_be_changed(subject: Subject, tool: str) -> None:
    """Refuse a dataset whose workers would change the notebook's objects, and cannot be given copies of those."""
    for node in subject.live_nodes():
        names = kinds.lineage(type(node.obj))
        if any(re.match(r"multiprocess(ing)?\.(queues\.|connection\.|managers\..*Queue)", name) for name in names):
            raise BadArgument(
                f"{node.path} is a queue, and nbsafe.{tool} would take or add items for good. "
                "Fix: try it on a dataset that reads a list"
            )
    shared = memory.shared_tensors(node.obj for node in subject.live_nodes())
    if shared and not private_copies.are_possible([node.obj for node in subject.reach.nodes]):
        raise BadArgument(
            f"the dataset holds shared tensors beside other shared memory, so nbsafe.{tool} cannot keep them as they "
            "are. Fix: keep both in tensors, with .share_memory_(), or try it on a dataset with .clone() of each tensor"
        )
    size = sum({tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in shared}.values())
    if size * subject.num_workers > available() // 2:
        raise BadArgument(
            f"the dataset holds {size / 1e6:,.0f} MB of shared tensors. Each worker of nbsafe.{tool} needs "
            "its own copy, so that yours stay as they are, and there is no room. Fix: try it on a smaller dataset"
        )


def trial_of(loader: Any, workers: int, errands: Iterable[Errand] | None = None, **options: Any) -> Any:
    """Return a stock loader with the same parts. With errands, it gives their results in order."""
    trial: Any = torch.utils.data.DataLoader.__new__(torch.utils.data.DataLoader)
    parts = vars(trial)
    parts.update(vars(loader))
    if errands is None:
        parts["sampler"], parts["batch_sampler"] = _own_samplers(loader)
    else:
        parts["sampler" if loader.batch_sampler is None else "batch_sampler"] = errands
        parts.update(in_order=True, pin_memory=False, _IterableDataset_len_called=None)
    parts[TRIAL] = origins.name_of(loader.dataset, f"{in_code(origins.name_of(loader, ''))}.dataset")
    parts.update(
        num_workers=workers, persistent_workers=False, _iterator=None, timeout=loader.timeout if workers else 0
    )
    parts["prefetch_factor"] = (loader.prefetch_factor or 2) if workers else None
    parts.update(options, check_worker_number_rationality=lambda: None)
    return trial


def _own_samplers(loader: Any) -> tuple[Any, Any]:
    """Return copies of a loader's samplers, since some count their epochs. If there can be none, return its own."""
    samplers = loader.sampler, loader.batch_sampler
    with contextlib.suppress(Exception):
        return copy.deepcopy(samplers, {id(loader.dataset): loader.dataset})
    if any(isinstance(sampler, Iterator) for sampler in samplers):
        raise BadArgument("this loader's sampler is an iterator, which this would use up. Fix: pass list(...) of it")
    return samplers


def as_without_workers(loader: Any, errands: Iterable[Errand], **options: Any) -> Any:
    """Return a trial with one worker, which the dataset takes for the main process."""
    return trial_of(loader, 1, errands, worker_init_fn=_forget_being_a_worker, **options)


def _forget_being_a_worker(number: int) -> None:
    resolve_name("torch.utils.data._utils:worker")._worker_info = None


def indices_of(loader: Any, count: int | None = None) -> Iterator[Any]:
    """Return the indices of a loader's batches, or of its first ones, without moving its own sampler on."""
    return itertools.islice(trial_of(loader, 0)._index_sampler, count)


def check_seconds(seconds: object) -> None:
    if not isinstance(seconds, (int, float)) or not seconds > 0:
        raise BadArgument(f"seconds must be a number above 0, not {seconds!r}")
