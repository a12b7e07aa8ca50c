"""`nbsafe.profile`: split the time of a sample among reading, each transform and collation.

A worker loads batches under pyinstrument, which notes the stack at short intervals. A step is any function or
callable object that the dataset holds, so no library has to be known. Time goes to the innermost step on the stack.
"""

from __future__ import annotations

import collections
import functools
import re
import time
import traceback
import types
from dataclasses import dataclass
from typing import Any

import torch

from nbsafe.base import introspect, origins
from nbsafe.base.findings import BadArgument, plural
from nbsafe.base.pages import Bar, Page, Shown, Table
from nbsafe.base.reporting import reporter, without_own_frames
from nbsafe.graph import edges
from nbsafe.loader.errands import Errand, Fetch
from nbsafe.loader.patches import abandon
from nbsafe.tools import trial_runs
from nbsafe.transport.reach import reach_of

READING, COLLATION = "reading", "collation"
# Noting a stack takes time for each frame, and a forked worker's stack begins with all of the kernel's.
_INTERVAL_FOR_EACH_FRAME = 2e-5
_SOUNDS_LIKE_READING = re.compile(r"load|read|open")
_MOST_SHOWN = 20


@dataclass(frozen=True)
class Step:
    """One part of loading a sample, with its share of the time, from 0 to 1."""

    name: str
    share: float
    seconds_per_sample: float


@dataclass(frozen=True, repr=False)
class Profile(Shown):
    """The steps in the order in which the dataset holds them, from reading to collation."""

    name: str
    samples: int
    steps: tuple[Step, ...]

    def page(self) -> Page:
        if not self.steps:
            return Page("too little was measured")
        longest = sorted(self.steps, key=lambda step: -step.share)[:_MOST_SHOWN]
        rows: list[list[str | Bar]] = [
            [
                step.name,
                Bar(step.share, step is longest[0]),
                f"{step.share:.0%}",
                f"{step.seconds_per_sample * 1000:,.2f} ms",
            ]
            for step in self.steps
            if step in longest
        ]
        total = sum(step.seconds_per_sample for step in self.steps)
        headline = (
            f"a sample of {self.name} takes {total * 1000:,.2f} ms, {longest[0].share:.0%} of it in {longest[0].name}"
        )
        note = (
            f"Measured on {plural(self.samples, 'sample')} in one worker. Reading is all that the dataset does itself."
        )
        return Page(headline, [Table(["step", "", "share", "per sample"], rows)], [note])


@without_own_frames
def profile(loader: Any, seconds: float = 10) -> Profile:
    """Load a loader's batches in one worker, for `seconds` or one epoch, and say where the time goes.

    An interrupt returns what has been measured. The loader, its dataset and the random state are left as they were.
    """
    trial_runs.check_seconds(seconds)
    spent: dict[str, float] = collections.defaultdict(float)
    samples, start, was_interrupted = 0, 0.0, False
    with trial_runs.trying(loader, "profile") as (name, loader), reporter.progress() as show:
        iterator = iter(
            trial_runs.trial_of(loader, 1, map(_Profiled, trial_runs.indices_of(loader)), prefetch_factor=1)
        )
        try:
            for number, (size, times) in enumerate(iterator):
                if number == 1:  # The first batch pays for imports and cold caches.
                    samples = 0
                    spent.clear()
                samples, start = samples + size, start or time.monotonic() - sum(times.values())
                for step, duration in times.items():
                    spent[step] += duration
                show("profiling", min(1.0, (time.monotonic() - start) / seconds))
                if time.monotonic() > start + seconds:
                    break
        except KeyboardInterrupt:
            was_interrupted = True
        abandon(iterator)
    if not samples and not was_interrupted:
        raise BadArgument(f"{name} gives no batch, so there is nothing to measure")
    order, total = sorted(spent, key=lambda step: step == COLLATION), sum(spent.values()) or 1
    return Profile(name, samples, tuple(Step(step, spent[step] / total, spent[step] / samples) for step in order))


@dataclass
class _Profiled(Errand):
    """Load a batch, and give its number of samples and the seconds of each step."""

    indices: Any

    def run(self, fetcher: Any, fetch: Fetch) -> tuple[int, dict[str, float]]:
        from pyinstrument import Profiler

        if (steps := vars(fetcher).get("_nbsafe_steps")) is None:
            steps = vars(fetcher)["_nbsafe_steps"] = _Steps(fetcher.dataset)
            fetcher.collate_fn = functools.partial(_collating, fetcher.collate_fn)
        depth = sum(1 for _ in traceback.walk_stack(None))
        with Profiler(_INTERVAL_FOR_EACH_FRAME * depth, async_mode="disabled") as profiler:
            fetch(self.indices)
        assert profiler.last_session is not None
        times = dict.fromkeys([READING, *steps.in_pipelines, COLLATION], 0.0)
        for stack, seconds in profiler.last_session.frame_records:
            step = steps.at(stack)
            times[step] = times.get(step, 0) + seconds
        return len(self.indices) if fetcher.auto_collation else 1, times


def _collating(collate_fn: Any, samples: Any) -> Any:
    """Mark the stack."""
    return collate_fn(samples)


class _Steps:
    """The steps that a dataset holds, known by how they show in pyinstrument's stacks."""

    def __init__(self, dataset: Any) -> None:
        self._classes: set[str] = set()
        self._functions: dict[tuple[str, int], str] = {}
        # They are listed even if they are too quick to be seen.
        self.in_pipelines: list[str] = []
        for node in reach_of({"dataset": dataset}).nodes:
            step = node.obj.__func__ if type(node.obj) is types.MethodType else node.obj
            if node.is_dormant or node.step not in ("attribute", "item", "global", "part") or not callable(step):
                continue
            # The methods of a transform are no steps of their own.
            if _is_a_method_of_a_step(node.obj) or (
                type(step) is types.FunctionType and node.parent and _is_a_method_of_a_step(node.parent.obj)
            ):
                continue
            if isinstance(step, (type, torch.utils.data.Dataset, functools.partial)):
                continue
            name = introspect.short_name(step)
            if type(step) is not types.FunctionType:
                self._classes.add(name)
            elif (
                (node.step != "item" and _SOUNDS_LIKE_READING.search(name))
                or name.startswith("__")
                or name == "forward"
            ):
                continue
            else:
                name = f"lambda ({origins.place_of(step)})" if name == "<lambda>" else name
                self._functions[step.__code__.co_filename, step.__code__.co_firstlineno] = name
            if node.step == "item" and not edges.holds(
                vars(step) if hasattr(step, "__dict__") else None, _is_a_list_of_steps, 2
            ):
                self.in_pipelines.append(name)

    def at(self, stack: list[str]) -> str:
        """Name the step that a stack is in. A frame is its function, file and line, then notes such as its class."""
        frames = [frame.split("\x01") for frame in stack]
        if any(frame[0].startswith("_collating\0") for frame in frames):
            return COLLATION
        for identity, *notes in reversed(frames):
            function, file, line = identity.split("\0")[:3]
            if name := self._functions.get((file, int(line))):
                return name
            for note in notes:
                if function in ("__call__", "forward") and note.startswith("c") and note[1:] in self._classes:
                    return note[1:]
        return READING


def _is_a_method_of_a_step(value: object) -> bool:
    return type(value) is types.MethodType and callable(value.__self__) and not isinstance(value.__self__, type)


def _is_a_list_of_steps(value: object) -> bool:
    return isinstance(value, (list, tuple)) and bool(value) and callable(value[0])
