"""Notice that the notebook has reloaded a library, of which warm workers still have the old code."""

from __future__ import annotations

import sys
from collections.abc import Collection
from typing import Any

from nbsafe.base import introspect, origins


class Reloads:
    """Remembers each module's spec, which a reload replaces."""

    def __init__(self) -> None:
        # For each module: its namespace, and the spec that it had when it was last looked at.
        self._known: dict[str, Any] = {}

    def next_library(self, preloaded: Collection[str]) -> str | None:
        """Return a library that has been reloaded since the last call. Own modules are copied for each job anyway."""
        known = self._known
        changed = [name for name, (held, spec) in known.items() if held.get("__spec__") is not spec and spec]
        # So does a new import, after the old module was deleted from `sys.modules`.
        for name in known.keys() & preloaded:
            spec = introspect.instance_dict(sys.modules.get(name)).get("__spec__")
            if spec and known[name][1] and spec is not known[name][1]:
                changed.append(name)
        for name in (*changed, *(set(sys.modules) - known.keys())):
            held = introspect.instance_dict(sys.modules.get(name))
            known[name] = held, held.get("__spec__")
        return next(
            (
                name
                for name in changed
                if name in sys.modules and name not in origins.notebook.sidecar_modules
                if name in preloaded or not origins.is_own_module(name)
            ),
            None,
        )
