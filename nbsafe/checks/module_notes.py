"""What to say, once, about the user's modules that workers run for themselves, or that are slow to copy."""

from __future__ import annotations

import collections
import importlib.machinery
import sys
from collections.abc import Iterator

from nbsafe.base import introspect, modules, origins
from nbsafe.base.introspect import package_of
from nbsafe.base.reporting import reporter
from nbsafe.base.settings import settings
from nbsafe.graph.walk import Reach
from nbsafe.state import own_modules
from nbsafe.transport.payload import Payload

_SLOW_SECONDS = 0.5


def about(payload: Payload, reach: Reach) -> Iterator[str]:
    named = {name for function in reach.live_functions for name in introspect.code_names(function.__code__).imports}
    for name in sorted({package_of(name) for name in named} - sys.modules.keys()):
        spec = importlib.machinery.PathFinder.find_spec(name)
        if spec and modules.is_own_file(name, spec, spec.origin or "") and reporter.is_first_time(("run again", name)):
            yield f"each worker runs the top level of {name} in each epoch. To run it once, `import {name}` in a cell."
    for name, place in payload.modules_run_again.items():
        if reporter.is_first_time(("run again", name)):
            yield (
                f"{place} cannot be copied, so each worker runs the top level of {name} to make its own. "
                "What the notebook has done to that object since the import does not reach workers."
            )
    for name in filter(_is_listed_and_replaced, origins.names_without_their_spec()):
        if reporter.is_first_time(("run again", name)):
            yield (
                f"workers import {name}, which puts an object in its own place as it runs. What the notebook has "
                f"changed in {name} since then does not reach workers, so pass such values to the dataset."
            )
    imported = {
        name
        for name in (*payload.modules, *modules.needed_by_libraries)
        if modules.is_editable(name) and not origins.is_own_module(name)
    }
    for package in sorted({package_of(name) for name in imported - origins.notebook.sidecar_modules}):
        if reporter.is_first_time(("run again", package)):
            why = "a library needs it" if package in modules.needed_by_libraries else "it has compiled parts"
            why = "it is in NbSafe.import_modules" if package in settings.import_modules else why
            yield f"workers import {package}, and so run its top level again, since {why}."
    if payload.seconds_for_modules > _SLOW_SECONDS:
        packages = collections.Counter(package_of(name) for name in payload.copied_modules)
        for largest, _ in packages.most_common(1):
            if reporter.is_first_time(("slow copy", largest)):
                yield (
                    f"copying {largest} and your other modules to workers takes {payload.seconds_for_modules:.1f} s in "
                    f"each epoch. If it is safe for workers to import it: {own_modules.how_to_import(largest)}"
                )


def _is_listed_and_replaced(name: str) -> bool:
    is_listed = package_of(name) in settings.import_modules
    return is_listed and sys.modules.get(name) is not None and not modules.file_of(modules.loaded(name))
