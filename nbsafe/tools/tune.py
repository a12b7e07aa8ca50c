"""`nbsafe.tune`: do workers help this loader, and how many?"""

from __future__ import annotations

import functools
import os
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from nbsafe import origins
from nbsafe.checks.subject import loader_in
from nbsafe.loader import warming
from nbsafe.reporting import reporter
from nbsafe.tools import batch_fields, trial_runs
from nbsafe.workers import memory
from nbsafe.workers.pool import pool

# More workers must save this share of an epoch to be worth their memory.
_WORTHWHILE = 0.1
_BAR_WIDTH = 24
_MOST_BATCHES_ALONE, _SECONDS_TO_START = 2000, 30


@dataclass(frozen=True)
class Measurement:
    workers: int
    startup_seconds: float
    samples_per_second: float
    memory_bytes: int


@dataclass(frozen=True, repr=False)
class Tuning:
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
        if not (count := self.recommended):
            is_shown = count == 0 and len(rates) > 1
            return (
                f"use num_workers=0 for {self.name}: workers do not help it" if is_shown else "too little was measured"
            )
        gain = f": {rates[count] / rates[0]:.1f} times as fast as none" if rates.get(0) else ""
        return f"use num_workers={count} for {self.name}{gain}"

    def rows(self) -> list[tuple[Measurement, float, list[str]]]:
        """Each measurement with its share of the best rate, and its figures as text."""
        best = max((m.samples_per_second for m in self.measurements), default=0) or 1
        return [
            (
                m,
                m.samples_per_second / best,
                [
                    f"{m.samples_per_second:,.0f}",
                    f"{m.startup_seconds * 1000:,.0f} ms",
                    f"{m.memory_bytes / 1e6:,.0f} MB",
                ],
            )
            for m in self.measurements
        ]

    def __repr__(self) -> str:
        lines = [
            f"nbsafe: {self.headline}",
            f"workers {'':{_BAR_WIDTH}} {'samples/s':>11} {'first batch':>12} {'memory':>10}",
        ]
        for measurement, share, (rate, startup, used) in self.rows():
            bar = "#" * max(1, round(share * _BAR_WIDTH))
            lines.append(f"{measurement.workers:7} {bar:{_BAR_WIDTH}} {rate:>11} {startup:>12} {used:>10}")
        return "\n  ".join([*lines, *self.notes])


def tune(loader: Any, seconds: float = 30, workers: Iterable[int] | None = None) -> Tuning:
    """Measure a loader with several worker counts for about `seconds` in all, and recommend one.

    `workers` defaults to 0, 1, 2, 4 and so on, up to the number of cores. An interrupt returns what has been
    measured. The loader, its dataset and the random state are left as they were.
    """
    name, loader = origins.name_of(loader, "the DataLoader"), loader_in(loader, "tune")
    counts = _default_counts() if workers is None else sorted(set(workers))
    if not counts or any(type(count) is not int or count < 0 for count in counts):
        raise ValueError(f"workers must be whole numbers from 0 up, such as [0, 2, 4], not {counts!r}")
    if not isinstance(seconds, (int, float)) or not seconds > 0:
        raise ValueError(f"seconds must be a number above 0, not {seconds!r}")
    if _length(loader) == 0:
        raise ValueError(f"{name} gives no batch, so there is nothing to measure")
    trial_runs.tell_findings(loader)
    start, measurements, cut_short = time.monotonic(), list[Measurement](), ""
    end, persistent = start + seconds, None
    with reporter.progress() as show, trial_runs.random_state_kept(loader):

        def advance(label: str) -> None:
            show(label, min(1.0, (time.monotonic() - start) / seconds))

        try:
            # Workers that are still importing would slow whatever is measured beside them.
            _warm_up(trial_runs.trial_of(loader, counts[-1] or 1), (time.monotonic() + end) / 2, advance)
            for position, count in enumerate(counts):
                share = (end - time.monotonic()) / (len(counts) + bool(counts[-1]) - position)
                measure = functools.partial(_measure, count=count) if count else _measure_alone
                if share <= 0 or not (measured := measure(loader, share, end, advance)):
                    cut_short = f"The time ran out at num_workers={count}. Give more: seconds={seconds * 3:g}."
                    break
                measurements.append(measured)
            if not cut_short and counts[-1] and (left := end - time.monotonic()) > 0:
                best = max((m for m in measurements if m.workers), key=lambda m: m.samples_per_second)
                persistent = _measure(loader, left * 0.9, end, advance, count=best.workers, is_persistent=True)
        except KeyboardInterrupt:
            cut_short = "Interrupted before all worker counts were measured."
    return Tuning(name, tuple(measurements), cut_short, persistent)


def _default_counts() -> list[int]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Twice the cores is worth trying on a small machine, where workers may wait for a disk or a network.
    most = max(1, min(max(cores, 4), memory.room_for_workers(), 16))
    return sorted({0, most, *(2**power for power in range(5) if 2**power < most)})


def _warm_up(trial: Any, deadline: float, advance: Callable[[str], None]) -> None:
    warming.prepare_for(trial)
    while pool.is_warming_up() and time.monotonic() < deadline:
        advance("starting workers")
        time.sleep(0.05)


def _measure_alone(loader: Any, seconds: float, end: float, advance: Callable[[str], None]) -> Measurement | None:
    """Each epoch gets a new copy of the dataset, as it does with workers, so that a cache favours neither."""
    stop, epochs = time.monotonic() + seconds, list[tuple[float, float, int]]()
    indices = trial_runs.first_indices(loader, _MOST_BATCHES_ALONE)
    while not epochs or time.monotonic() < stop:
        advance("num_workers=0")
        use = functools.partial(
            _time_an_epoch, stop - time.monotonic(), loader.batch_size or (loader.batch_sampler is None)
        )
        try:
            # The first epoch may have to wait for a worker to start.
            found = list(
                trial_runs.without_workers(
                    loader, indices, use, timeout=max(end - time.monotonic(), 0) + _SECONDS_TO_START
                )
            )
        except RuntimeError as error:
            if "DataLoader timed out" not in str(error):
                raise
            found = []
        if not found:
            break
        epochs += found
    if not epochs:
        return None
    startups, durations, samples = zip(*epochs, strict=True)
    return Measurement(0, statistics.median(startups), sum(samples) / sum(durations), 0)


def _time_an_epoch(seconds: float, batch_size: int, loader: Any) -> Iterator[tuple[float, float, int]]:
    start, startup, samples = time.perf_counter(), 0.0, 0
    for batch in loader:
        startup = startup or time.perf_counter() - start
        samples += batch_size or _size_of(batch, loader)
        if time.perf_counter() > start + seconds:
            break
    yield from [(startup, time.perf_counter() - start, samples)] if samples else []


def _measure(
    loader: Any, seconds: float, end: float, advance: Callable[[str], None], *, count: int, is_persistent: bool = False
) -> Measurement | None:
    """Whole epochs count their start-up, as they would in training. One that is cut off counts it in proportion."""
    start = time.monotonic()
    trial = trial_runs.trial_of(loader, count, timeout=max(end - start, 0.01), persistent_workers=is_persistent)
    startups, samples, used, excused = list[float](), 0, 0, 0.0
    while time.monotonic() < start + seconds:
        began, batches = time.monotonic(), 0
        try:
            for batch in (iterator := iter(trial)):
                now, batches, samples = time.monotonic(), batches + 1, samples + _size_of(batch, trial)
                if batches == 1:
                    startups.append(now - began)
                if not used and (batches > 2 * count or now > start + seconds or batches == _length(trial)):
                    used = sum(memory.used_by(worker.pid) for worker in iterator._workers)
                    excused += time.monotonic() - now
                advance(f"num_workers={count}")
                if now > start + seconds:
                    excused += (startups[-1] - (now - began) / batches) * max(0, 1 - batches / (_length(trial) or 1e18))
                    break
            elapsed = time.monotonic() - start
        except RuntimeError as error:
            if "DataLoader timed out" not in str(error):
                raise
            elapsed = time.monotonic() - start
        iterator = None
        if not batches:
            break
    trial._iterator = None
    if not startups:
        return None
    return Measurement(count, sorted(startups)[len(startups) // 2], samples / (elapsed - excused), used)


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None


def _size_of(batch: Any, loader: Any) -> int:
    if loader.batch_size or loader.batch_sampler is None:
        return int(loader.batch_size or 1)
    return next((len(value) for _, value in batch_fields.fields_of(batch) if getattr(value, "ndim", 0)), 1)
