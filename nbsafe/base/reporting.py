"""Show each finding as often as it is worth reading, and the progress of a long call."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

from nbsafe.base.findings import BadArgument, Finding, NbSafeError, Report
from nbsafe.base.origins import notebook
from nbsafe.base.pages import Page
from nbsafe.base.settings import settings

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_MOST_NAMED = 3
# Their warnings are about speed or other machines, and are said once. The others are said under each cell.
_DATA_IS_RIGHT = frozenset(
    {"lambda", "open-handle", "refused-handle", "notebook-definition", "gpu-tensor", "lost-cache"}
)
_DEEDS = {"lambda": "each worker gets a copy of the lambda", "open-handle": "each worker reopens"}


def is_ignored(finding: Finding) -> bool:
    return finding.rule in settings.ignore or f"{finding.rule}:{finding.path}" in settings.ignore


def say(message: str) -> None:
    sys.stdout.flush()  # What the cell has printed so far comes first.
    print(f"nbsafe: {message}", file=sys.stderr, flush=True)


def _print(report: Report | Page) -> None:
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


def _notice_line(text: str) -> Callable[[], None]:
    if sys.stderr.isatty():
        say(text)
    return lambda: None


@contextlib.contextmanager
def own_faults_skipped(what: str, unless: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """Run a step that the user's work can do without. A fault of nbsafe's in it costs one line, once."""
    try:
        yield
    except unless:
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{os.path.basename(frame.filename)}:{frame.lineno}"
        if reporter.is_first_time((what, where)):
            text = " ".join(f"{type(error).__name__}: {error}".split())[:200]
            say(
                f"skipped {what}, after a fault of its own ({text}, at {where}). Please report this line "
                "to nbsafe's issue tracker."
            )


def without_own_frames(tool: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Make a tool raise its refusals, and errors from the user's code, without nbsafe's frames."""

    @functools.wraps(tool)
    def run(*args: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        __tracebackhide__ = True
        try:
            return tool(*args, **options)
        except KeyboardInterrupt as error:
            error.__traceback__ = None
            raise
        except Exception as error:
            trace = error.__traceback__
            while trace and str(trace.tb_frame.f_globals.get("__name__")).startswith(("nbsafe.", "contextlib")):
                trace = trace.tb_next
            if trace or isinstance(error, (NbSafeError, BadArgument)):
                error.__traceback__ = trace
            raise

    return run


class _Reporter:
    """Shows reports, and remembers what it has said."""

    def __init__(self) -> None:
        # A notebook replaces these three by forms for its front end.
        self.show: Callable[[Report | Page], None] = _print
        self.progress = _progress_line
        # Shows a line for the time being, and returns what takes it away again.
        self.notice: Callable[[str], Callable[[], None]] = _notice_line
        self._told: set[tuple[object, ...]] = set()

    def tell(self, report: Report) -> None:
        """Show what is new in a report. What nbsafe has mended takes one line."""
        news = [each for each in report if not is_ignored(each) and self.is_first_time(*_keys(each, report.name))]
        if problems := [each for each in news if each.severity != "repair"]:
            self.show(Report(report.name, problems))
        # A child process has only the kernel's repairs to tell again.
        mended = [each for each in news if each.severity == "repair" and notebook.is_kernel]
        if mended:
            deeds = [f"{_DEEDS.get(each.rule, 'nbsafe handles')} {each.subject}" for each in mended[:_MOST_NAMED]]
            more = f", and {len(mended) - _MOST_NAMED} more" if len(mended) > _MOST_NAMED else ""
            rules = ", ".join(dict.fromkeys(each.rule for each in mended))
            self.show(Page(f"in {report.name}, {'; '.join(deeds)}{more}. Nothing to do. [{rules}]"))

    def is_first_time(self, *keys: tuple[object, ...]) -> bool:
        """Note these keys, and return whether all were new."""
        is_new = self._told.isdisjoint(keys)
        self._told.update(keys)
        return is_new

    def forget(self) -> None:
        self._told.clear()


def _keys(finding: Finding, loader: str) -> list[tuple[object, ...]]:
    """Return what a finding shares with those that would only repeat it."""
    if finding.severity == "warning" and finding.rule not in _DATA_IS_RIGHT:
        return [(finding.rule, finding.path, loader, len(notebook.cells))]
    # A cell that is run again has a new number, and the same text.
    numbers = set(map(int, re.findall(r"^cell (\d+)", finding.place)))
    texts = [cell.source for cell in notebook.cells if cell.number in numbers][-1:]
    return [(finding.rule, finding.path, finding.what, where) for where in (finding.place, *texts)]


reporter = _Reporter()
