"""Findings and reports on the screen: HTML where the front end has it, plain text elsewhere.

Colours are the page's own text colour or translucent, so one form serves light and dark themes. Styles are
inline, since JupyterLab strips style sheets from notebooks that are not trusted.
"""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Callable, Iterator, Sequence
from html import escape
from typing import Any

from IPython.display import display

from nbsafe.base.findings import Finding, Report
from nbsafe.base.pages import Bar, Shown
from nbsafe.base.patching import Patches
from nbsafe.base.reporting import reporter
from nbsafe.notebook import cells

_COLOURS = {"repair": "#2f81f7", "warning": "#d29922", "error": "#f0524a", "good": "#2ea043"}
_CELL = "text-align:left;vertical-align:top;padding:3px 14px 3px 0;border:none;background:none"
_FONT = "font-family:var(--jp-code-font-family,monospace)"
_CODE = f"{_FONT};overflow-wrap:anywhere"
_LONGEST_UNBROKEN = 16
_REDRAW_SECONDS = 0.25


def install(patches: Patches, shell: Any) -> None:
    formatter = shell.display_formatter.formatters["text/html"]
    for module, name, render in (("nbsafe.base.findings", "Report", _report), ("nbsafe.base.pages", "Shown", _page)):
        formatter.for_type_by_name(module, name, render)
        patches.on_undo(formatter.pop, f"{module}.{name}", None)
    if getattr(shell, "kernel", None) is not None:
        patches.set(reporter, "show", display)
        patches.set(reporter, "progress", _progress)
        patches.set(reporter, "notice", _notice)
    patches.on_undo(reporter.forget)


def _box(severity: str, headline: str, body: str, notes: Sequence[str] = ()) -> str:
    colour = _COLOURS[severity]
    paragraphs = "".join(f'<div style="margin-top:4px">{_with_code(note)}</div>' for note in notes if note)
    # MathJax would take the text between two dollar signs for a formula.
    return (
        f'<div class="nbsafe tex2jax_ignore mathjax_ignore" style="border-left:4px solid {colour};'
        f'background:{colour}14;padding:8px 12px;line-height:1.45">'
        f"<b>nbsafe:</b> {escape(headline)}{body}{paragraphs}</div>"
    )


def _code(text: str) -> str:
    return f'<span style="{_CODE}">{escape(text)}</span>'


def _table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Return an HTML table. The cells in `rows` are HTML already."""
    head = "".join(
        f'<th style="{_CELL};opacity:.7;overflow-wrap:normal;word-break:normal">{escape(text)}</th>' for text in heads
    )
    lines = [head, *("".join(f'<td style="{_CELL}">{cell}</td>' for cell in row) for row in rows)]
    body = "".join(f'<tr style="background:none">{line}</tr>' for line in lines if line)
    table = f'<table style="margin:6px 0 0;border:none;font-size:inherit;table-layout:auto">{body}</table>'
    return f'<div style="overflow-x:auto">{table}</div>'


def _report(report: Report) -> str:
    gravest = next((s for s in ("error", "warning", "repair") if any(f.severity == s for f in report)), "good")
    return _box(gravest, report.headline, _table((), [_finding(finding) for finding in report]) if report else "")


def _finding(finding: Finding) -> list[str]:
    style = f"background:{_COLOURS[finding.severity]}40;border-radius:4px;padding:1px 6px;white-space:nowrap"
    details = "; ".join(filter(None, [finding.what, finding.place]))
    return [
        f'<span style="{style}">{escape(finding.rule)}</span>',
        f'<b>{_code(finding.path)}</b> <span style="opacity:.75">{escape(details)}</span><br>'
        f"{escape(finding.outcome)}<br><b>Fix:</b> {_with_code(finding.fix)}",
    ]


def _with_code(text: str) -> str:
    """Show what stands between backticks as code, which one click selects."""
    style = f"{_CODE};user-select:all;white-space:pre-wrap;background:#80808026;padding:1px 4px"
    return re.sub(r"`([^`]+)`", lambda code: f'<code style="{style}">{code[1]}</code>', escape(text))


def _page(shown: Shown) -> str:
    page = shown.page()
    tables = [_table(table.heads, [list(map(_cell, row)) for row in table.rows]) for table in page.tables if table.rows]
    return _box(page.tone, page.headline, "".join(tables), page.notes)


def _cell(content: str | Bar) -> str:
    if isinstance(content, str):
        # A number, a figure with its unit or a file's name stays on one line. Other text breaks only at spaces.
        is_whole = " " not in content or len(content) < _LONGEST_UNBROKEN
        words = [content] if is_whole else content.split(" ")
        pieces = " ".join(f'<span style="white-space:nowrap">{escape(word)}</span>' for word in words)
        return f'<span style="{_FONT}">{pieces}</span>'
    return _bar(content.share, _COLOURS["good"] if content.stands_out else "#808080a0")


def _bar(share: float, colour: str) -> str:
    return (
        '<div style="width:min(220px,18vw);background:#80808030;border-radius:3px">'
        f'<div style="width:{share:.0%};min-width:2px;height:1.2em;background:{colour};border-radius:3px"></div></div>'
    )


def _notice(text: str) -> Callable[[], None]:
    if not cells.latest.is_watched:
        return lambda: None
    # It has no plain form, since a front end without HTML cannot take a line away again.
    handle = display({"text/plain": "", "text/html": _box("repair", text, "")}, raw=True, display_id=True)
    return lambda: handle.update({"text/plain": ""}, raw=True)


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str, float], None]]:
    handle = display({"text/plain": ""}, raw=True, display_id=True)
    drawn_at = 0.0

    def show(label: str, share: float) -> None:
        nonlocal drawn_at
        if time.monotonic() - drawn_at > _REDRAW_SECONDS:
            drawn_at = time.monotonic()
            html = _box("repair", label, _bar(share, _COLOURS["repair"]))
            handle.update({"text/plain": "", "text/html": html}, raw=True)

    try:
        yield show
    finally:
        handle.update({"text/plain": ""}, raw=True)
