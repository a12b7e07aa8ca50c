"""`--keep`: store values as one pickle for each cell, in the folder `NAME.data` beside the module.

A pickle holds no module name for the notebook's classes and functions. It holds their plain names, and the sidecar
hands it its own, so a file can be renamed and a script needs no nbsafe.
"""

from __future__ import annotations

import ast
import contextlib
import hashlib
import pickle
import re
import types
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from nbsafe.base import introspect, origins
from nbsafe.base.introspect import is_function
from nbsafe.base.origins import notebook
from nbsafe.sidecar import lambdas, store
from nbsafe.sidecar.members import Member
from nbsafe.sidecar.steps import Step
from nbsafe.sidecar.store import SidecarError
from nbsafe.syntax.scopes import text_of

_PICKLE = re.compile(r"[0-9a-f]{16}\.pkl")
_IGNORE_ALL = "# Written by %%worker_safe --keep.\n*\n"
LOADER = """
_KEPT = {{}}


def _kept(file, **names):
    \"""Load values that `--keep` stored. They are pickles: use only your own.\"""
    path = pathlib.Path(__file__).with_name({folder}) / file
    if not path.is_file():
        raise ImportError(f"{{path}} is missing. Copy its folder too, or run the cell again.")

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name):
            first, *rest = name.split(".")
            return functools.reduce(getattr, rest, names[first])

    if file not in _KEPT:
        with path.open("rb") as stream:
            _KEPT[file] = Unpickler(stream).load()
    return _KEPT[file]
"""


def folder_of(name: str) -> Path:
    return Path(notebook.folder, f"{name}.data")


class _Pickler(pickle.Pickler):
    """Writes a name in place of each thing that the sidecar has itself."""

    def __init__(self, file: IO[bytes], shared: dict[int, str]) -> None:
        super().__init__(file, protocol=5)
        self._shared = shared
        self.names: dict[str, None] = {}
        self.lambda_steps: dict[str, Step] = {}

    def persistent_id(self, obj: Any) -> str | None:
        if type(obj) in (str, int, float):
            return None
        name = self._shared.get(id(obj))
        if name is None and origins.is_notebook_code(obj):
            name = self._name_of_code(obj)
        if name:
            self.names[name.partition(".")[0]] = None
        return name

    def _name_of_code(self, code: Any) -> str:
        name = introspect.qualified_name(code)
        if name.partition(".")[0] in notebook.namespace and "<" not in name:
            return name
        nodes = text_of(code.__code__) if is_function(code) and not code.__closure__ else []
        for node in nodes:
            if isinstance(node, ast.Lambda) and list(lambdas.movable(node)) and lambdas.is_from(code.__code__, node):
                name = lambdas.name_for("kept", ast.unparse(node), set())
                step = self.lambda_steps[name] = Step.written(f"{name} = {ast.unparse(node)}", is_marked=True)
                step.lambdas = {step.statement.node.value: lambda: None}  # type: ignore[attr-defined, dict-item]
                return name
        raise pickle.PicklingError(f"{name} has no name under which a script could find it")


def store_values(file: str, member: Member, shared: list[str], note_read: Callable[[str], None]) -> int:
    """Store a cell's kept values, and add the steps that load them. Return their size in bytes.

    `shared` are names that other cells keep, and that stay one object with whatever holds them here.
    """
    if missing := [name for name in member.keep if name not in notebook.namespace]:
        raise SidecarError(f"--keep {missing[0]}: the notebook has no such name. {file}.py is as it was.")
    values = {name: notebook.namespace[name] for name in member.keep}
    by_id = {
        id(notebook.namespace[name]): name for name in shared if not introspect.is_scalar(notebook.namespace[name])
    }
    folder = folder_of(file)
    try:
        _make_folder(folder)
        with store.drafted(folder) as (stream, keep_as):
            (pickler := _Pickler(stream, by_id)).dump(values)
            size = stream.tell()
            stream.seek(0)
            keep_as(pickled := hashlib.file_digest(stream, "sha256").hexdigest()[:16] + ".pkl")
    except OSError as error:
        raise SidecarError(f"{folder} cannot be written ({error.strerror}). {file}.py is as it was.") from None
    except SidecarError:
        raise
    except Exception as error:
        raise SidecarError(
            f"--keep {_unpicklable(values, by_id)}: this value cannot be pickled ({error}). Keep the parts of it "
            f"that are data, and build it from them in a marked cell. {file}.py is as it was."
        ) from None
    for name in pickler.names:
        note_read(name)
    arguments = "".join(f", {name}={name}" for name in pickler.names)
    loads = [
        Step.written(f'{name} = _kept("{pickled}"{arguments})["{name}"]', kept_in=pickled, is_marked=True, is_data=True)
        for name in member.keep
    ]
    for step in loads:
        step.uses -= {"_kept"}
    member.steps = _with_loads([*pickler.lambda_steps.values(), *member.steps], loads)
    return size


def _unpicklable(values: dict[str, Any], shared: dict[int, str]) -> str:
    nowhere: Any = types.SimpleNamespace(write=lambda data: None)
    for name, value in values.items():
        try:
            _Pickler(nowhere, shared).dump(value)
        except Exception:
            return name
    return " ".join(values)


def _with_loads(steps: list[Step], loads: list[Step]) -> list[Step]:
    """Put each load after the last step that writes its name, and before the next that reads it.

    A pickle needs its classes, so the definitions that wait for nothing in the cell go first.
    """
    first: list[Step] = []
    rest: list[Step] = []
    for step in steps:
        can_go_first = step.is_definition and not any(each.writes & (step.uses | step.binds) for each in rest)
        (first if can_go_first and not any(step.uses & load.binds for load in loads) else rest).append(step)
    for load in loads:
        start = max((place + 1 for place, step in enumerate(rest) if step.writes & load.binds), default=0)
        readers = (place for place in range(start, len(rest)) if rest[place].uses & load.binds)
        rest.insert(next(readers, len(rest)), load)
    return first + rest


def _make_folder(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    if store.read(folder / ".gitignore") != _IGNORE_ALL:
        if not all(_PICKLE.fullmatch(path.name) for path in folder.iterdir() if not path.name.startswith(".")):
            raise SidecarError(f"{folder.name} exists and nbsafe did not write it. Choose another name.")
        store.write_atomically(folder / ".gitignore", _IGNORE_ALL)


def remove_unused(file: str, source: str) -> None:
    """Delete the pickles that a module's text no longer names."""
    folder = folder_of(file)
    if store.read(folder / ".gitignore") == _IGNORE_ALL:
        for path in folder.iterdir():
            if _PICKLE.fullmatch(path.name) and path.name not in source:
                with contextlib.suppress(OSError):  # On Windows a script may be reading it.
                    path.unlink()
