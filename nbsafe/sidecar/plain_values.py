"""Write a short plain value as the Python expression that makes it.

Only exact, known types are written, so no `repr` of the user's runs and nothing is lost on the way.
"""

from __future__ import annotations

import ast
import dataclasses
import enum
import math
import os
import pathlib
import sys
import types
from typing import Any

from nbsafe.base import introspect, origins
from nbsafe.base.introspect import instance_dict, is_a, is_exactly, is_module
from nbsafe.base.origins import notebook
from nbsafe.graph import kinds, memory
from nbsafe.syntax import secrets

_MOST_PARTS, _LONGEST, _WIDTH = 500, 8000, 80


class _NotPlain(Exception):
    pass


def source_of(value: object) -> str | None:
    """Return the expression, in the notebook's own names, or None if the value is not short and plain."""
    try:
        source = _Speller().spell(value)
    except _NotPlain:
        return None
    return source if len(source) <= _LONGEST else None


def quoted(text: str) -> str:
    return f'"{text}"' if text.isprintable() and not {'"', "\\"} & set(text) else repr(text)


def listed(start: str, entries: list[str], end: str, width: int = _WIDTH) -> str:
    """Join entries on one line if they fit, and otherwise give each a line, as a formatter would."""
    one_line = start + ", ".join(entries) + end
    if len(one_line) <= width and "\n" not in one_line:
        return one_line
    return "\n".join([start, *("    " + entry.replace("\n", "\n    ") + "," for entry in entries), end])


def _name_of(module: str, attribute: str) -> str:
    """Return how the notebook would spell something of a library's."""
    home = sys.modules[module]
    if introspect.is_definition(getattr(home, attribute)) and (name := origins.name_of(getattr(home, attribute), "")):
        return name
    if (name := origins.name_of(home, "")) or (name := module) not in notebook.namespace:
        return f"{name}.{attribute}"
    raise _NotPlain


def _text(text: str) -> str:
    """Spell a string that a cell has typed, or that names a file. Any other may be a password from a prompt."""
    if len(text) > _LONGEST:
        raise _NotPlain
    if any(text in cell.source for cell in notebook.cells) or os.path.exists(text):
        return quoted(text)
    if any(secrets.text_of(part) == text for cell in notebook.cells for part in ast.walk(cell.tree)):
        return quoted(text)
    if variable := next((name for name, value in os.environ.items() if value == text), None):
        return f"{_name_of('os', 'environ')}[{quoted(variable)}]"
    raise _NotPlain


class _Speller:
    """Spells one value."""

    def __init__(self) -> None:
        self._parts = 0
        self._changeable: set[int] = set()

    def spell(self, value: Any) -> str:
        self._parts += 1
        if self._parts > _MOST_PARTS:
            raise _NotPlain
        if type(value) is str:
            return _text(value)
        if type(value) is float:
            return repr(value) if math.isfinite(value) else f'float("{value}")'
        if value is None or is_exactly(value, bool, range) or (type(value) is int and value.bit_length() < 1000):
            return repr(value)
        if type(value) is tuple:
            return f"({self.spell(value[0])},)" if len(value) == 1 else listed("(", self._each(value), ")")
        if introspect.is_definition(value) or is_module(value):
            return self._definition(value)
        if kinds.is_a_value(value):
            return self._library_value(value)
        if is_a(value, enum.Enum) and introspect.class_dict(type(value)).get("_member_map_", {}).get(value._name_):
            return f"{self._definition(type(value))}.{value._name_}"
        if id(value) in self._changeable:  # Written twice, it would be two objects.
            raise _NotPlain
        self._changeable.add(id(value))
        return self._container(value)

    def _each(self, values: Any) -> list[str]:
        return [self.spell(value) for value in values]

    def _container(self, value: Any) -> str:
        np, torch, argparse = map(sys.modules.get, ("numpy", "torch", "argparse"))
        if type(value) is list:
            return listed("[", self._each(value), "]")
        if type(value) is dict:
            return listed("{", [f"{self.spell(key)}: {self.spell(item)}" for key, item in value.items()], "}")
        if type(value) is set:
            return listed("{", sorted(self._each(value)), "}") if value else "set()"
        if type(value) is types.SimpleNamespace:
            return self._call(_name_of("types", "SimpleNamespace"), vars(value))
        if argparse and type(value) is argparse.Namespace:
            return self._call(_name_of("argparse", "Namespace"), vars(value))
        if np and type(value) is np.ndarray and value.dtype.kind in "biufU" and 0 < value.size < _MOST_PARTS:
            return f'{_name_of("numpy", "array")}({self.spell(value.tolist())}, "{value.dtype}")'
        is_tensor = torch and type(value) is torch.Tensor and memory.is_dense(value) and not value.requires_grad
        if is_tensor and 0 < value.numel() < _MOST_PARTS:
            return f"{_name_of('torch', 'tensor')}({self.spell(value.tolist())}, dtype={self.spell(value.dtype)})"
        if _is_a_plain_dataclass(value):
            return self._call(self._definition(type(value)), vars(value))
        raise _NotPlain

    def _call(self, maker: str, fields: dict[str, Any]) -> str:
        if not all(type(name) is str and name.isidentifier() for name in fields):
            raise _NotPlain
        return listed(f"{maker}(", [f"{name}={self.spell(value)}" for name, value in fields.items()], ")")

    def _definition(self, code: Any) -> str:
        """Spell a module, a class or a function by its name."""
        own_name = introspect.qualified_name(code)
        if notebook.namespace.get(own_name) is code or (
            own_name in ("int", "float", "str", "bool") and is_a(code, type)
        ):
            return own_name
        if not origins.is_notebook_code(code):
            if name := origins.name_of(code, ""):
                return name
            if introspect.package_name(code) == "numpy" and getattr(sys.modules["numpy"], own_name, None) is code:
                return _name_of("numpy", own_name)
        raise _NotPlain

    def _library_value(self, value: Any) -> str:
        package, kind = introspect.package_name(value), introspect.short_name(value)
        if is_exactly(value, pathlib.PosixPath, pathlib.WindowsPath):
            return f"{_name_of('pathlib', 'Path')}({quoted(value.as_posix())})"
        if package == "torch":
            if kind == "device":
                return f'{_name_of("torch", "device")}("{value}")'
            return _name_of("torch", str(value).removeprefix("torch."))
        if package == "numpy":
            np = sys.modules["numpy"]
            if is_a(value, np.dtype) and value.kind in "biuf":
                return f'{_name_of("numpy", "dtype")}("{value}")'
            if is_a(value, np.generic) and value.dtype.kind in "biufU":
                return f"{_name_of('numpy', kind)}({self.spell(value.item())})"
        raise _NotPlain


def _is_a_plain_dataclass(value: object) -> bool:
    """Whether calling its class with its fields gives it back, and runs none of the user's code."""
    cls: Any = type(value)
    fields = introspect.class_dict(cls).get("__dataclass_fields__")
    if not fields or introspect.class_attribute(cls, "__post_init__") is not introspect.MISSING:
        return False
    is_generated = all(each.__code__.co_filename == "<string>" for each in introspect.functions_in(cls.__init__))
    return is_generated and {each.name for each in dataclasses.fields(cls) if each.init} == instance_dict(value).keys()
