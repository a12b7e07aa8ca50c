"""Which template the next worker is forked from, if any, and when a template has served its time."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterable

from nbsafe.base.introspect import package_of
from nbsafe.base.settings import settings
from nbsafe.workers.process import Template, Worker

MODULES_OF_EVERY_JOB = ("torch", "nbsafe.loader.worker.preload")


class Templates:
    """The templates that are running, and the current one, from which new workers are forked."""

    def __init__(self) -> None:
        self.current: Template | None = None
        # The earlier ones too, which must stay for as long as they have a worker whose end they will report.
        self.all: list[Template] = []
        # When one turns out unsafe to fork, the next has torch alone. If that fails too, workers are spawned.
        self._may_have_libraries = self._may_exist = True

    @property
    def are_in_use(self) -> bool:
        return sys.platform == "linux" and settings.fork_warm_workers and settings.reuse_workers and self._may_exist

    def for_new_worker(self, modules: Iterable[str]) -> Template | None:
        if not self.are_in_use:
            return None
        if self.current is None or self.current.is_dead() or self.current.outdated_variable():
            self.current = Template()
            self.all.append(self.current)
        self.current.preload(MODULES_OF_EVERY_JOB)
        self.current.preload(modules if self._may_have_libraries else ())
        return self.current

    def would_do_better(self, worker: Worker, modules: Collection[str]) -> bool:
        """Whether a new fork is the cheaper way to these modules. One that has served may have compiled something."""
        is_unused = worker.template is not None and not worker.jobs_done
        lacks = _packages(modules) - _packages(worker.imported) - sys.stdlib_module_names - {"numpy"}
        return is_unused and self.are_in_use and self._may_have_libraries and bool(lacks)

    def note_failure(self, template: Template) -> None:
        """Note that a template has refused to fork, or has died or hung before it did."""
        if template is self.current:
            self.current = None
            if template.imported - set(MODULES_OF_EVERY_JOB):
                self._may_have_libraries = False
            else:
                self._may_exist = False

    def end_unused(self, workers: Iterable[Worker]) -> None:
        used = {worker.template for worker in workers}
        for template in [template for template in self.all if template not in used]:
            self.all.remove(template)
            self.current = None if template is self.current else self.current
            template.end()
            template.close()


def _packages(modules: Iterable[str]) -> set[str]:
    return {package_of(name) for name in modules}
