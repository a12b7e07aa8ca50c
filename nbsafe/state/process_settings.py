"""The settings of a process: environment, folder, import path, warnings filters, logging levels, library switches."""

from __future__ import annotations

import functools
import importlib
import logging
import os
import re
import sys
import time
import warnings
from dataclasses import dataclass
from typing import Any

from nbsafe.base import introspect
from nbsafe.base.introspect import MISSING
from nbsafe.base.patching import Patches
from nbsafe.state.importlib_bootstrap import this_thread
from nbsafe.state.switches import SWITCHES

# The folders that were given to `os.add_dll_directory`, of which Windows keeps no list that can be read. A folder
# stays here after its `with` block, since a worker has to repeat the import that the block made.
_dll_folders: list[str] = []


def watch_dll_folders(patches: Patches) -> None:
    if sys.platform != "win32":
        return
    stock = os.add_dll_directory

    @functools.wraps(stock)
    def add_and_note(path: str) -> Any:
        added = stock(path)
        # A library that does this as it is imported does so in a worker too.
        if not this_thread.is_importing and os.fspath(path) not in _dll_folders:
            _dll_folders.append(os.fspath(path))
        return added

    patches.set(os, "add_dll_directory", add_and_note)


def switches() -> dict[str, Any]:
    """Return the value of each switch that the imported libraries can show."""
    return {name: value for name, switch in SWITCHES.items() if (value := switch.value()) is not MISSING}


@dataclass
class Surroundings:
    """What an import may depend on."""

    environment: dict[str, str]
    folder: str | None
    path: list[str]
    argv: list[str]
    dll_folders: list[str]

    @classmethod
    def capture(cls) -> Surroundings:
        try:
            folder = os.getcwd()
        except OSError:
            folder = None
        path = [str(entry) for entry in sys.path if isinstance(entry, str)]
        return cls(dict(os.environ), folder, path, list(sys.argv), list(_dll_folders))

    def apply(self) -> None:
        for name in os.environ.keys() - self.environment.keys():
            del os.environ[name]
        os.environ.update({name: value for name, value in self.environment.items() if os.environ.get(name) != value})
        if hasattr(time, "tzset"):
            time.tzset()
        sys.path[:], sys.argv[:] = self.path, self.argv
        if sys.platform == "win32":
            for folder in filter(os.path.isdir, self.dll_folders):
                if folder not in _dll_folders:
                    _dll_folders.append(folder)
                    os.add_dll_directory(folder)
        if self.folder is not None:
            os.chdir(self.folder)


@dataclass
class ProcessState:
    """All the settings, as plain data."""

    surroundings: Surroundings
    switches: dict[str, Any]
    warning_filters: list[tuple[Any, ...]]
    loggers: dict[str, tuple[int, bool]]
    logging_disabled_up_to: int

    @classmethod
    def capture(cls) -> ProcessState:
        filters = [
            (action, message, (introspect.module_name(category), introspect.qualified_name(category)), module, line)
            for action, message, category, module, line in warnings.filters
            if all(pattern is None or isinstance(pattern, (str, re.Pattern)) for pattern in (message, module))
        ]
        levels = {
            name: (logger.level, logger.disabled) for name, logger in loggers() if logger.level or logger.disabled
        }
        return cls(Surroundings.capture(), switches(), filters, levels, logging.root.manager.disable)

    def apply(self, patches: Patches) -> None:
        """Take on the settings, before anything is loaded. `patches` can undo the switches."""
        self.surroundings.apply()
        importlib.invalidate_caches()
        # Imports and reopened handles repeat their warnings. A filter that makes errors must wait until they are done.
        filters: Any = warnings.filters
        filters[:0] = [each for each in self._filters() if each[0] == "ignore"]
        if "open files" in self.switches:  # It binds a process that never imports its module.
            importlib.import_module("resource")
        for name, switch in SWITCHES.items():
            patches.when_imported(switch.module, functools.partial(self._set_switch, name, patches))

    def apply_after_imports(self, *, has_own_modules: bool) -> None:
        """Take on again what imports may have changed.

        Imports set filters and levels, and the user's modules may set anything that a later cell changed again.
        """
        if has_own_modules:
            self.surroundings.apply()
            for name, value in self.switches.items():
                SWITCHES[name].set(value)
        warnings.resetwarnings()
        filters: Any = warnings.filters
        filters += self._filters()
        for name in {name for name, _ in loggers()} | self.loggers.keys():
            logger = logging.getLogger(name)
            logger.level, logger.disabled = self.loggers.get(name, (logging.NOTSET, False))
        logging.disable(self.logging_disabled_up_to)

    def _filters(self) -> list[tuple[Any, ...]]:
        return [(action, text, _category(*name), *place) for action, text, name, *place in self.warning_filters]

    def _set_switch(self, name: str, patches: Patches, module: object) -> None:
        switch = SWITCHES[name]
        patches.on_undo(switch.set, switch.value())
        switch.set(self.switches.get(name, MISSING))


def loggers() -> list[tuple[str, logging.Logger]]:
    named = list(logging.root.manager.loggerDict.items())
    return [("", logging.root), *((name, logger) for name, logger in named if isinstance(logger, logging.Logger))]


class _ByName(type):
    """A warning category that matches by name, so that a filter does not import its library."""

    def __subclasscheck__(cls, category: type) -> bool:
        wanted = cls.__module__, cls.__qualname__
        return any((base.__module__, base.__qualname__) == wanted for base in category.__mro__)


@functools.cache
def _category(module: str, name: str) -> type:
    if module == "builtins" and hasattr(sys.modules[module], name):
        return getattr(sys.modules[module], name)  # type: ignore[no-any-return]
    return _ByName(name, (Warning,), {"__module__": module, "__qualname__": name})
