"""`nbsafe.check`: what would go wrong with workers."""

from __future__ import annotations

from nbsafe.base import origins
from nbsafe.base.findings import BadArgument, Report
from nbsafe.base.settings import settings
from nbsafe.checks.examination import examine, with_hidden_causes
from nbsafe.checks.subject import Subject, is_loader, workers_of


def check(target: object) -> Report:
    """Return the findings for a DataLoader or a dataset, as a list. It starts no worker and changes nothing."""
    if not is_loader(target):
        if isinstance(target, type) or not any(hasattr(type(target), name) for name in ("__getitem__", "__iter__")):
            given = f"the class {target.__name__} itself" if isinstance(target, type) else type(target).__name__
            raise BadArgument(f"nbsafe.check needs a DataLoader or a dataset, not {given}")
    elif not workers_of(target):
        return Report(origins.name_of(target, "the DataLoader"), has_workers=False)
    subject = Subject.of(target, exhaustive=True)
    subject.is_asked_for = True
    report = examine(subject)
    return (
        report
        if subject.is_forked or not settings.repair
        else with_hidden_causes(subject, report, runs_users_code=False)
    )
