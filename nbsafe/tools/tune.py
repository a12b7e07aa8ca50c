"""`nbsafe.tune`: do workers help this loader, and how many?"""

from __future__ import annotations

import functools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from nbsafe.base.findings import BadArgument, plural
from nbsafe.base.pages import Bar, Page, Shown, Table
from nbsafe.base.reporting import reporter, without_own_frames
from nbsafe.base.settings import settings
from nbsafe.checks.subject import in_code, start_method
from nbsafe.loader import warming
from nbsafe.loader.errands import Errand, Fetch
from nbsafe.loader.patches import abandon
from nbsafe.tools import batch_fields, trial_runs
from nbsafe.workers import memory
from nbsafe.workers.pool import pool

# More workers must save this share of an epoch to be worth their memory.
_WORTHWHILE = 0.1
# The two measurements that say whether workers help may overrun the time: the first by this much, and the
# second by two of the first one's batches.
_SECONDS_OF_GRACE = 30
# The wait for workers to import does not count towards the time.
_SECONDS_FOR_IMPORTS = 120


@dataclass(frozen=True)
class Measurement:
    """The figures for one number of workers."""

    workers: int
    startup_seconds: float
    samples_per_second: float
    memory_bytes: int


@dataclass(frozen=True, repr=False)
class Tuning(Shown):
    """`recommended` is the fewest workers that come close to the best rate; None if nothing could be measured."""

    name: str
    measurements: tuple[Measurement, ...]
    # Why some worker counts are missing, if any are.
    cut_short: str = ""
    # The best count of workers again, with `persistent_workers=True`.
    persistent: Measurement | None = None

    @property
    def recommends_persistent(self) -> bool:
        best = max((m.samples_per_second for m in self.measurements), default=0)
        return self.persistent is not None and self.persistent.samples_per_second * (1 - _WORTHWHILE) > best

    @property
    def notes(self) -> list[str]:
        notes = [self.cut_short]
        if self.persistent:
            usual = next(m.samples_per_second for m in self.measurements if m.workers == self.persistent.workers)
            advice = (
                "Use it, unless the dataset changes between epochs."
                if self.recommends_persistent
                else "It is not needed."
            )
            gain = f"{self.persistent.samples_per_second / usual:.1f} times as fast"
            notes.append(f"With persistent_workers=True, num_workers={self.persistent.workers} is {gain}. {advice}")
        return list(filter(None, notes))

    @property
    def recommended(self) -> int | None:
        best = max((m.samples_per_second for m in self.measurements), default=0)
        return min(
            (m.workers for m in self.measurements if m.samples_per_second >= best * (1 - _WORTHWHILE)), default=None
        )

    @property
    def headline(self) -> str:
        rates = {m.workers: m.samples_per_second for m in self.measurements}
        if count := self.recommended:
            gain = f": {rates[count] / rates[0]:.1f} times as fast as none" if rates.get(0) else ""
            return f"use num_workers={count} for {self.name}{gain}"
        if len(rates) < 2 or self.cut_short:
            return "too little was measured"
        return f"use num_workers=0 for {self.name}: workers do not help it"

    def page(self) -> Page:
        best = max((m.samples_per_second for m in self.measurements), default=0) or 1
        rows: list[list[str | Bar]] = [
            [
                str(m.workers),
                Bar(m.samples_per_second / best, m.workers == self.recommended),
                f"{m.samples_per_second:,.0f}",
                f"{m.startup_seconds * 1000:,.0f} ms",
                f"{m.memory_bytes / 1e6:,.0f} MB",
            ]
            for m in self.measurements
        ]
        return Page(
            self.headline, [Table(["workers", "", "samples/s", "first batch", "memory"], rows)], self.notes, "good"
        )


@without_own_frames
def tune(loader: Any, seconds: float = 30, workers: Iterable[int] | None = None) -> Tuning:
    """Measure a loader with several worker counts for about `seconds` in all, and recommend one.

    `workers` defaults to 0, 1, 2, 4 and so on, up to the number of cores. An interrupt returns what has been
    measured. The loader, its dataset and the random state are left as they were.
    """
    counts, memory_limit = _default_counts() if workers is None else (sorted(set(workers)), "")
    if not counts or any(type(count) is not int or count < 0 for count in counts):
        raise BadArgument(f"workers must be whole numbers from 0 up, such as [0, 2, 4], not {counts!r}")
    trial_runs.check_seconds(seconds)
    # The fewest and the most come first, since they say whether workers help at all.
    order = list(dict.fromkeys([counts[0], counts[-1], *counts]))
    start, measurements, cut_short = time.monotonic(), list[Measurement](), ""
    end, persistent, remark = start + seconds, None, ""
    with trial_runs.trying(loader, "tune") as (name, loader), reporter.progress() as show:
        if _length(loader) == 0:
            raise BadArgument(f"{name} gives no batch, so there is nothing to measure")

        def advance(label: str) -> None:
            show(f"measuring, {label}", min(1.0, (time.monotonic() - start) / seconds))

        try:
            # Workers that are still importing would slow whatever is measured beside them.
            if not _warm_up(trial_runs.trial_of(loader, counts[-1] or 1), lambda: show("starting workers", 0)):
                remark = "Some workers were still importing, so the figures with workers may be too low."
            start = time.monotonic()
            end = start + seconds
            for position, count in enumerate(order):
                share = (end - time.monotonic()) / (len(counts) + bool(counts[-1]) - position)
                grace = 2 * measurements[0].startup_seconds if measurements else _SECONDS_OF_GRACE
                limit = max(end, time.monotonic() + grace) if position < 2 else end
                measure = functools.partial(_measure, count=count) if count else _measure_alone
                try:
                    measured = None if time.monotonic() > limit else measure(loader, share, limit, advance)
                except Exception as error:
                    if count or loader.worker_init_fn is None or len(counts) == 1:
                        raise
                    remark = f"It needs workers: without its worker_init_fn it raises {type(error).__name__}."
                    continue
                if not measured:
                    left = ",".join(map(str, sorted(order[position:])))
                    command = f"%nbsafe tune {in_code(name)} --seconds {seconds * 3:g}"
                    cut_short = f"The time ran out before num_workers={left}. Give more, with `{command}`."
                    break
                measurements.append(measured)
            if not cut_short and counts[-1] and (seconds_left := end - time.monotonic()) > 0:
                best = max((m for m in measurements if m.workers), key=lambda m: m.samples_per_second)
                persistent = _measure(loader, seconds_left * 0.9, end, advance, count=best.workers, is_persistent=True)
        except KeyboardInterrupt:
            cut_short = "Interrupted before all worker counts were measured."
    missing = " ".join(filter(None, [remark, cut_short, memory_limit]))
    return Tuning(name, tuple(sorted(measurements, key=lambda m: m.workers)), missing, persistent)


def _default_counts() -> tuple[list[int], str]:
    """Return the numbers of workers to try, and a note if memory keeps them low."""
    # Twice the cores is worth trying on a small machine, where workers may wait for a disk or a network.
    wanted, warm = min(max(memory.usable_cores(), 4), 16), [worker.pid for worker in pool.idle]
    most = max(1, min(wanted, len(warm) + memory.room_for_workers(warm)))
    note = (
        f"No more than {plural(most, 'worker')} were tried, since more may not fit in the free memory. "
        f"To try them all the same, add `--workers 0,{most},{wanted}`."
    )
    return sorted({0, most, *(2**power for power in range(5) if 2**power < most)}), note if most < wanted else ""


def _warm_up(trial: Any, advance: Callable[[], None]) -> bool:
    """Start the workers, and return whether they have all finished importing."""
    warming.prepare_for(trial, most=trial.num_workers)
    deadline = time.monotonic() + _SECONDS_FOR_IMPORTS
    if start_method(trial) != "fork" and pool.is_open and settings.repair and settings.reuse_workers:
        pool.start_missing(trial.num_workers, lambda _: advance())
    while pool.is_warming_up() and time.monotonic() < deadline:
        advance()
        time.sleep(0.05)
    return not pool.is_warming_up()


@dataclass
class _Timed(Errand):
    """Load a batch, and give only its seconds and its number of samples, since sending it is a cost of workers."""

    indices: Any

    def run(self, fetcher: Any, fetch: Fetch) -> tuple[float, int]:
        start = time.perf_counter()
        fetch(self.indices)
        return time.perf_counter() - start, len(self.indices) if fetcher.auto_collation else 1


def _until_timeout(batches: Iterable[Any]) -> Iterator[Any]:
    try:
        yield from batches
    except RuntimeError as error:
        if "DataLoader timed out" not in str(error):
            raise


def _measure_alone(loader: Any, seconds: float, end: float, advance: Callable[[str], None]) -> Measurement | None:
    """Measure without workers. Each epoch gets a new copy of the dataset, so that a cache favours neither side."""
    stop, startups, spent, samples = time.monotonic() + seconds, list[float](), 0.0, 0
    while not startups or time.monotonic() < stop:
        errands = map(_Timed, trial_runs.indices_of(loader))
        # A batch that is loaded ahead would have to be waited for at the end.
        trial = trial_runs.as_without_workers(
            loader, errands, timeout=max(end - time.monotonic(), 0.01), prefetch_factor=1
        )
        iterator, before = iter(trial), samples
        for duration, size in _until_timeout(iterator):
            if samples == before:
                startups.append(duration)
            spent, samples = spent + duration, samples + size
            advance("num_workers=0")
            if time.monotonic() > stop:
                break
        abandon(iterator)
        if samples == before:
            break
    return Measurement(0, statistics.median(startups), samples / spent, 0) if startups else None


def _measure(
    loader: Any, seconds: float, end: float, advance: Callable[[str], None], *, count: int, is_persistent: bool = False
) -> Measurement | None:
    """Measure with workers. A whole epoch counts its start-up, as in training, and a cut one a share of it."""
    start = time.monotonic()
    trial = trial_runs.trial_of(loader, count, timeout=max(end - start, 0.01), persistent_workers=is_persistent)
    startups, samples, used, spent = list[float](), 0, 0, 0.0
    while not startups or time.monotonic() < start + seconds:
        began, batches, is_cut = time.monotonic(), 0, False
        for batch in _until_timeout(iterator := iter(trial)):
            now, batches, samples = time.monotonic(), batches + 1, samples + _size_of(batch, trial)
            if batches == 1:
                startups.append(now - began)
            # Workers deliver in rounds, and half a round would count their time without their batches.
            is_cut = now > start + seconds and batches % count == 0
            if not used and (batches > 2 * count or is_cut or batches == _length(trial)):
                used = sum(memory.used_by(worker.pid) for worker in iterator._workers)
                spent -= time.monotonic() - now
            advance(f"num_workers={count}")
            if is_cut:
                startup = max(0, startups[-1] - (now - began) * count / batches)
                spent -= startup * max(0, 1 - batches / (_length(trial) or math.inf))
                break
        spent += time.monotonic() - began
        if is_cut or not batches:
            abandon(iterator)
            break
    trial._iterator = None
    return Measurement(count, statistics.median(startups), samples / spent, used) if startups else None


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None


def _size_of(batch: Any, loader: Any) -> int:
    if loader.batch_size or loader.batch_sampler is None:
        return int(loader.batch_size or 1)
    return next((len(value) for _, value in batch_fields.fields_of(batch) if getattr(value, "ndim", 0)), 1)
