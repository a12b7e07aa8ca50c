"""Show each finding once, and the progress of a long call."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator

from nbsafe.findings import Finding, Report
from nbsafe.origins import notebook
from nbsafe.settings import settings


def is_ignored(finding: Finding) -> bool:
    return finding.rule in settings.ignore or f"{finding.rule}:{finding.path}" in settings.ignore


def _print(report: Report) -> None:
    print(repr(report), file=sys.stderr)


@contextlib.contextmanager
def _progress_line() -> Iterator[Callable[[str, float], None]]:
    drawn = ""

    def show(label: str, share: float) -> None:
        nonlocal drawn
        if (line := f"\r[{'#' * round(share * 30):30}] {label:20}") != drawn and sys.stderr.isatty():
            print(drawn := line, end="", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        if drawn:
            print("\r" + " " * len(drawn), end="\r", file=sys.stderr)


@contextlib.contextmanager
def own_faults_skipped(what: str) -> Iterator[None]:
    """For a step that the user's work can do without. A fault of nbsafe's in it costs one line, once."""
    try:
        yield
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{os.path.basename(frame.filename)}:{frame.lineno}"
        if reporter.is_first_time((what, where)):
            text = " ".join(f"{type(error).__name__}: {error}".split())[:200]
            print(
                f"nbsafe: skipped {what}, after a fault of its own ({text}, at {where}). Please report this line "
                "to nbsafe's issue tracker.",
                file=sys.stderr,
            )


class _Reporter:
    def __init__(self) -> None:
        # A notebook replaces these two by forms for its front end.
        self.show: Callable[[Report], None] = _print
        self.progress = _progress_line
        self._told: set[tuple[object, ...]] = set()
        # By a loader's id: the number of cells run when it was first seen or last updated.
        self._first_seen: dict[int, int] = {}

    def tell(self, report: Report, loader: object) -> None:
        news = [finding for finding in report if not is_ignored(finding) and self.is_news(finding, loader)]
        if news:
            self._told.update(self._key(finding, loader) for finding in news)
            self.show(Report(report.name, news))

    def is_news(self, finding: Finding, loader: object) -> bool:
        # A child process has only the kernel's repairs to tell again.
        is_for_here = notebook.is_kernel or finding.severity != "repair"
        return is_for_here and self._key(finding, loader) not in self._told

    def is_first_time(self, key: tuple[object, ...]) -> bool:
        is_new = key not in self._told
        self._told.add(key)
        return is_new

    def start_over(self, loader: object) -> None:
        self._first_seen[id(loader)] = len(notebook.cells)

    def forget(self) -> None:
        self._told.clear()

    def _key(self, finding: Finding, loader: object) -> tuple[object, ...]:
        """A loop that builds a loader each epoch has one cause. A loader from another cell may have its own."""
        if finding.severity == "repair":
            return finding.rule, finding.path, finding.what, finding.place
        if id(loader) not in self._first_seen:
            self.start_over(loader)
            if loader is not None:
                weakref.finalize(loader, self._first_seen.pop, id(loader), None).atexit = False
        return finding.rule, finding.path, finding.place, self._first_seen[id(loader)]


reporter = _Reporter()
