"""The import statements that give a name to the notebook."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nbsafe.base.introspect import MISSING, instance_dict, package_of
from nbsafe.syntax.statements import bound_names


@dataclass(frozen=True, order=True)
class Import:
    """`import module [as name]`, or with an `attribute`, `from module import attribute [as name]`."""

    module: str
    attribute: str
    name: str

    def value(self) -> Any:
        """Return what the statement would bind now, or MISSING if that takes an import that has not been made."""
        if not self.attribute:
            return sys.modules.get(self.module if self.is_renamed else self.name, MISSING)
        found = instance_dict(sys.modules.get(self.module)).get(self.attribute, MISSING)
        return sys.modules.get(f"{self.module}.{self.attribute}", MISSING) if found is MISSING else found

    @property
    def dotted(self) -> str:
        """The full name of what it binds."""
        if self.attribute:
            return f"{self.module}.{self.attribute}"
        return self.module if self.is_renamed else self.name

    @property
    def is_renamed(self) -> bool:
        return self.name != (self.attribute or package_of(self.module))


def imports_in(node: ast.AST) -> Iterator[Import]:
    """Yield one entry for each name of an import statement. `from m import *` gives the name `*`."""
    if isinstance(node, ast.Import):
        yield from (Import(alias.name, "", next(bound_names(alias))) for alias in node.names)
    elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
        yield from (Import(node.module, alias.name, next(bound_names(alias))) for alias in node.names)


def import_lines(imports: set[Import]) -> list[str]:
    """Write imports as isort would group them: the future, the standard library, libraries, sidecars."""
    groups: dict[int, dict[tuple[bool, str], list[str]]] = {}
    for entry in sorted(imports):
        package = package_of(entry.module)
        group = {"__future__": 0, "__nbsafe__": 3}.get(package, 1 if package in sys.stdlib_module_names else 2)
        text = (entry.attribute or entry.module) + (f" as {entry.name}" if entry.is_renamed else "")
        groups.setdefault(group, {}).setdefault((bool(entry.attribute), entry.module), []).append(text)
    lines = []
    for _, members in sorted(groups.items()):
        for (is_from, module), texts in sorted(members.items()):
            lines += [f"from {module} import {', '.join(texts)}"] if is_from else [f"import {text}" for text in texts]
        lines.append("")
    return lines
