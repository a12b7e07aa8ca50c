"""What `%nbsafe`, `%nbsafe workers`, `stop` and `clean` do and show."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from nbsafe.base.findings import Finding, plural
from nbsafe.base.introspect import is_a
from nbsafe.base.origins import notebook
from nbsafe.base.pages import Page, Table
from nbsafe.base.settings import settings
from nbsafe.checks.examination import examine
from nbsafe.checks.subject import Subject, is_loader, loader_in, start_method, workers_of
from nbsafe.loader import waiting
from nbsafe.sidecar import registry, store
from nbsafe.transport import segments
from nbsafe.workers import memory
from nbsafe.workers.pool import pool

_MOST_RETIRED, _MOST_UNNAMED = 10, 6


def named_loaders() -> dict[str, Any]:
    """Return the loaders that have a name, or sit in a small dict that has one."""
    found: dict[int, tuple[str, Any]] = {}
    named = [(name, value) for name, value in list(notebook.namespace.items()) if not str(name).startswith("_")]
    small = [(name, value) for name, value in named if is_a(value, dict) and dict.__len__(value) < 20 and name != "Out"]
    inside = [(f"{name}[{k!r}]", v) for name, value in small for k, v in dict.items(value) if type(k) in (str, int)]
    for name, value in named + inside:
        if is_loader(value):
            found.setdefault(id(value), (name, value))
    return dict(found.values())


def loaders_in(group: Any) -> list[Any]:
    """Return the items of a dict or list that holds only loaders."""
    items = group.values() if type(group) is dict else group if type(group) in (list, tuple) else ()
    return list(items) if all(map(is_loader, items)) else []


def status() -> Page:
    loaders = [
        [
            name,
            str(workers_of(loader)),
            _waited(loader),
            ", ".join(dict.fromkeys(f.rule for f in _at_a_glance(loader))) or "none",
        ]
        for name, loader in named_loaders().items()
    ] + _unnamed_loaders()
    sidecars = [
        [
            _shown(sidecar.path),
            ", ".join(name for name in sidecar.plan.wanted if name in sidecar.plan.held and name.isidentifier()),
            sidecar.difference() or "as in the notebook",
        ]
        for sidecar in registry.sidecars.values()
        if _is_current(sidecar)
    ]
    tables = (
        Table(["loader", "workers", "last epoch", "findings"], loaders),
        Table(["sidecar", "holds", "state"], sidecars),
    )
    counts = (
        f"{plural(len(loaders), 'loader')}, {plural(len(sidecars), 'sidecar')}, {plural(len(pool.idle), 'idle worker')}"
    )
    notes = [] if settings.repair else ["NbSafe.repair is off, so workers get only what sidecars hold."]
    return Page(f"the start method is {start_method()}; {counts}", tables, notes)


def _at_a_glance(loader: Any) -> list[Finding]:
    """Return what a sample of the dataset shows. `%nbsafe check` looks at all of it."""
    return examine(Subject.of(loader)) if workers_of(loader) else []


def _waited(loader: Any) -> str:
    watches = [each for each in waiting.recent() if each.loader() is loader_in(loader, "status")]
    return f"{watches[-1].share:.0%} waiting for data" if watches else "none yet"


def _unnamed_loaders() -> list[list[str]]:
    """Return a row for each recent loader that a function or a trainer made."""
    named = {id(loader_in(loader, "status")) for loader in named_loaders().values()}
    return [
        [f"a loader of {each.dataset}", str(each.workers), f"{each.share:.0%} waiting for data", ""]
        for each in waiting.recent()
        if id(each.loader()) not in named
    ][-_MOST_UNNAMED:]


def workers() -> Page:
    pool.retire_outdated()
    live = [(w, "busy") for w in pool.lent] + [(w, "starting" if w.is_warming_up else "idle") for w in pool.idle]
    rows = [[str(w.pid or ""), state, str(w.jobs_done), f"{memory.used_by(w.pid) / 1e6:,.0f} MB"] for w, state in live]
    retired = [[str(r.pid), str(r.jobs_done), r.reason] for r in list(pool.retired)[-_MOST_RETIRED:]]
    notes = [
        f"Workers are forked from process {template.pid}, which holds their imports." for template in pool.templates.all
    ]
    if (spare := segments.spare_bytes()) > 1e7:
        notes.append(f"{spare / 1e6:,.0f} MB of shared memory is kept for the next epoch. %nbsafe stop frees it.")
    if start_method() == "fork" and not live:
        notes.append("Under fork, workers are forked for each epoch and none is kept.")
    tables = Table(["pid", "state", "epochs", "memory"], rows), Table(["retired", "epochs", "because"], retired)
    return Page(f"{plural(len(live), 'worker')}, {pool.retired_count:,} retired", tables, notes)


def stop() -> Page:
    stopped = pool.stop("%nbsafe stop")
    busy = f"{plural(len(pool.lent), 'worker')} still at work for a live iterator or for persistent_workers."
    notes = [f"{busy} Delete the iterator, or call nbsafe.update(loader), and stop again."] if pool.lent else []
    return Page(f"stopped {plural(stopped, 'idle worker')}", (), notes)


def clean(*, is_confirmed: bool) -> Page:
    in_use = {each.path for s in registry.sidecars.values() if _is_current(s) for each in s.with_lenders()}
    unused = [path for path in store.unnamed_files() if path not in in_use]
    if not unused:
        return Page("there is no unused sidecar to delete")
    table = Table(["sidecar", "defines"], [[_shown(path), ", ".join(store.names_defined_in(path))] for path in unused])
    if not is_confirmed:
        warning = (
            "A checkpoint that holds one of these classes cannot be opened without its file, and other notebooks "
            "in this folder may use them. To delete them: %nbsafe clean --yes"
        )
        return Page(f"would delete {plural(len(unused), 'sidecar')} that this kernel does not use", (table,), [warning])
    failures = [problem for path in unused if (problem := store.delete(path))]
    return Page(f"deleted {plural(len(unused) - len(failures), 'sidecar')}", (table,), failures)


def _is_current(sidecar: registry.Sidecar) -> bool:
    """Whether it is a named file, or holds a function or class that the notebook still has."""
    owns_code = any(registry.owner_of(made) is sidecar for made in sidecar.definitions.values())
    return sidecar.is_written and (sidecar.is_named or owns_code)


def _shown(path: Path) -> str:
    return os.fspath(path.relative_to(notebook.folder) if path.is_relative_to(notebook.folder) else path)
