"""Sidecar files: where they live, and how they are written so that no reader sees half of one."""

from __future__ import annotations

import ast
import contextlib
import filecmp
import hashlib
import importlib
import importlib.machinery
import importlib.util
import io
import os
import re
import secrets
import sys
import tokenize
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from nbsafe.base.modules import SIDECAR_PACKAGE
from nbsafe.base.origins import notebook, parse
from nbsafe.syntax.imports import imports_in
from nbsafe.syntax.statements import bound_names

# Dask sends code by value when the bytes of its pickle hold "__main__", so the name holds that too.
_PREFIX = "from__main__"
_SEAL = re.compile(r"^# nbsafe-sha256: (\w+)\n", re.MULTILINE)
# The plain fields of Python 3.11's syntax trees. Later versions add more, which must not change a file's seal.
_FIELDS = frozenset(
    {"arg", "asname", "attr", "conversion", "id", "is_async", "level", "module", "name", "rest", "simple", "value"}
)


class SidecarError(Exception):
    """A sidecar cannot be written; the message is one line that says why."""


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def content_name(text: str) -> str:
    return f"{SIDECAR_PACKAGE}.{_PREFIX}{digest(text)}"


def private_root() -> Path:
    """Return the user's own folder for sidecars of notebooks whose folder cannot take them."""
    if sys.platform == "win32":
        base = os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/AppData/Local")
    else:
        base = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    return Path(base, "nbsafe", digest(os.fsencode(notebook.folder).hex()))


def roots() -> list[Path]:
    """Return the folders that may hold this notebook's `__nbsafe__`, in the order they are tried."""
    return [Path(notebook.folder), private_root()]


def roots_in_use() -> list[Path]:
    return [root for root in roots() if (root / SIDECAR_PACKAGE).is_dir() and _is_ours(root / SIDECAR_PACKAGE)]


def unnamed_files() -> list[Path]:
    return [path for root in roots_in_use() for path in sorted((root / SIDECAR_PACKAGE).glob(f"{_PREFIX}*.py"))]


def names_defined_in(path: Path) -> list[str]:
    return re.findall(r"^(?:class|def|async def) (?!_)(\w+)", read(path) or "", re.MULTILINE)


def names_offered_by(text: str | None) -> list[str]:
    """Return the public names that a named sidecar gives a script, by its text."""
    body = parse(text or "").body
    names = [name for node in body if not isinstance(node, (ast.Import, ast.ImportFrom)) for name in bound_names(node)]
    for node in body:
        match node:
            case ast.Assign([ast.Name("_LOADERS")], ast.Dict(keys)):
                names += [str(key.value) for key in keys if isinstance(key, ast.Constant)]
    return [name for name in dict.fromkeys(names) if not name.startswith("_") and name != "display"]


def is_named_sidecar(name: str) -> bool:
    return name.isidentifier() and bool(_SEAL.search(read(Path(notebook.folder, f"{name}.py")) or ""))


def delete(path: Path) -> str:
    """Delete an unnamed sidecar. Return why it was kept, or nothing if it is gone."""
    if content_name(read(path) or "") != f"{SIDECAR_PACKAGE}.{path.stem}":
        return f"{path.name} was edited by hand, so it is kept."
    try:
        for file in (path, *path.parent.glob(f"__pycache__/{path.stem}.*.pyc")):
            file.unlink(missing_ok=True)
    except OSError as error:
        return f"{path.name} cannot be deleted ({error.strerror})."
    return ""


def make_importable(root: Path) -> None:
    # The "" on a kernel's path follows `os.chdir`, so it would lose the sidecars.
    if str(root) not in sys.path:
        sys.path.append(str(root))
    importlib.invalidate_caches()


def path_for(module: str) -> Path:
    """Return where the module's file is, or is likely to go."""
    paths = [root.joinpath(*module.split(".")).with_suffix(".py") for root in roots()]
    return next((path for path in paths if "." in module and os.path.exists(path)), paths[0])


def write_unnamed(text: str) -> Path:
    filename = content_name(text).partition(".")[2] + ".py"
    failures = []
    for root in roots():
        path = root / SIDECAR_PACKAGE / filename
        try:
            _make_folder(root)
            if not path.exists():
                write_atomically(path, text)
        except OSError as error:
            failures.append(f"{path.parent} ({error.strerror})")
            continue
        if read(path) != text:
            raise SidecarError(f"{path} was edited by hand. Move or delete it, and run the cell again.")
        make_importable(root)
        return path
    raise SidecarError(f"The sidecar cannot be written to {' or '.join(failures)}.")


def check_name(name: str) -> Path:
    """Return the file for a named sidecar. Raise SidecarError if nbsafe may not write it."""
    path = Path(notebook.folder, f"{name}.py")
    if os.path.lexists(path):
        text = read(path) or ""
        seal = _SEAL.search(text)
        if not seal:
            raise SidecarError(f"{path.name} exists and nbsafe did not write it. Choose another name.")
        # Up to format 0.2.0 the seal is that of the exact text. Format 0.3.0 counted a field that Python 3.15 adds.
        earlier = digest(_SEAL.sub("", text, count=1)), meaning_of(text, {*_FIELDS, "is_lazy"})
        if seal[1] not in (meaning_of(text), *earlier):
            raise SidecarError(f"{path.name} was edited by hand. Move or delete it, or choose another name.")
    if _shadows(name, path):
        raise SidecarError(f"{path.name} would shadow the module {name!r}. Choose another name.")
    return path


def sealed(header: str, body: str) -> str:
    """Return a named sidecar's text, with the line by which nbsafe later knows that nobody has edited it."""
    return f"{header}# nbsafe-sha256: {meaning_of(header + body)}\n{body}"


def meaning_of(text: str | None, fields: Collection[str] = _FIELDS) -> str:
    """Return a hash of a file's code and comments that a formatter's changes, and the order of imports, leave alone."""
    text = _SEAL.sub("", text or "", count=1)
    if not (body := parse(text).body):
        return ""
    imports = sorted(repr(entry) for node in body for entry in imports_in(node))
    code = [part for node in body if not isinstance(node, (ast.Import, ast.ImportFrom)) for part in ast.walk(node)]
    docstrings = {part.value for part in code if isinstance(part, ast.Expr)}
    words = []
    for part in code:
        words.append(type(part).__name__)
        for field, value in ast.iter_fields(part):
            if isinstance(value, (str, bytes, int, float)) and field in fields:
                words += str(value).split() if part in docstrings else [ascii(value)]
    tokens = tokenize.generate_tokens(io.StringIO(text).readline)
    comments = [token.string.lstrip("#").split() for token in tokens if token.type == tokenize.COMMENT]
    return digest(ascii((imports, words, comments)))


def write_named(name: str, text: str) -> Path:
    path = check_name(name)
    try:
        if meaning_of(read(path)) != meaning_of(text):
            write_atomically(path, text)
            # Bytecode is checked by size and whole seconds, which a quick edit leaves the same.
            for cached in path.parent.glob(f"__pycache__/{name}.*.pyc"):
                cached.unlink(missing_ok=True)
    except OSError as error:
        raise SidecarError(f"{path} cannot be written ({error.strerror}).") from None
    make_importable(path.parent)
    return path


def read(path: Path) -> str | None:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError):
        return None


def _shadows(name: str, path: Path) -> bool:
    if name in sys.stdlib_module_names or name in ("__main__", SIDECAR_PACKAGE) or path.with_suffix("").is_dir():
        return True
    if name in sys.modules and name not in notebook.sidecar_modules:
        return os.path.abspath(getattr(sys.modules[name], "__file__", None) or "") != str(path)
    elsewhere = [folder for folder in sys.path if os.path.abspath(folder) != str(path.parent)]
    others = [f for f in sys.meta_path if f is not importlib.machinery.PathFinder and hasattr(f, "find_spec")]
    return bool(importlib.machinery.PathFinder.find_spec(name, elsewhere)) or any(
        finder.find_spec(name, None) for finder in others
    )


def _is_ours(folder: Path) -> bool:
    """Whether no other user of the machine could have put a module there."""
    if sys.platform == "win32":
        return True
    status = folder.stat()
    # Mounted Windows drives and network shares show every folder as open to all, the notebook's too.
    beside = folder.parent.stat()
    as_notebook = (status.st_uid, status.st_mode) == (beside.st_uid, beside.st_mode) and not beside.st_mode & 0o1000
    return as_notebook or (status.st_uid == os.getuid() and not status.st_mode & 0o022)


def _make_folder(root: Path) -> None:
    if root == private_root():
        root.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        root.mkdir(mode=0o700, exist_ok=True)
    folder = root / SIDECAR_PACKAGE
    folder.mkdir(mode=0o755, exist_ok=True)
    if not _is_ours(folder):
        raise PermissionError(0, "other users can write to it")
    if not (folder / ".gitignore").exists():
        write_atomically(folder / ".gitignore", "*\n")


@contextlib.contextmanager
def drafted(folder: Path) -> Iterator[tuple[io.BufferedRandom, Callable[[str], None]]]:
    """Yield a new file, and a function that gives it its name once it is whole. Otherwise the file is removed."""
    draft = folder / f".{secrets.token_hex(8)}.tmp"
    try:
        with open(draft, "x+b", opener=lambda name, flags: os.open(name, flags, 0o644)) as file:

            def keep_as(name: str) -> None:
                file.flush()
                os.fsync(file.fileno())
                file.close()
                try:
                    os.replace(draft, folder / name)
                except PermissionError:
                    # Windows refuses while another kernel reads the file, which that kernel has just written.
                    if not filecmp.cmp(draft, folder / name, shallow=False):
                        raise

            yield file, keep_as
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def write_atomically(path: Path, text: str) -> None:
    with drafted(path.parent) as (file, keep_as):
        file.write(text.encode())
        keep_as(path.name)
