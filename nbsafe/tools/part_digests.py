"""Digests of a value's parts that are equal in two processes if the contents are, to name the part that differs."""

from __future__ import annotations

import contextlib
import dis
import hashlib
import os
import sys
import types
from collections.abc import Iterable
from typing import Any

from nbsafe.base import introspect, origins
from nbsafe.base.introspect import is_array, is_tensor
from nbsafe.graph import edges, kinds, memory

# A difference is named down to this many steps from the name, and among this many parts of a container.
_DEEPEST_PATH, _MOST_PARTS = 3, 1000
_SPELLED_OUT = {*dis.hasname, *dis.hasconst, *dis.hascompare, dis.opmap["BINARY_OP"]}


def first_difference(ours: dict[str, Any], theirs: dict[str, Any]) -> str:
    """Return the first path that differs. Parts come before the whole, so that is the innermost."""
    return next((path for path, digest in ours.items() if theirs.get(path) != digest), "")


class Digests:
    """Digests of a value and of its outer parts, which are equal in two processes if the contents are."""

    def __init__(self, module: str) -> None:
        self._module = module
        self._by_path: dict[str, str] = {}
        self._generators: dict[str, int] = {}
        # Each object is held, so that its id is not used again.
        self._seen: dict[int, tuple[object, str]] = {}

    def of(self, name: str, value: object) -> tuple[dict[str, str], dict[str, int]]:
        """Return the digests by path. The states of generators come apart, since a look at a sample moves them."""
        self._digest(value, name, 0)
        return self._by_path, self._generators

    def _digest(self, value: Any, path: str, depth: int) -> str:
        if introspect.is_scalar(value):
            digest = hashlib.sha256(ascii(value).encode()).hexdigest()
        elif kinds.is_generator(value):
            digest, self._generators[path] = "a generator", kinds.generator_state(value)
        elif id(value) in self._seen:
            digest = self._seen[id(value)][1]
        else:
            self._seen[id(value)] = value, "a cycle"
            hashed = hashlib.sha256(type(value).__name__.encode())
            attributes = []
            for number, (step, part) in enumerate(self._parts(value)):
                if type(part) is memoryview:
                    hashed.update(part)
                    continue
                below = depth + 1 if step and number < _MOST_PARTS else _DEEPEST_PATH + 1
                entry = f"{step!a}{self._digest(part, path + step, below)}".encode()
                if step.startswith("."):  # The order in which attributes were set does not matter.
                    attributes.append(entry)
                else:
                    hashed.update(entry)
            hashed.update(b"".join(sorted(attributes)))
            digest = hashed.hexdigest()
            self._seen[id(value)] = value, digest
        if depth <= _DEEPEST_PATH:
            self._by_path[path] = digest
        return digest

    def _parts(self, value: Any) -> Iterable[tuple[str, Any]]:
        """Return what a value consists of, each with the step that leads to it, or "" if that has no spelling."""
        package = introspect.package_name(value)
        if introspect.is_definition(value) or isinstance(value, (types.ModuleType, types.CodeType)):
            return self._code_parts(value)
        if (numbers := _numbers_of(value)) is not None:
            return [("", part) for part in numbers]
        if package == "pandas" and hasattr(value, "index") and hasattr(value, "to_numpy"):
            if hasattr(value, "columns"):
                return [(f"[{label!r}]", column) for label, column in value.items()]
            return [(".index", value.index.to_numpy()), (".dtype", str(value.dtype)), ("", value.to_numpy())]
        if package == "datasets" and hasattr(value, "features") and hasattr(value, "data"):
            return [("", value.with_format("arrow")[:].to_pydict()), (".format", value.format)]
        if "tokenizers.Tokenizer" in kinds.lineage(type(value)):  # Each call sets its padding and truncation anew.
            return [("", value.to_str().partition('"added_tokens"')[2])]
        if package == "albumentations" and hasattr(value, "to_dict_private"):
            # Its objects keep the draws of their last call, and tables that are keyed by address.
            if hasattr(value, "transforms"):
                return [(".transforms", value.transforms), (".p", value.p), (".processors", _settings_in(value))]
            is_lambda = hasattr(value, "custom_apply_fns")  # It refuses to describe itself.
            return [("", value.custom_apply_fns if is_lambda else value.to_dict_private())]
        if isinstance(value, (set, frozenset)):
            return [("", sorted(self._digest(item, "", _DEEPEST_PATH + 1) for item in value))]
        if isinstance(value, dict):
            return [part for key, item in value.items() for part in _entry(key, item)]
        if isinstance(value, (list, tuple)) or edges.is_object_array(value):
            return ((f"[{position}]", item) for _, position, item in edges.contents(value, None)[0])
        return _state_of(value)

    def _code_parts(self, code: Any) -> list[tuple[str, Any]]:
        if isinstance(code, types.CodeType):
            # The exact bytecode depends on what else was compiled with it.
            steps = [step for step in dis.get_instructions(code) if step.opcode in _SPELLED_OUT]
            return [("", step.argval) for step in steps if step.argval is not None]
        if isinstance(code, types.ModuleType):
            return [("", code.__name__)]
        if not origins.is_notebook_code(code) and code.__module__ != self._module:
            return [("", code.__qualname__)]
        if isinstance(code, type):
            members = [(name, m) for name, m in vars(code).items() if name[0] != "_" or introspect.functions_in(m)]
            return [("", code.__bases__), *((f".{name}", introspect.functions_in(m) or m) for name, m in members)]
        return [("", [code.__code__, code.__defaults__, code.__kwdefaults__, dict(introspect.closure(code))])]


def _settings_in(pipeline: Any) -> dict[str, Any]:
    """Return what an albumentations pipeline does with boxes and key points."""
    return {name: processor.params for name, processor in getattr(pipeline, "processors", {}).items()}


def _entry(key: object, item: object) -> list[tuple[str, Any]]:
    return [(f"[{key!r}]", item)] if introspect.is_scalar(key) else [("", key), ("", item)]


def _numbers_of(value: Any) -> list[Any] | None:
    """Return the shape, type and bytes of an array or a tensor; None for anything else."""
    if is_tensor(value) and not value.is_meta and not value.is_nested:
        torch = sys.modules["torch"]
        plain = value.detach().as_subclass(torch.Tensor).to_dense().cpu()
        plain = plain.dequantize() if plain.is_quantized else plain.resolve_conj()
        flat = plain.reshape(-1).contiguous().view(torch.uint8).numpy()
        return [tuple(value.shape), str(value.dtype), memoryview(flat)]
    if is_array(value) and not value.dtype.hasobject:
        flat = memory.plain_view(value).ravel().view("uint8")
        return [value.shape, str(value.dtype), memoryview(flat), introspect.instance_dict(value).get("_mask")]
    return None


def _state_of(value: Any) -> list[tuple[str, Any]]:
    """Return what pickle would store of an object, or else its attributes."""
    if isinstance(value, os.PathLike):
        return [("", os.fspath(value))]
    reduced: Any
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # an open file, a lock and the like
        # Its private parts are those of this process, such as the number of an HDF5 file.
        public = {name: part for name, part in introspect.instance_dict(value).items() if not name.startswith("_")}
        reduced = [None, (), public]
        with contextlib.suppress(Exception):  # It may be closed.
            reduced[1] = [str(getattr(value, name, "")) for name in ("name", "filename")]
    if isinstance(reduced, str):
        return [("", reduced.rpartition(".")[2]), ("", introspect.instance_dict(value).get("__wrapped__"))]
    given: list[Any] = [*reduced[1:], None]
    arguments, state, *items = given
    parts = [("", arguments), *(("", list(each)) for each in filter(None, items[:2]))]
    if not isinstance(state, dict):
        return [*parts, ("", state)]
    # scikit-learn notes the `id` of an attribute, to see whether that has been replaced.
    addresses = set(map(id, state.values()))
    names = [name for name, part in state.items() if not (type(part) is int and part in addresses)]
    names = [name for name in names if not kinds.is_private_cache(value, name) and name != "deprecation_warnings"]
    return [*((f".{name}", state[name]) for name in names), *parts]
