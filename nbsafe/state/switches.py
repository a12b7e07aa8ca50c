"""Settings that a library keeps out of a snapshot's sight, in C or for each thread, each with its getter and setter.

The getters run in the kernel, unasked, so each must be one that changes nothing. `cv2.ocl.useOpenCL()` is not:
it makes a context on the GPU.
"""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

from nbsafe.base import introspect
from nbsafe.base.introspect import MISSING

# It is not carried, and only chooses where `cv2.UMat` is computed.
_HARMLESS_SETTERS = ("setUseOpenCL",)


@dataclass(frozen=True)
class Switch:
    """A setting that its library keeps out of sight: in C, or for each thread."""

    module: str
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]
    # The path of the function that `write` calls, unless its code spells that out.
    setter: str = ""

    def value(self) -> Any:
        """Return the setting, or MISSING if the library is not imported, or cannot show it here."""
        with contextlib.suppress(LookupError, AttributeError, RuntimeError, OSError):
            return self.read(sys.modules[self.module])
        return MISSING

    def set(self, value: object) -> None:
        if value is not MISSING and self.value() != value and self.module in sys.modules:
            self.write(sys.modules[self.module], value)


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
        if state == "enabled":
            base.EnableLog(log)
        else:
            base.DisableLog(log)


def _csv_dialects(csv: Any) -> dict[str, dict[str, Any]]:
    dialects = {name: csv.get_dialect(name) for name in csv.list_dialects()}
    return {name: {key: getattr(each, key) for key in dir(each) if key[0] != "_"} for name, each in dialects.items()}


def _set_csv_dialects(csv: Any, dialects: dict[str, dict[str, Any]]) -> None:
    for name in set(csv.list_dialects()) - dialects.keys():
        csv.unregister_dialect(name)
    for name, options in dialects.items():
        csv.register_dialect(name, **options)


def _umask(_: object) -> int:
    """Read the mask where Linux shows it. Python's only way is to set another, which other threads would get."""
    return int(re.findall(rb"Umask:\s*(\d+)", Path("/proc/self/status").read_bytes())[0], 8)


def _set_open_files(resource: Any, limit: int) -> None:
    """Set the soft limit. The hard one is never lowered, since that could not be undone."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard if hard < 0 else max(hard, limit)))


def _autocast(torch: Any) -> dict[str, tuple[bool, str]]:
    return {
        device: (torch.is_autocast_enabled(device), str(torch.get_autocast_dtype(device)).removeprefix("torch."))
        for device in ("cpu", "cuda")
    }


def _set_autocast(torch: Any, devices: dict[str, tuple[bool, str]]) -> None:
    torch.clear_autocast_cache()
    for device, (is_enabled, dtype) in devices.items():
        torch.set_autocast_enabled(device, is_enabled)
        torch.set_autocast_dtype(device, getattr(torch, dtype))


def _attribute(module: str, path: str) -> Switch:
    """Return the switch for a setting that looks like an attribute."""
    *owners, name = path.split(".")
    owner = functools.partial(functools.reduce, getattr, owners)
    return Switch(module, attrgetter(path), lambda m, value: setattr(owner(m), name, value))


def _functions(module: str, getter: str, setter: str) -> Switch:
    """Return the switch for a setting that has a getter and a setter, by their paths in the module."""
    return Switch(module, lambda m: attrgetter(getter)(m)(), lambda m, value: attrgetter(setter)(m)(value), setter)


_inference_modes: list[Any] = []


def _set_inference_mode(torch: Any, is_on: bool) -> None:
    """Enter the mode, or leave the one that was entered here. It has no setter."""
    if is_on:
        _inference_modes.append(torch.inference_mode())
        _inference_modes[-1].__enter__()
    elif _inference_modes:
        _inference_modes.pop().__exit__(None, None, None)


SWITCHES = {
    "inference": Switch("torch", lambda t: t.is_inference_mode_enabled(), _set_inference_mode),
    "default dtype": Switch(
        "torch",
        lambda t: str(t.get_default_dtype()).removeprefix("torch."),
        lambda t, name: t.set_default_dtype(getattr(t, name)),
    ),
    "deterministic": Switch(
        "torch",
        lambda t: (t.are_deterministic_algorithms_enabled(), t.is_deterministic_algorithms_warn_only_enabled()),
        lambda t, value: t.use_deterministic_algorithms(value[0], warn_only=value[1]),
    ),
    "sharing": _functions("torch", "multiprocessing.get_sharing_strategy", "multiprocessing.set_sharing_strategy"),
    "matmul": _functions("torch", "get_float32_matmul_precision", "set_float32_matmul_precision"),
    # From torch 2.9 on. Once these are set, the getter above raises.
    **{
        path: _attribute("torch", f"backends.{path}")
        for path in ("fp32_precision", "cuda.matmul.fp32_precision", "mkldnn.matmul.fp32_precision", "mkldnn.enabled")
    },
    "autocast": Switch("torch", _autocast, _set_autocast),
    "anomalies": _functions("torch", "is_anomaly_enabled", "set_anomaly_enabled"),
    # torch has no getter, but it is a mode of the processor, which any small number shows.
    "denormals": Switch("torch", lambda _: sys.float_info.min / 2 == 0, lambda t, value: t.set_flush_denormal(value)),
    "gradients": _functions("torch", "is_grad_enabled", "set_grad_enabled"),
    "numpy errors": Switch("numpy", lambda np: np.geterr(), lambda np, value: np.seterr(**value)),
    "numpy printing": Switch(
        "numpy",
        lambda np: {
            key: value for key, value in np.get_printoptions().items() if key not in ("formatter", "override_repr")
        },
        lambda np, value: np.set_printoptions(**value),
    ),
    "pandas": Switch("pandas", _pandas_options, _set_pandas_options),
    "sklearn": Switch(
        "sklearn", lambda sklearn: sklearn.get_config(), lambda sklearn, value: sklearn.set_config(**value)
    ),
    "opencv": _functions("cv2", "getNumThreads", "setNumThreads"),
    "opencv code": _functions("cv2", "useOptimized", "setUseOptimized"),
    "opencv log": _functions("cv2", "utils.logging.getLogLevel", "utils.logging.setLogLevel"),
    "polars": _functions("polars", "Config.save", "Config.load"),
    "h5py": Switch(
        "h5py",
        lambda h5py: h5py.get_config().track_order,
        lambda h5py, value: setattr(h5py.get_config(), "track_order", value),
    ),
    "pyproj": _functions("pyproj", "network.is_network_enabled", "network.set_network_enabled"),
    "rdkit log": Switch("rdkit.rdBase", lambda base: base.LogStatus(), _set_rdkit_logs),
    "recursion": _functions("sys", "getrecursionlimit", "setrecursionlimit"),
    "digits": _functions("sys", "get_int_max_str_digits", "set_int_max_str_digits"),
    "csv": _functions("csv", "field_size_limit", "field_size_limit"),
    "csv dialects": Switch("csv", _csv_dialects, _set_csv_dialects),
    "decimal": Switch("decimal", lambda d: (d.getcontext().prec, d.getcontext().rounding), _set_decimal),
    "locale": Switch("locale", lambda lc: lc.setlocale(lc.LC_ALL), lambda lc, value: lc.setlocale(lc.LC_ALL, value)),
    "sockets": _functions("socket", "getdefaulttimeout", "setdefaulttimeout"),
    "temporary folder": _attribute("tempfile", "tempdir"),
    "collector": Switch("gc", lambda gc: gc.get_threshold(), lambda gc, value: gc.set_threshold(*value)),
    "umask": Switch("os", _umask, lambda o, value: o.umask(value)),
    "cores": Switch("os", lambda o: o.sched_getaffinity(0), lambda o, value: o.sched_setaffinity(0, value)),
    "open files": Switch("resource", lambda r: r.getrlimit(r.RLIMIT_NOFILE)[0], _set_open_files),
}


def is_setter(name: str) -> bool:
    """Return whether a call of a function of this name needs no word, since its setting is carried."""
    called = ((*switch.write.__code__.co_names, *switch.setter.split(".")) for switch in SWITCHES.values())
    return name in _HARMLESS_SETTERS or any(name in names for names in called)
