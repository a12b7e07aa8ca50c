"""What `nbsafe.scan` returns, and how it is shown."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from nbsafe.base import origins
from nbsafe.base.findings import plural
from nbsafe.base.pages import Page, Shown, Table
from nbsafe.tools.sample_checks import COMPLAINT, Problem

_MOST_SHOWN_OF_A_CAUSE, _MOST_CAUSES, _MOST_SPELLED_OUT = 5, 8, 200
_NEARLY_ALL, _FEWEST_TO_JUDGE = 0.9, 8


@dataclass(frozen=True, repr=False)
class Scan(Shown):
    """The bad samples among the first `scanned`, in order."""

    # The notebook's expression for the dataset.
    dataset: str
    problems: list[Problem]
    scanned: int
    # None for a stream.
    length: int | None
    # Its place in `nbsafe.scan.results`.
    number: int
    # The samples that failed once and then loaded. They count as good.
    flaky: Sequence[Problem] = ()
    was_interrupted: bool = False

    @property
    def good(self) -> list[int]:
        """The other indices that were scanned."""
        bad = {problem.index for problem in self.problems}
        return [index for index in range(self.scanned) if index not in bad]

    @property
    def bad_files(self) -> list[str]:
        """The files of the bad samples, where they are known. Unlike indices, they hold for any split."""
        return list(dict.fromkeys(file for each in self.problems if each.file for file in each.file.split(" or ")))

    def page(self) -> Page:
        causes: dict[str, list[Problem]] = {}
        for problem in self.problems:
            # Messages with one cause differ in their numbers and quoted names.
            causes.setdefault(re.sub(r"'.*'|\d+|\S*[/\\]\S*", "", problem.reason), []).append(problem)
        groups = sorted(causes.values(), key=len, reverse=True)[:_MOST_CAUSES]
        rows = [[str(p.index), p.file, p.reason] for group in groups for p in group[:_MOST_SHOWN_OF_A_CAUSE]]
        again = [[str(p.index), p.file, p.reason] for p in self.flaky[:_MOST_SHOWN_OF_A_CAUSE]]
        tables = (
            Table(["index", "file", "cause"], rows),
            Table(["loaded at the second try", "file", "first error"], again),
        )
        notes = [f"The result's `problems` has {more:,} more."] if (more := len(self.problems) - len(rows)) else []
        if self.flaky:
            notes.append(f"{plural(len(self.flaky), 'sample')} failed once and then loaded. Those are not left out.")
        found = plural(len(self.problems), "bad sample")
        if self.was_interrupted:
            notes.append(f"The later samples were not looked at. This result is `{self._in_code}`.")
            of_all = f" of {self.length:,}" if self.length else ""
            headline = f"the scan of {self.dataset} was stopped after {self.scanned:,}{of_all} samples"
            return Page(headline + (f", with {found} so far" if self.problems else ""), tables, notes, "warning")
        if groups and self.scanned >= _FEWEST_TO_JUDGE and len(groups[0]) >= _NEARLY_ALL * self.scanned:
            notes.append(
                "So the samples are probably not to blame. The source of the data may be down, a path may be wrong, or "
                "the dataset's code may have a bug. Mend that, and scan again."
            )
            return Page(
                f"{len(groups[0]):,} of {self.scanned:,} samples of {self.dataset} fail alike", tables, notes, "error"
            )
        headline = f"{found if self.problems else 'no bad sample'} among {self.scanned:,} in {self.dataset}"
        return Page(headline, tables, notes + self._advice(), "warning" if self.problems else "good")

    @property
    def _in_code(self) -> str:
        return f"{_module_in_code('nbsafe')}.scan.results[{self.number}]"

    def _advice(self) -> list[str]:
        if not self.problems:
            return []
        if self.length is None:
            return ["A stream cannot go on after an error, so there may be more."]
        notes = []
        if any(problem.reason.startswith(COMPLAINT) for problem in self.problems):
            notes.append("A decoder may also complain about a file whose picture is whole, so look at those first.")
        kept = f"{self._in_code}.good"
        if len(self.problems) <= _MOST_SPELLED_OUT:
            kept = f"sorted({{*range({self.length})}} - {{{', '.join(str(each.index) for each in self.problems)}}})"
        name = "clean_" + (self.dataset if self.dataset.isidentifier() else "set")
        while name in origins.notebook.namespace:
            name += "_"
        subset = f"{_module_in_code('torch')}.utils.data.Subset"
        return [*notes, "To leave them out:", f"`{name} = {subset}({self.dataset}, {kept})`"]


def _module_in_code(name: str) -> str:
    """Return an expression for a module that works whatever the notebook has imported."""
    return origins.name_of(sys.modules[name], f'__import__("{name}")')
