"""Whether nbsafe is loaded at a point of the notebook, and with which options."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass, replace

from nbsafe.origins import parse
from nbsafe.settings import Settings

_OPTION = re.compile(r"NbSafe\.(repair|ignore)\s*=(.*)", re.DOTALL)


@dataclass(frozen=True)
class Extension:
    is_loaded: bool = False
    repair: bool = Settings.repair
    ignore: frozenset[str] = frozenset(Settings.ignore)

    @property
    def repairs(self) -> bool:
        return self.is_loaded and self.repair

    def after_magic(self, name: str, line: str) -> Extension:
        if name in ("load_ext", "reload_ext", "unload_ext") and line.strip() == "nbsafe":
            return replace(self, is_loaded=name != "unload_ext")
        if name == "config" and (option := _OPTION.fullmatch(line.strip())):
            parts = ast.walk(parse(option[2].strip()))
            constants = [part.value for part in parts if isinstance(part, ast.Constant)]
            if option[1] == "ignore":
                return replace(self, ignore=frozenset(rule for rule in constants if isinstance(rule, str)))
            if len(constants) == 1:
                return replace(self, repair=bool(constants[0]))
        return self
