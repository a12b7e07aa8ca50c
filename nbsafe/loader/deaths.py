"""Why a wait for a batch has failed: which workers have died, and the error that says so."""

from __future__ import annotations

import time
from typing import Any, NamedTuple

from nbsafe.base.findings import NbSafeError
from nbsafe.base.reporting import say
from nbsafe.loader import board
from nbsafe.loader.ending import SECONDS_BETWEEN_READS
from nbsafe.loader.news import News
from nbsafe.loader.tasks import Tasks
from nbsafe.loader.worker_handle import WorkerHandle
from nbsafe.workers import crashes

_SECONDS_FOR_A_DEATH_TO_SHOW = 1.0


class Death(NamedTuple):
    """The end of one worker, which had this number in its loader."""

    worker: int
    pid: int
    exit_code: int

    def tell_of_its_replacement(self, loader: str, tasks: Tasks, iterator: Any) -> None:
        size = tasks.sizes.get(self.worker)
        used = f", when it had {size / 1e6:,.0f} MB of memory" if size else ""
        hint = " Most likely the machine ran out of memory." if self.exit_code == -9 else ""
        say(
            f"worker {self.worker} of {loader} {crashes.what_happened(self.exit_code)}"
            f"{tasks.whereabouts(self.worker, iterator)}{used}.{hint} New workers go on with the epoch, and no sample "
            "is skipped."
        )

    def error(self, tasks: Tasks, iterator: Any, news: News, objection: str) -> NbSafeError:
        """Return the error that ends the epoch. `objection` says why no new workers go on with it."""
        where = tasks.whereabouts(self.worker, iterator)
        about = " ".join(filter(None, [f"It died{where}." if where else "", objection]))
        text = crashes.explain_worker(*self, news.last_words(self.worker), about)
        error = NbSafeError(
            f"{text}\nA likely cause: {crashes.READ_ONLY_ADVICE}" if news.are_arrays_read_only else text
        )
        task, place = tasks.in_hand(self.worker)
        error.death = crashes.in_short(self.exit_code)
        error.sample = place if task and place > board.IN_THE_BATCH else None
        return error


def among(members: list[WorkerHandle], were_working: list[bool], error: Exception | None) -> list[Death]:
    """Return the deaths of workers that were at work when a wait ended with this error."""
    working = {number: member for number, member in enumerate(members) if were_working[number]}
    if isinstance(error, (OSError, EOFError)) and working:
        # The connection for a batch's memory broke, which comes a moment before the death shows.
        deadline = time.monotonic() + _SECONDS_FOR_A_DEATH_TO_SHOW
        while time.monotonic() < deadline and all(member.poll() is None for member in working.values()):
            time.sleep(SECONDS_BETWEEN_READS)
    return [Death(number, each.pid or 0, code) for number, each in working.items() if (code := each.poll()) is not None]
