"""Results as text and as JSON."""

from __future__ import annotations

import json
from collections.abc import Sequence

from nbsafe.base.findings import plural
from nbsafe.cli.results import Result, StaticFinding


def as_text(results: Sequence[Result]) -> str:
    lines = [line for result in results for finding in result.findings for line in _lines(result.file, finding)]
    count = sum(len(result.findings) for result in results)
    checked = plural(sum(result.is_checked for result in results), "notebook")
    summary = f"{plural(count, 'finding') if count else 'No findings'} in {checked}"
    if failed := sum(bool(result.error) for result in results):
        summary += f"; {plural(failed, 'file')} could not be checked"
    return _joined([*lines, f"{summary}."])


def remarks(results: Sequence[Result]) -> str:
    notes = [f"{result.file}: note: {note}" for result in results for note in result.notes]
    return _joined(notes + [f"{result.file}: error: {result.error}" for result in results if result.error])


def as_json(results: Sequence[Result]) -> str:
    document = {
        "checked": [result.file for result in results if result.is_checked],
        "findings": [_fields(result.file, finding) for result in results for finding in result.findings],
        "notes": [{"file": result.file, "message": note} for result in results for note in result.notes],
        "errors": [{"file": result.file, "message": result.error} for result in results if result.error],
    }
    return json.dumps(document, indent=2) + "\n"


def _lines(file: str, finding: StaticFinding) -> list[str]:
    what = f" ({finding.what})" if finding.what else ""
    heading = f"{file}: {finding.place}: {finding.rule}: {finding.path}{what}"
    return [heading, f"    {finding.outcome}", f"    Fix: {finding.fix}"]


def _fields(file: str, finding: StaticFinding) -> dict[str, object]:
    return {
        "file": file,
        "cell": finding.place.cell,
        "line": finding.place.line,
        "rule": finding.rule,
        "path": finding.path,
        "what": finding.what,
        "outcome": finding.outcome,
        "fix": finding.fix,
        "loader": finding.loader._asdict(),
    }


def _joined(lines: list[str]) -> str:
    """Join lines, with control characters escaped.

    A line break or an escape code in a file's name must not reach the terminal.
    """
    return "".join("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) + "\n" for line in lines)
