"""Paths to results."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Iterator

from nbsafe.cli import cells, reading
from nbsafe.cli.flow.notebook import follow
from nbsafe.cli.results import Result


def check_paths(paths: Iterable[str]) -> list[Result]:
    results: list[Result] = []
    seen: set[str] = set()
    for path in _expanded(paths):
        files = _notebooks_in(path, results) if os.path.isdir(path) else [path]
        for file in files:
            if (real := os.path.realpath(file)) not in seen:
                seen.add(real)
                results.append(check_file(file))
    return results


def check_file(file: str) -> Result:
    result = Result(file)
    try:
        language, sources = reading.read(file)
        if not re.match("(?i)i?python|pypy|$", language):
            return Result(file, notes=[f"skipped: its language is {language}, not Python"])
        parsed = []
        for number, source in sources.items():
            try:
                parsed.append(cells.parse(number, source))
            except cells.NotPython as cause:
                result.notes.append(f"cell {number} skipped: {cause}")
        follow(parsed, result)
        result.is_checked = True
    except reading.Unreadable as cause:
        result.error = str(cause)
    except Exception as error:  # A traceback would hide the other files, and its exit status would mean "findings".
        result.error = f"the checker failed on it, which is a bug in nbsafe: {error!r}"
    return result


def _expanded(paths: Iterable[str]) -> Iterator[str]:
    """Expand wildcards such as `*.ipynb`, which Windows shells leave to the program."""
    for path in paths:
        matches = [] if os.path.lexists(path) else sorted(glob.glob(path))
        yield from matches or [path]


def _notebooks_in(folder: str, results: list[Result]) -> list[str]:
    def cannot_list(error: OSError) -> None:
        results.append(Result(str(error.filename), error=f"cannot list this folder: {error.strerror}"))

    found = []
    for parent, folders, files in os.walk(folder, onerror=cannot_list):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        # Hidden files include the `._name.ipynb` that macOS leaves in archives.
        names = [name for name in sorted(files) if name.lower().endswith(".ipynb") and not name.startswith(".")]
        found += [os.path.normpath(os.path.join(parent, name)) for name in names]
    if not found:
        results.append(Result(folder, notes=["no notebooks in this folder"]))
    return found
