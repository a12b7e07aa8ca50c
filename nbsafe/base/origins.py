"""The notebook as nbsafe knows it: its namespace, its cells, and which cell and line defined what."""

from __future__ import annotations

import ast
import contextlib
import functools
import os
import re
import sys
import types
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from nbsafe.base import introspect, modules
from nbsafe.base.introspect import home_of

# These magics run their body as Python in the notebook's namespace.
PYTHON_CELL_MAGICS = frozenset({"time", "capture", "prun", "worker_safe"})
MARKER_COMMENT = re.compile(r"#\s*nbsafe:\s*worker_safe(?P<arguments>\s.*)?$")
_FRAME = re.compile(r'File "(?P<file>[^"\n]+)", line (?P<line>\d+)')


@dataclass(eq=False)
class Cell:
    """A cell that was run, with `source` as plain Python: magics are calls, lines keep their numbers."""

    number: int
    filename: str
    source: str

    @functools.cached_property
    def tree(self) -> ast.Module:
        return parse(self.source)


@dataclass
class Notebook:
    """The one notebook of this process."""

    namespace: dict[str, Any] = field(default_factory=dict)
    # False in a child process, whose namespace is a copy that the kernel may refresh.
    is_kernel: bool = False
    folder: str = ""
    folders_visited: dict[str, None] = field(default_factory=dict)
    cells: list[Cell] = field(default_factory=list)
    cell_numbers: dict[str, int] = field(default_factory=dict)
    # Sidecar file -> line there -> (cell number, line in the cell).
    sidecar_lines: dict[str, dict[int, tuple[int, int]]] = field(default_factory=dict)
    sidecar_modules: set[str] = field(default_factory=set)

    def add_cell(self, cell: Cell) -> None:
        self.cells.append(cell)
        if cell.filename:
            self.cell_numbers[cell.filename] = cell.number
        with contextlib.suppress(OSError):
            self.folders_visited[os.getcwd()] = None

    def reset(self, namespace: dict[str, Any], *, is_kernel: bool = False, folder: str = "") -> None:
        self.namespace, self.is_kernel, self.folder = namespace, is_kernel, folder
        self.cells, self.cell_numbers = [], {}
        self.folders_visited = {folder: None} if folder else {}


@dataclass(frozen=True, eq=False)
class ModuleText:
    """The source of an editable module, as it was imported."""

    spec: object
    path: str
    stamp: tuple[int, int] | None
    text: bytes

    @functools.cached_property
    def tree(self) -> ast.Module:
        return parse(self.text)


notebook = Notebook()
_texts: dict[str, ModuleText] = {}


def parse(source: str | bytes) -> ast.Module:
    """Return the syntax tree of a cell; an empty one if the cell did not compile, and so did not run."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])


def is_notebook_code(obj: object) -> bool:
    """Whether `obj` is a function or class that a cell defined."""
    if type(obj) is types.FunctionType:
        return obj.__globals__ is notebook.namespace
    if not introspect.is_a(obj, type):
        return False
    name = introspect.module_name(obj)
    return name == "__main__" or str(name) in notebook.sidecar_modules


def is_ipythons_open(obj: object) -> bool:
    """Whether it is the wrapper of `open` that IPython puts into every notebook's namespace."""
    return type(obj) is types.FunctionType and obj.__code__.co_name == "_modified_open"


def hides_builtin(name: str) -> bool:
    return name in notebook.namespace and not is_ipythons_open(notebook.namespace[name])


def is_own_module(name: str) -> bool:
    # `str`, since the name of a sidecar's earlier run hashes otherwise.
    return str(name) not in notebook.sidecar_modules and modules.is_own(name)


def is_replaced_module(name: str) -> bool:
    return str(name) not in notebook.sidecar_modules and modules.has_replaced_itself(name)


def is_users_module(name: str) -> bool:
    return is_own_module(name) or is_replaced_module(name)


def replaced_modules() -> list[str]:
    """Return the user's modules that have put another object in their place."""
    return list(filter(is_replaced_module, names_without_their_spec()))


def names_without_their_spec() -> list[str]:
    """Return the names in `sys.modules` that hold something other than the module which their import made."""
    return _without_their_spec(tuple(sys.modules))


@functools.lru_cache(maxsize=1)
def _without_their_spec(imported: tuple[str, ...]) -> list[str]:
    return [name for name in imported if not modules.has_its_spec(name)]


@functools.lru_cache(maxsize=1)
def _editable_names(imported: tuple[str, ...]) -> list[str]:
    """Return the modules that no installer put there. The argument is there to outdate the cache."""
    return [name for name, module in list(sys.modules.items()) if _is_editable_for_good(name, id(module))]


@functools.lru_cache(maxsize=65536, typed=True)
def _is_editable_for_good(name: str, module_id: int) -> bool:
    return str(name) not in notebook.sidecar_modules and modules.is_editable(name)


def module_text(name: str) -> ModuleText | None:
    """Return a module's text from when it was first seen after its import or its latest reload."""
    module = sys.modules.get(name)
    spec, path = introspect.instance_dict(module).get("__spec__"), modules.file_of(module)
    if name not in _texts or _texts[name].spec is not spec or _texts[name].path != path:
        try:
            with open(path, "rb") as file:
                _texts[name] = ModuleText(spec, path, modules.stamp_of(path), file.read())
        except OSError:
            return None
    return _texts[name]


def editable_module_texts() -> dict[str, ModuleText]:
    """Return the text of each imported module that no installer put there."""
    names = (name for name in _editable_names(tuple(sys.modules)) if str(name) not in notebook.sidecar_modules)
    return {name: known for name in names if (known := module_text(name))}


def is_users_code(obj: object) -> bool:
    """Whether `obj` is a function or class from a cell or from one of the user's own modules."""
    if type(obj) is types.FunctionType:
        home = home_of(obj)
    elif introspect.is_a(obj, type):
        home = introspect.module_name(obj)
    else:
        return False
    return is_notebook_code(obj) or is_users_module(home)


def place(filename: str, line: int) -> str:
    if filename in notebook.cell_numbers:
        return f"cell {notebook.cell_numbers[filename]}, line {line}"
    if origin := notebook.sidecar_lines.get(filename, {}).get(line):
        return "cell {}, line {}".format(*origin)
    return ""


def place_in_any_file(filename: str, line: int) -> str:
    return place(filename, line) or ("" if filename.startswith("<") else f"{os.path.basename(filename)}, line {line}")


def place_of(definition: object) -> str:
    if type(definition) is types.FunctionType:
        return place_in_any_file(definition.__code__.co_filename, definition.__code__.co_firstlineno)
    if not is_notebook_code(definition):
        return ""
    name = introspect.short_name(definition)
    cls: Any = definition
    lines = {method.__code__.co_firstlineno for method in introspect.methods(cls)}
    for cell in cells_of(cls):
        if named := [node for node in ast.walk(cell.tree) if isinstance(node, ast.ClassDef) and node.name == name]:
            node = max(named, key=lambda node: len(lines.intersection(range(node.lineno, (node.end_lineno or 0) + 1))))
            return f"cell {cell.number}, line {node.lineno}"
    return ""


def cells_of(cls: type) -> Iterator[Cell]:
    """Yield the cells that may have defined a class, the likeliest first."""
    files = {method.__code__.co_filename for method in introspect.methods(cls)} & notebook.cell_numbers.keys()
    name = introspect.short_name(cls)
    return (cell for cell in reversed(notebook.cells) if name in cell.source and (not files or cell.filename in files))


def place_of_assignment(name: str, owner: type | None = None) -> str:
    """Return where a global, or with `owner` an attribute of that class's instances, was assigned."""
    cells = cells_of(owner) if owner else reversed(notebook.cells)
    for cell in (cell for cell in cells if name in cell.source):
        nodes = list(ast.walk(cell.tree))
        if owner:
            own = [n for n in nodes if isinstance(n, ast.ClassDef) and n.name == introspect.short_name(owner)]
            nodes = list(ast.walk(own[-1])) if own else []
        for node in nodes:
            stored = isinstance(getattr(node, "ctx", None), ast.Store)
            if stored and getattr(node, "attr" if owner else "id", None) == name:
                return f"cell {cell.number}, line {node.lineno}"  # type: ignore[attr-defined]
    return ""


def name_of(obj: object, default: str) -> str:
    """Return the notebook's name for an object. IPython's names for earlier results, such as `_3`, do not count."""
    for name, value in list(notebook.namespace.items()):
        if value is obj and type(name) is str and not name.startswith("_"):
            return name
    return default


def with_cell_places(traceback_text: str) -> str:
    """Replace the temporary file names in a worker's traceback by cells and lines."""

    def replace(frame: re.Match[str]) -> str:
        # faulthandler writes characters beyond ASCII as escapes.
        escaped = {file.encode("ascii", "backslashreplace").decode(): file for file in notebook.sidecar_lines}
        found = place(escaped.get(frame["file"], frame["file"]), int(frame["line"]))
        return found.capitalize() if found else frame[0]

    return _FRAME.sub(replace, traceback_text)
