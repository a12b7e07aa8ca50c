"""Run every rule on a subject, and put their findings in order."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection, Iterable

from nbsafe.base import reporting
from nbsafe.base.findings import Finding, Report
from nbsafe.base.reporting import is_ignored
from nbsafe.base.settings import settings
from nbsafe.checks.refusals import refused
from nbsafe.checks.rules import RULES
from nbsafe.checks.subject import Subject
from nbsafe.handles import descriptors
from nbsafe.transport import packing
from nbsafe.transport.pickler import Options

_ITEM = re.compile(r"\[[^\]]*\]")
_MOST_ALIKE = 4
_ORDER = {"error": 0, "warning": 1, "repair": 2}


def with_hidden_causes(subject: Subject, errors: list[Finding], *, runs_users_code: bool = True) -> Report:
    """Add what only pickling finds, so that one error lists every cause."""
    try:
        options = Options(runs_users_code=runs_users_code, is_made_again=subject.made_again)
        packing.pack(subject.roots, options, subject.reach, with_state=False)
    except packing.Blocked as blocked:
        known = {(finding.rule, finding.path) for finding in errors}
        hidden = report_of_blocked(subject, blocked)
        errors = errors + [
            f for f in hidden if (f.rule, f.path) not in known and f.rule != "gpu-tensor" and not is_ignored(f)
        ]
    return report_of(subject.name, errors)


def report_of_blocked(subject: Subject, blocked: packing.Blocked) -> Report:
    return report_of(subject.name, (refused(*cause) for cause in blocked.causes))


@descriptors.one_look()
def examine(subject: Subject, only: Collection[str] = RULES) -> Report:
    """Return every rule's findings, less those that the user has turned off."""
    findings: list[Finding] = []
    for name in only:
        # A rule without a `check` is seen only as workers run.
        if name not in settings.ignore and (check := getattr(RULES[name], "check", None)):
            with reporting.own_faults_skipped(f"the rule {name}"):
                findings += check(subject)
    return report_of(subject.name, (finding for finding in findings if not is_ignored(finding)))


def report_of(name: str, findings: Iterable[Finding]) -> Report:
    """Make a report with the gravest finding first, and one entry for the items of a list that share a cause."""
    groups: dict[tuple[str, ...], list[Finding]] = {}
    for finding in dict.fromkeys(findings):
        groups.setdefault((finding.rule, _ITEM.sub("[]", finding.path), finding.outcome), []).append(finding)
    kept = []
    for group in groups.values():
        if len(group) > _MOST_ALIKE:
            group = [dataclasses.replace(group[0], what=f"{group[0].what}, and others like it beside it".lstrip(", "))]
        kept += group
    return Report(name, sorted(kept, key=lambda finding: _ORDER[finding.severity]))
