"""What the workers of one iterator have to tell, and what the kernel notices about them: output, findings, stalls."""

from __future__ import annotations

import re
import sys
import time
import types
from collections.abc import Callable, Iterable
from typing import Any

from nbsafe.base import reporting
from nbsafe.base.findings import Finding, NbSafeError
from nbsafe.base.introspect import package_of
from nbsafe.base.origins import notebook
from nbsafe.base.reporting import reporter, say
from nbsafe.base.settings import Settings, settings
from nbsafe.checks import examination
from nbsafe.checks.rules import copied_generator, lost_cache, stale_workers
from nbsafe.checks.subject import GIVES_UP, Subject, is_trial
from nbsafe.loader import stalls
from nbsafe.loader.tasks import Tasks
from nbsafe.loader.worker.prompts import Answer
from nbsafe.loader.worker_handle import WorkerHandle
from nbsafe.workers import pokes
from nbsafe.workers.journal import Event
from nbsafe.workers.pool import pool
from nbsafe.workers.progress import StallWatch
from nbsafe.workers.relay import Relay

_SECONDS_FOR_A_STACK, _SECONDS_BEFORE_A_NOTICE = 0.3, 3.0
_BATCHES_BEFORE_A_LOOK = 64


class News:
    """Reads the journals of one iterator's workers, and acts on what is in them."""

    def __init__(self, subject: Subject, members: list[WorkerHandle]) -> None:
        """Follow the workers in `members`, which is the supervisor's own list."""
        self._members, self._repeats = members, copied_generator.Repeats(subject)
        self._name, self._is_trial, self._dataset_id = subject.name, is_trial(subject.loader), id(subject.dataset)
        self._relay, self._gives_up = Relay(settings.max_output_lines), GIVES_UP in vars(subject.loader)
        self._lost_caches: set[Finding] = set()
        self._has_told_of_a_stall = self._has_asked = self._is_forked = self.are_arrays_read_only = False
        # Pickled errors that came outside any batch.
        self.failures: list[bytes] = []
        # By worker: the question that it waits at, or None if it waits for its turn to ask.
        self._prompts: dict[int, str | None] = {}
        # For the batch that is being awaited.
        self.stall: StallWatch | None = None
        self._changes: stale_workers.EpochWatch | None = None
        self._next_look = _BATCHES_BEFORE_A_LOOK
        self._waiting_since: float | None = None
        self._remove_notice: Callable[[], None] | None = None

    def begin(self, *, is_forked: bool) -> None:
        self._is_forked = is_forked
        # Forked workers print all that they did without nbsafe, unless the user has set a limit.
        if is_forked and settings.max_output_lines == Settings.max_output_lines:
            self._relay = Relay(None)

    def read(self) -> None:
        for number, member in enumerate(self._members):
            if events := member.events():
                self._take(number, events)

    def forget_workers(self) -> None:
        """Drop what the old workers had said, since new ones get their numbers."""
        self._prompts.clear()
        self._relay.forget_children()
        self.stall = None

    def watch_for_changes(self, iterator: Any) -> None:
        """Note the dataset as it is now, when workers get it."""
        if not self._is_trial and stale_workers.NAME not in settings.ignore:
            with reporting.own_faults_skipped(f"the rule {stale_workers.NAME}"):
                self._changes = stale_workers.EpochWatch(_roots_of(iterator))

    def look_for_changes(self, iterator: Any, batches: int) -> None:
        """Tell if the loop has changed the dataset. It looks at the last batch, and ever less often before that."""
        is_last = not iterator._task_info
        if self._changes is None or batches < 2 or not (is_last or batches >= self._next_look):
            return
        watch, self._next_look = self._changes, batches * 4
        self._changes = None if is_last else watch
        with reporting.own_faults_skipped(f"the rule {stale_workers.NAME}"):
            reporter.tell(examination.report_of(self._name, watch.findings(_roots_of(iterator))))

    def begin_waiting(self) -> None:
        self._waiting_since = self._waiting_since or time.monotonic()

    def note_imports(self, modules: list[str]) -> None:
        """Say what the awaited workers are importing, if the wait is long. It goes away when a batch comes."""
        self.begin_waiting()
        is_long = time.monotonic() - (self._waiting_since or 0) > _SECONDS_BEFORE_A_NOTICE
        packages = {package_of(name) for name in modules} - sys.stdlib_module_names - {"nbsafe"}
        if is_long and packages and self._remove_notice is None:
            self._remove_notice = reporter.notice(
                f"{self._name} is waiting for new workers, which are importing {', '.join(sorted(packages))}. "
                "Later epochs use the same workers, and do not wait."
            )

    def end_waiting(self) -> None:
        remove, self._remove_notice, self._waiting_since = self._remove_notice, None, None
        if remove:
            remove()

    def end_epoch(self) -> None:
        self.end_waiting()
        self.read()
        self._relay.end_epoch()
        self._has_told_of_a_stall = False

    def last_words(self, number: int) -> Iterable[str]:
        return self._relay.last_words.get(number, ())

    @property
    def is_asking(self) -> bool:
        """Whether a worker stands at a prompt, or has done so in this epoch. The user's time is not a sample's."""
        return self._has_asked

    def answer_a_prompt(self, iterator: Any) -> bool:
        """Ask the user, if the worker whose batch is awaited stands at a prompt. Return whether it does."""
        number = next(iter(_owing(iterator) or self._prompts), 0)
        if number not in self._prompts:
            return False
        prompt = self._prompts.pop(number)
        try:
            line = "" if prompt is None else input(prompt)
        except (EOFError, NotImplementedError):
            raise NbSafeError(
                f"Worker {number} of {self._name} stopped at a breakpoint or at input(), and nobody can answer here.\n"
                "Fix: take that call out, or run the notebook where you can type."
            ) from None
        named = {word: notebook.namespace.get(word) for word in re.findall(r"\w+", line)}
        modules = {word: value.__name__ for word, value in named.items() if type(value) is types.ModuleType}
        iterator._index_queues[number].put(Answer(line, modules))
        self.stall = None
        return True

    def watch_for_a_stall(self, iterator: Any, tasks: Tasks) -> None:
        self.stall = self.stall or StallWatch(settings.stall_seconds)
        number = next(iter(_owing(iterator)), 0)
        member = self._members[number]
        self.note_imports(member.importing())
        if self._has_told_of_a_stall or self._gives_up or not (pid := member.pid) or not self.stall.is_stalled(pid):
            return
        self._has_told_of_a_stall = True
        self.read()
        pokes.ask_for_stack(pid)
        time.sleep(_SECONDS_FOR_A_STACK)
        events = member.events()
        dump = [event for event in events if event[0] == "native" and stalls.is_part_of_a_dump(event[1])]
        self._take(number, [event for event in events if event not in dump])
        waited, lines = time.monotonic() - self.stall.began, [line for _, line in dump]
        worker = f"worker {number} is doing nothing{tasks.whereabouts(number, iterator)}"
        print(stalls.message(self._name, worker, waited, lines, is_forked=self._is_forked), file=sys.stderr, flush=True)

    def tell_of_waste(self, *, was_aborted: bool) -> None:
        """Tell of caches that are lost and workers that are retired epoch after epoch. Once is no waste."""
        lost, self._lost_caches = self._lost_caches, set()
        again = [each for each in lost if not reporter.is_first_time((each.rule, each.path, self._dataset_id))]
        reporter.tell(examination.report_of(self._name, again))
        has_run = self._members and not self._is_forked and not was_aborted and self._members[0].pid
        if has_run and (reason := pool.note_epoch([member.retirement for member in self._members])):
            say(
                f"every epoch of {self._name} waits for new workers, since a worker has to be replaced "
                f"when {reason}. End or close that before the dataset returns, or set persistent_workers=True."
            )

    def _take(self, number: int, events: list[Event]) -> None:
        for kind, content in self._relay.show(number, events):
            if kind == "failure":
                self.failures.append(content)
            elif kind == "read-only":
                self.are_arrays_read_only = True
            elif kind == "prompt":
                self._prompts[number], self._has_asked = content, True
            elif kind == "drawn":
                if not self._is_trial:
                    reporter.tell(examination.report_of(self._name, self._repeats.note(*content)))
            elif content.rule == lost_cache.NAME:
                self._lost_caches.add(content)
            elif not self._is_trial:
                reporter.tell(examination.report_of(self._name, [content]))


def _roots_of(iterator: Any) -> dict[str, object]:
    return {".dataset": iterator._dataset, ".collate_fn": iterator._collate_fn}


def _owing(iterator: Any) -> list[int]:
    """Return the workers that owe a batch, in the order in which their batches are due."""
    owed = [task[0] for _, task in sorted(getattr(iterator, "_task_info", {}).items()) if len(task) == 1]
    return [number for number in owed if iterator._workers_status[number]]
