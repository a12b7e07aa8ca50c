"""`nbsafe.profile`: split the time of a sample among reading, each transform and collation.

A worker loads batches under pyinstrument, which notes the stack at short intervals. A step is any function or
callable object that the dataset holds, so no library has to be known. Time goes to the innermost step on the stack.
"""

from __future__ import annotations

import collections
import functools
import os
import re
import time
import traceback
import types
from dataclasses import dataclass
from typing import Any

import torch

from nbsafe.base import introspect, modules, origins
from nbsafe.base.findings import BadArgument, plural
from nbsafe.base.introspect import is_function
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
_MOST_SHOWN, _SMALLEST_SHARE = 20, 0.05
_PACKAGE = re.compile(r"(?:site|dist)-packages[\\/](\w+)")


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
    # The calls that take the most of "reading", such as `imread`.
    reading: tuple[Step, ...] = ()

    def page(self) -> Page:
        if not self.steps:
            return Page("too little was measured")
        longest = sorted(self.steps, key=lambda step: -step.share)[:_MOST_SHOWN]
        rows: list[list[str | Bar]] = [
            [
                step.name if step is whole else f"- {step.name}",
                Bar(step.share, step is longest[0]),
                f"{step.share:.0%}",
                f"{step.seconds_per_sample * 1000:,.2f} ms",
            ]
            for whole in self.steps
            if whole in longest
            for step in (whole, *(self.reading if whole.name == READING else ()))
        ]
        total = sum(step.seconds_per_sample for step in self.steps)
        headline = (
            f"a sample of {self.name} takes {total * 1000:,.2f} ms, {longest[0].share:.0%} of it in {longest[0].name}"
        )
        if longest[0].name == READING and self.reading:
            headline += f", and {self.reading[0].share:.0%} in {self.reading[0].name}"
        note = (
            f"Measured on {plural(self.samples, 'sample')} in one worker. Reading is all that the dataset does itself."
        )
        return Page(headline, [Table(["step", "", "share", "per sample"], rows)], [note])


@without_own_frames
def profile(loader: Any, seconds: float = 10) -> Profile:
    """Load the batches of a DataLoader, or the samples of a dataset, in one worker, and say where the time goes.

    It runs for `seconds` or one epoch. An interrupt returns what has been measured.
    The loader, its dataset and the random state are left as they were.
    """
    trial_runs.check_seconds(seconds)
    spent: dict[str, float] = collections.defaultdict(float)
    samples, start, was_interrupted = 0, 0.0, False
    calls: dict[str, float] = collections.defaultdict(float)
    given = trial_runs.loader_for(target := loader, "profile", 8)
    if given is not target:
        given.collate_fn = len  # Without a loader, nothing says how the samples make a batch.
    with trial_runs.trying(given, "profile") as (name, loader), reporter.progress() as show:
        name = name if given is target else origins.name_of(target, "the dataset")
        iterator = iter(
            trial_runs.trial_of(loader, 1, map(_Profiled, trial_runs.indices_of(loader)), prefetch_factor=1)
        )
        try:
            for number, (size, times, reading) in enumerate(iterator):
                if number == 1:  # The first batch pays for imports and cold caches.
                    samples = 0
                    spent.clear()
                    calls.clear()
                samples, start = samples + size, start or time.monotonic() - sum(times.values())
                for step, duration in times.items():
                    spent[step] += duration
                for call, duration in reading.items():
                    calls[call] += duration
                show("profiling", min(1.0, (time.monotonic() - start) / seconds))
                if time.monotonic() > start + seconds:
                    break
        except KeyboardInterrupt:
            was_interrupted = True
        abandon(iterator)
    if not samples and not was_interrupted:
        raise BadArgument(f"{name} gives no batch, so there is nothing to measure")
    order, total = sorted(spent, key=lambda step: step == COLLATION), sum(spent.values()) or 1
    longest = [call for call in sorted(calls, key=lambda call: -calls[call]) if calls[call] > total * _SMALLEST_SHARE]
    steps = tuple(Step(step, spent[step] / total, spent[step] / samples) for step in order)
    return Profile(
        name, samples, steps, tuple(Step(call, calls[call] / total, calls[call] / samples) for call in longest)
    )


@dataclass
class _Profiled(Errand):
    """Load a batch, and give its number of samples, the seconds of each step, and those of each call that reads."""

    indices: Any

    def run(self, fetcher: Any, fetch: Fetch) -> tuple[int, dict[str, float], dict[str, float]]:
        from pyinstrument import Profiler

        if (steps := vars(fetcher).get("_nbsafe_steps")) is None:
            steps = vars(fetcher)["_nbsafe_steps"] = _Steps(fetcher.dataset)
            fetcher.collate_fn = functools.partial(_collating, fetcher.collate_fn)
        depth = sum(1 for _ in traceback.walk_stack(None))
        with Profiler(_INTERVAL_FOR_EACH_FRAME * depth, async_mode="disabled") as profiler:
            fetch(self.indices)
        assert profiler.last_session is not None
        times = dict.fromkeys([READING, *steps.in_pipelines, COLLATION], 0.0)
        reading: dict[str, float] = {}
        for stack, seconds in profiler.last_session.frame_records:
            step = steps.at(stack)
            times[step] = times.get(step, 0) + seconds
            if step == READING and (call := _call_in(stack)):
                reading[call] = reading.get(call, 0) + seconds
        return len(self.indices) if fetcher.auto_collation else 1, times, reading


def _call_in(stack: list[str]) -> str:
    """Name the first call that leaves the dataset's own code, such as `requests.get`. It is empty if there is none."""
    frames = [frame.partition("\x01")[0].split("\0")[:2] for frame in stack]
    loading = [at for at, (function, _) in enumerate(frames) if function == "__getitem__"]
    if not loading:
        return ""
    # The dataset may be a library's, such as `ImageFolder`. Its own package then counts as its code.
    own = max((at for at in range(loading[0], len(frames)) if _is_the_users(frames[at][1])), default=loading[-1])
    inside, home = frames[own + 1 :], _PACKAGE.findall(frames[own][1])
    for function, file in inside:
        package = _PACKAGE.findall(file)
        if not (package and package == home) and not function.startswith("<"):
            return ".".join([*package[-1:], function])
    return ""


def _is_the_users(file: str) -> bool:
    is_a_file = not file.startswith("<") and f"{os.sep}nbsafe{os.sep}" not in file
    return file in origins.notebook.cell_numbers or (is_a_file and not modules.is_installed_file(file))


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
                is_function(step) and node.parent and _is_a_method_of_a_step(node.parent.obj)
            ):
                continue
            if isinstance(step, (type, torch.utils.data.Dataset, functools.partial)):
                continue
            name = introspect.short_name(step)
            if not is_function(step):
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
                cls = note[1:].rpartition(".")[2]  # It is the qualified name.
                if function in ("__call__", "forward") and note[0] == "c" and cls in self._classes:
                    return cls
        return READING


def _is_a_method_of_a_step(value: object) -> bool:
    return type(value) is types.MethodType and callable(value.__self__) and not isinstance(value.__self__, type)


def _is_a_list_of_steps(value: object) -> bool:
    return isinstance(value, (list, tuple)) and bool(value) and callable(value[0])
