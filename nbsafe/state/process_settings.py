"""The settings of a process: environment, folder, import path, warnings filters, logging levels, library switches."""

from __future__ import annotations

import contextlib
import functools
import importlib
import logging
import os
import re
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nbsafe import introspect
from nbsafe.patching import Patches


@dataclass(frozen=True)
class _Switch:
    """A setting that its library keeps out of sight: in C, or for each thread."""

    module: str
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]


def _pandas_options(pandas: Any) -> dict[str, Any]:
    config = pandas._config.config
    values = {
        key: config.get_option(key) for key in config._registered_options.keys() - config._deprecated_options.keys()
    }
    return {
        key: value for key, value in values.items() if introspect.is_scalar(value) and not key.startswith("plotting")
    }


def _set_pandas_options(pandas: Any, options: dict[str, Any]) -> None:
    present = _pandas_options(pandas)
    for key, value in options.items():
        if present.get(key, value) != value:
            pandas.set_option(key, value)


def _set_decimal(decimal: Any, value: tuple[int, str]) -> None:
    decimal.getcontext().prec, decimal.getcontext().rounding = value


def _set_rdkit_logs(base: Any, status: str) -> None:
    for log, _, state in (line.partition(":") for line in status.splitlines()):
        (base.EnableLog if state == "enabled" else base.DisableLog)(log)


def _csv_dialects(csv: Any) -> dict[str, dict[str, Any]]:
    dialects = {name: csv.get_dialect(name) for name in csv.list_dialects()}
    return {name: {key: getattr(each, key) for key in dir(each) if key[0] != "_"} for name, each in dialects.items()}


def _set_csv_dialects(csv: Any, dialects: dict[str, dict[str, Any]]) -> None:
    for name in set(csv.list_dialects()) - dialects.keys():
        csv.unregister_dialect(name)
    for name, options in dialects.items():
        csv.register_dialect(name, **options)


def _umask(os_module: Any) -> int:
    mask: int = os_module.umask(0o077)
    os_module.umask(mask)
    return mask


_SWITCHES = {
    "default dtype": _Switch(
        "torch", lambda t: str(t.get_default_dtype())[6:], lambda t, name: t.set_default_dtype(getattr(t, name))
    ),
    "deterministic": _Switch(
        "torch",
        lambda t: (t.are_deterministic_algorithms_enabled(), t.is_deterministic_algorithms_warn_only_enabled()),
        lambda t, value: t.use_deterministic_algorithms(value[0], warn_only=value[1]),
    ),
    "sharing": _Switch(
        "torch",
        lambda t: t.multiprocessing.get_sharing_strategy(),
        lambda t, v: t.multiprocessing.set_sharing_strategy(v),
    ),
    "matmul": _Switch(
        "torch", lambda t: t.get_float32_matmul_precision(), lambda t, v: t.set_float32_matmul_precision(v)
    ),
    "gradients": _Switch("torch", lambda t: t.is_grad_enabled(), lambda t, value: t.set_grad_enabled(value)),
    "numpy errors": _Switch("numpy", lambda np: np.geterr(), lambda np, value: np.seterr(**value)),
    "numpy printing": _Switch(
        "numpy",
        lambda np: {
            key: value for key, value in np.get_printoptions().items() if key not in ("formatter", "override_repr")
        },
        lambda np, value: np.set_printoptions(**value),
    ),
    "pandas": _Switch("pandas", _pandas_options, _set_pandas_options),
    "sklearn": _Switch(
        "sklearn", lambda sklearn: sklearn.get_config(), lambda sklearn, value: sklearn.set_config(**value)
    ),
    "opencv": _Switch("cv2", lambda cv2: cv2.getNumThreads(), lambda cv2, value: cv2.setNumThreads(value)),
    "opencv code": _Switch("cv2", lambda cv2: cv2.useOptimized(), lambda cv2, value: cv2.setUseOptimized(value)),
    "opencl": _Switch("cv2", lambda cv2: cv2.ocl.useOpenCL(), lambda cv2, value: cv2.ocl.setUseOpenCL(value)),
    "opencv log": _Switch(
        "cv2", lambda cv2: cv2.utils.logging.getLogLevel(), lambda cv2, value: cv2.utils.logging.setLogLevel(value)
    ),
    "polars": _Switch("polars", lambda polars: polars.Config.save(), lambda polars, value: polars.Config.load(value)),
    "h5py": _Switch(
        "h5py",
        lambda h5py: h5py.get_config().track_order,
        lambda h5py, value: setattr(h5py.get_config(), "track_order", value),
    ),
    "pyproj": _Switch(
        "pyproj", lambda p: p.network.is_network_enabled(), lambda p, value: p.network.set_network_enabled(value)
    ),
    "rdkit log": _Switch("rdkit.rdBase", lambda base: base.LogStatus(), _set_rdkit_logs),
    "recursion": _Switch("sys", lambda s: s.getrecursionlimit(), lambda s, value: s.setrecursionlimit(value)),
    "digits": _Switch("sys", lambda s: s.get_int_max_str_digits(), lambda s, value: s.set_int_max_str_digits(value)),
    "csv": _Switch("csv", lambda csv: csv.field_size_limit(), lambda csv, value: csv.field_size_limit(value)),
    "csv dialects": _Switch("csv", _csv_dialects, _set_csv_dialects),
    "decimal": _Switch("decimal", lambda d: (d.getcontext().prec, d.getcontext().rounding), _set_decimal),
    "locale": _Switch("locale", lambda lc: lc.setlocale(lc.LC_ALL), lambda lc, value: lc.setlocale(lc.LC_ALL, value)),
    "sockets": _Switch("socket", lambda s: s.getdefaulttimeout(), lambda s, value: s.setdefaulttimeout(value)),
    "temporary folder": _Switch("tempfile", lambda t: t.tempdir, lambda t, value: setattr(t, "tempdir", value)),
    "collector": _Switch("gc", lambda gc: gc.get_threshold(), lambda gc, value: gc.set_threshold(*value)),
    "umask": _Switch("os", _umask, lambda o, value: o.umask(value)),
    "cores": _Switch("os", lambda o: o.sched_getaffinity(0), lambda o, value: o.sched_setaffinity(0, value)),
    "open files": _Switch(
        "resource", lambda r: r.getrlimit(r.RLIMIT_NOFILE), lambda r, value: r.setrlimit(r.RLIMIT_NOFILE, value)
    ),
}


def is_setter_of_a_switch(name: str) -> bool:
    return any(name in switch.write.__code__.co_names for switch in _SWITCHES.values())


def switches() -> dict[str, Any]:
    values = {}
    for name, switch in _SWITCHES.items():
        # A switch that this version of a library or this platform lacks has nothing to carry.
        with contextlib.suppress(KeyError, AttributeError, RuntimeError):
            values[name] = switch.read(sys.modules[switch.module])
    return values


@dataclass
class Surroundings:
    environment: dict[str, str]
    folder: str | None
    path: list[str]
    argv: list[str]

    @classmethod
    def capture(cls) -> Surroundings:
        try:
            folder = os.getcwd()
        except OSError:
            folder = None
        return cls(dict(os.environ), folder, [str(e) for e in sys.path if isinstance(e, str)], list(sys.argv))

    def apply(self) -> None:
        for name in os.environ.keys() - self.environment.keys():
            del os.environ[name]
        os.environ.update({name: value for name, value in self.environment.items() if os.environ.get(name) != value})
        if hasattr(time, "tzset"):
            time.tzset()
        sys.path[:], sys.argv[:] = self.path, self.argv
        if self.folder is not None:
            os.chdir(self.folder)


@dataclass
class ProcessState:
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
        self.surroundings.apply()
        importlib.invalidate_caches()
        # Imports and reopened handles repeat their warnings. A filter that makes errors must wait until they are done.
        filters: Any = warnings.filters
        filters[:0] = [each for each in self._filters() if each[0] == "ignore"]
        for name, switch in _SWITCHES.items():
            patches.when_imported(switch.module, functools.partial(self._set_switch, name, patches))

    def apply_after_imports(self, *, has_own_modules: bool) -> None:
        """Imports set filters and levels, and the user's modules may set anything that a later cell changed again."""
        if has_own_modules:
            self.surroundings.apply()
            for name, value in self.switches.items():
                switch = _SWITCHES[name]
                if (module := sys.modules.get(switch.module)) is not None and switch.read(module) != value:
                    switch.write(module, value)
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
        switch = _SWITCHES[name]
        try:
            before = switch.read(module)
        except (AttributeError, RuntimeError):
            return

        def write(value: object) -> None:
            if switch.read(module) != value:
                switch.write(module, value)

        patches.on_undo(write, before)
        write(self.switches.get(name, before))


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
