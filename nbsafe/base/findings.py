"""Findings as data and as plain text."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Severity = Literal["repair", "warning", "error"]


@dataclass(frozen=True)
class Finding:
    """One thing about a loader that its user should know.

    `severity` is "repair" where nbsafe makes it work, "warning" where workers run but may give other
    data than intended, and "error" where they cannot start.
    """

    rule: str
    severity: Severity
    path: str
    what: str
    outcome: str
    fix: str
    place: str = ""

    @property
    def subject(self) -> str:
        details = "; ".join(filter(None, [self.what, self.place]))
        return f"{self.path} ({details})" if details else self.path

    def __str__(self) -> str:
        return "\n".join(_lines(self, len(self.rule)))


class Report(list[Finding]):
    """The findings for one loader or dataset: a list that also knows how to show itself."""

    def __init__(self, name: str, findings: Sequence[Finding] = (), *, has_workers: bool = True) -> None:
        super().__init__(findings)
        self.name, self._has_workers = name, has_workers

    @property
    def headline(self) -> str:
        errors = [finding for finding in self if finding.severity == "error"]
        warnings = sum(finding.severity == "warning" for finding in self)
        if errors:
            what = errors[0].path if len(errors) == 1 else plural(len(errors), "object")
            return f"{self.name} cannot use workers: {what} cannot be sent to them"
        if warnings:
            return f"{self.name} has {plural(warnings, 'warning')}"
        if self:
            return f"{self.name} is ready for workers, with {plural(len(self), 'thing')} that nbsafe takes care of"
        if not self._has_workers:
            return f"{self.name} has no workers, so nothing can go wrong with them. Check its dataset instead."
        return f"{self.name} is ready for workers"

    @property
    def body(self) -> str:
        width = max((len(finding.rule) for finding in self), default=0)
        return "".join(f"\n  {line}" for finding in self for line in _lines(finding, width))

    def __repr__(self) -> str:
        return f"nbsafe: {self.headline}{self.body}"


class BadArgument(ValueError, TypeError):
    """A tool was given something that it cannot take. A magic shows it as one line."""


class NbSafeError(RuntimeError):
    """Workers could not start or go on. `findings` holds the causes, where they are known as findings."""

    __module__ = "nbsafe"
    # If a worker died: how, in a few words.
    death = ""
    # For `scan`: the sample that it was on.
    sample: int | None = None

    def __init__(self, message: str, findings: Sequence[Finding] = ()) -> None:
        super().__init__(message)
        self.findings = list(findings)

    @classmethod
    def of(cls, report: Report) -> NbSafeError:
        return cls(report.headline + report.body, report)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith(('s', 'ch')) else 's'}"


def shortened(text: str, longest: int = 60) -> str:
    return text if len(text) <= longest else text[: longest - len("...")] + "..."


def _lines(finding: Finding, width: int) -> list[str]:
    indent = " " * (width + 2)
    return [f"{finding.rule:{width}}  {finding.subject}", indent + finding.outcome, f"{indent}Fix: {finding.fix}"]
