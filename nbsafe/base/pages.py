"""What nbsafe shows, as data that has a form in plain text here, and one in HTML in `notebook/display.py`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

_BAR_WIDTH = 16


@dataclass(frozen=True)
class Bar:
    """A table's cell that shows a share from 0 to 1."""

    share: float
    stands_out: bool = False

    def __str__(self) -> str:
        return ("#" * max(1, round(self.share * _BAR_WIDTH))).ljust(_BAR_WIDTH)


@dataclass(frozen=True)
class Table:
    """A table of text and bars."""

    heads: list[str]
    rows: Sequence[Sequence[str | Bar]]


class Shown:
    """A result that shows itself as a page."""

    def page(self) -> Page:
        raise NotImplementedError

    def __repr__(self) -> str:
        page = self.page()
        lines = [f"nbsafe: {page.headline}"]
        for table in page.tables:
            rows = [[str(cell) for cell in row] for row in (table.heads, *table.rows)] if table.rows else []
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        # A note that is all code stands bare, so that its line can be copied.
        return "\n  ".join([*lines, *(re.sub(r"^`([^`]*)`$", r"\1", note) for note in page.notes)])


@dataclass(frozen=True, repr=False)
class Page(Shown):
    """A headline, tables and notes. Text between backticks in a note is code to copy."""

    headline: str
    tables: Sequence[Table] = ()
    notes: Sequence[str] = ()
    # One of "good", "repair", "warning" and "error", which gives the colour.
    tone: str = "repair"

    def page(self) -> Page:
        return self
