"""`%nbsafe compare NAME`: import a named sidecar as a script would, and compare its values with the notebook's.

Following statements is cheap because it reads no data, so it can be fooled. This is the proof, and it reads
everything. Each side reduces a value to digests of its parts, so that no data has to cross between them.
"""

from __future__ import annotations

import contextlib
import dis
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import types
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nbsafe import introspect, origins
from nbsafe.graph import edges, kinds
from nbsafe.pages import Page, Shown
from nbsafe.sidecar import registry

# The sidecar is imported before nbsafe is, so that it has to stand alone.
_SCRIPT = """
import importlib, sys
root, output, module, *names = sys.argv[1:]
del sys.argv[1:]
sidecar, values, errors = importlib.import_module(module), {}, {}
for name in names:
    try:
        values[name] = getattr(sidecar, name)
    except Exception as error:
        errors[name] = f"{type(error).__name__}: {error}"
sys.path.append(root)
from nbsafe.tools.compare_module import report
report(values, errors, module, output)
"""
# A difference is named down to this many steps from the name, and among this many parts of a container.
_DEEPEST_PATH, _MOST_PARTS = 3, 1000
_SPELLED_OUT = {*dis.hasname, *dis.hasconst, *dis.hascompare, dis.opmap["BINARY_OP"]}


@dataclass(repr=False)
class ModuleComparison(Shown):
    """True if a script gets what the notebook has."""

    same: bool
    headline: str
    notes: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return self.same

    def page(self) -> Page:
        return Page(self.headline, (), self.notes, "good" if self.same else "error")


def compare_module(name: str) -> ModuleComparison:
    """Import the named sidecar in a new interpreter, and say which of its names differ from the notebook's."""
    sidecar = registry.sidecars[name]
    plan, namespace = sidecar.plan, origins.notebook.namespace
    names = [each for each in dict.fromkeys([*plan.wanted, *sorted(plan.read_later)]) if each in namespace]
    names = [each for each in names if each in plan.held or each in plan.missing]
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "digests.json")
        command = [sys.executable, "-B", "-c", _SCRIPT, str(Path(__file__).parents[2]), str(output), name, *names]
        done = subprocess.run(
            command,
            env=os.environ | sidecar.text.secrets,
            cwd=sidecar.path.parent,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if done.returncode:
            last_line = done.stderr.strip().rpartition("\n")[2] or f"Python ended with code {done.returncode}."
            return ModuleComparison(False, f"a script cannot import {name}.py", [last_line])
        theirs, errors = json.loads(output.read_text(encoding="utf-8"))
    notes = {each: f"{each} fails in a script: {error}" for each, error in errors.items()}
    moved: list[str] = []
    for each, (parts, states) in theirs.items():
        our_parts, our_states = _Digests(name).of(each, namespace[each])
        if path := _first_difference(our_parts, parts):
            notes[each] = f"{path} differs."
        moved += filter(None, [_first_difference(our_states, states)])
    if notes:
        return ModuleComparison(False, f"{name}.py differs from the notebook in {', '.join(notes)}", [*notes.values()])
    own = ", ".join(each for each in names if not introspect.is_a(namespace[each], types.ModuleType))
    remarks = [f"{path} is a random generator, and will draw other numbers there." for path in moved]
    if variables := ", ".join(sidecar.text.variables):
        remarks.append(f"The script had the notebook's {variables} in its environment, as yours must.")
    return ModuleComparison(True, f"{name}.py gives a script the same data as the notebook has: {own}", remarks)


def report(values: dict[str, Any], errors: dict[str, str], module: str, output: str) -> None:
    """Write the digests of the sidecar's values to a file. The script runs this."""
    digests = {name: _Digests(module).of(name, value) for name, value in values.items()}
    Path(output).write_text(json.dumps([digests, errors]), encoding="utf-8")


def _first_difference(ours: dict[str, Any], theirs: dict[str, Any]) -> str:
    """Return the first path that differs. Parts come before the whole, so that is the innermost."""
    return next((path for path, digest in ours.items() if theirs.get(path) != digest), "")


class _Digests:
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


def _entry(key: object, item: object) -> list[tuple[str, Any]]:
    return [(f"[{key!r}]", item)] if introspect.is_scalar(key) else [("", key), ("", item)]


def _numbers_of(value: Any) -> list[Any] | None:
    """Return the shape, type and bytes of an array or a tensor; None for anything else."""
    np, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor) and not value.is_meta and not value.is_nested:
        plain = value.detach().as_subclass(torch.Tensor).to_dense().cpu()
        plain = plain.dequantize() if plain.is_quantized else plain.resolve_conj()
        flat = plain.reshape(-1).contiguous().view(torch.uint8).numpy()
        return [tuple(value.shape), str(value.dtype), memoryview(flat)]
    if np and isinstance(value, np.ndarray) and not value.dtype.hasobject:
        flat = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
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
    names = [name for name in names if not kinds.is_private_cache(value, name)]
    return [*((f".{name}", state[name]) for name in names), *parts]
