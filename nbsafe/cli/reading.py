"""A notebook file to the text of its code cells."""

from __future__ import annotations

import json
import os
import stat
import warnings
from dataclasses import dataclass
from typing import Any

MAX_MEGABYTES = 100
_CELL_TYPES = ("code", "markdown", "raw", "heading", "html")
_PYTHON_NAMES = ("python", "ipython", "pypy")


class Unreadable(Exception):
    """The message is the cause, in one line."""


@dataclass(frozen=True)
class SavedNotebook:
    language: str
    # By position among all the cells, from 1.
    code_cells: dict[int, str]

    @property
    def is_python(self) -> bool:
        return self.language.lower().startswith(_PYTHON_NAMES)


def read(file: str) -> SavedNotebook:
    document = _decode(_bytes_of(file))
    if not isinstance(document, dict) or "nbformat" not in document:
        raise Unreadable('not a notebook: it is JSON, but has no "nbformat" field')
    if (version := str(document["nbformat"]).removesuffix(".0")) not in ("3", "4"):
        raise Unreadable(f"notebook format {version[:20]} is not supported, only 3 and 4")
    try:
        cells = _cells_of(document, int(version))
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise Unreadable(f"not a notebook: its cells are missing or not laid out as in format {version}") from error
    code = {number: cell.source for number, cell in enumerate(cells, 1) if cell.cell_type == "code"}
    return SavedNotebook(_language_of(document), code)


def _bytes_of(file: str) -> bytes:
    try:
        status = os.stat(file)
        if not stat.S_ISREG(status.st_mode):
            raise Unreadable("not a regular file")
        if status.st_size > MAX_MEGABYTES * 10**6:
            raise Unreadable(f"larger than the limit of {MAX_MEGABYTES} MB; clear its outputs")
        with open(file, "rb") as stream:
            return stream.read()
    except OSError as error:
        raise Unreadable(f"cannot be read: {error.strerror}") from error


def _decode(data: bytes) -> object:
    try:
        # Given bytes, json finds a byte-order mark and UTF-16 by itself.
        return json.loads(data, strict=False)
    except UnicodeDecodeError as error:
        raise Unreadable(f"not a notebook: byte {error.start} is not UTF-8 text") from error
    except json.JSONDecodeError as error:
        cause = _known_cause(data) or f"it is not valid JSON at line {error.lineno}, column {error.colno}"
        raise Unreadable(f"not a notebook: {cause}") from error
    except (RecursionError, ValueError) as error:
        raise Unreadable("not a notebook: its JSON is nested too deeply or holds a huge number") from error


def _known_cause(data: bytes) -> str:
    start = data.lstrip()[:40].lower()
    if not start:
        return "the file is empty"
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; run git lfs pull"
    if start.startswith((b"<!doctype html", b"<html")):
        return "it is a web page; download the raw file"
    return "it has merge conflict markers" if b"\n<<<<<<< " in data else ""


def _cells_of(document: dict[str, Any], version: int) -> list[Any]:
    """nbformat gets the sources alone, so that another tool's odd outputs or metadata cannot stop it."""
    import nbformat  # Slow to import, and `--help` has no need of it.

    bare: dict[str, Any] = {"nbformat": version, "nbformat_minor": 0, "metadata": {}}
    if version == 3:
        bare["worksheets"] = [{"metadata": {}, "cells": _bare(s["cells"], "input")} for s in document["worksheets"]]
    else:
        bare["cells"] = _bare(document["cells"], "source")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cells = list(nbformat.convert(nbformat.versions[version].to_notebook_json(bare), 4).cells)
    if not all(isinstance(cell.source, str) for cell in cells):
        raise TypeError("a cell's source is not text")
    return cells


def _bare(cells: list[dict[str, Any]], source_key: str) -> list[dict[str, Any]]:
    if odd := [cell["cell_type"] for cell in cells if cell["cell_type"] not in _CELL_TYPES]:
        raise Unreadable(f"a cell has the unknown type {str(odd[0])[:40]!r}")
    code = {"cell_type": "code", "outputs": [], "language": "python"}
    return [
        {"metadata": {}, source_key: cell.get(source_key) or "", **code}
        if cell["cell_type"] == "code"
        else {"metadata": {}, "source": "", "cell_type": "raw"}
        for cell in cells
    ]


def _language_of(document: dict[str, Any]) -> str:
    for keys in (
        ("metadata", "kernelspec", "language"),
        ("metadata", "language_info", "name"),
        ("metadata", "language"),
    ):
        found: Any = document
        for key in keys:
            found = found.get(key) if isinstance(found, dict) else None
        if isinstance(found, str) and found.strip():
            return found.strip()
    return "python"
