"""A notebook file to the text of its code cells."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

MAX_MEGABYTES = 100
_CELL_TYPES = ("code", "markdown", "raw", "heading", "html")
# What a file that is not JSON often is, by a pattern for its bytes.
_MISHAPS = {
    rb"\s*\Z": "the file is empty",
    rb"version https://git-lfs": "it is a Git LFS pointer; run git lfs pull",
    rb"(?i)\s*<(!doctype )?html": "it is a web page; download the raw file",
    rb"(?s).*\n<<<<<<< ": "it has merge conflict markers",
}


class Unreadable(Exception):
    """The message is the cause, in one line."""


def read(file: str) -> tuple[str, dict[int, str]]:
    """Give a notebook's language, and its code cells by their position among all cells, from 1."""
    document = _load(Path(file))
    if not isinstance(document, dict) or "nbformat" not in document:
        raise Unreadable('not a notebook: it is JSON, but has no "nbformat" field')
    version = str(document["nbformat"]).removesuffix(".0")
    if version not in ("3", "4"):
        raise Unreadable(f"notebook format {version[:20]} is not supported, only 3 and 4")
    # Only the sources are looked at, so that another tool's odd outputs or metadata do not matter.
    code = {}
    try:
        sheets, source = (document["worksheets"], "input") if version == "3" else ([document], "source")
        for number, cell in enumerate((cell for sheet in sheets for cell in sheet["cells"]), 1):
            if cell["cell_type"] not in _CELL_TYPES:
                raise Unreadable(f"a cell has the unknown type {str(cell['cell_type'])[:40]!r}")
            if cell["cell_type"] == "code":
                code[number] = "".join(cell.get(source) or "")
    except (KeyError, TypeError) as error:
        raise Unreadable(f"not a notebook: its cells are missing or not laid out as in format {version}") from error
    match document.get("metadata"):
        case {"kernelspec": {"language": str(name)}} | {"language_info": {"name": str(name)}} | {"language": str(name)}:
            return name.strip(), code
    return "", code


def _load(path: Path) -> Any:
    try:
        if path.stat().st_size > MAX_MEGABYTES * 10**6:
            raise Unreadable(f"larger than the limit of {MAX_MEGABYTES} MB; clear its outputs")
        if not path.is_file():
            raise Unreadable("not a regular file")
        data = path.read_bytes()
        # Given bytes, json finds a byte-order mark and UTF-16 by itself.
        return json.loads(data, strict=False)
    except OSError as error:
        raise Unreadable(f"cannot be read: {error.strerror}") from error
    except UnicodeDecodeError as error:
        cause = f"byte {error.start} is not UTF-8 text"
    except json.JSONDecodeError as error:
        not_json = f"it is not valid JSON at line {error.lineno}, column {error.colno}"
        cause = next((mishap for pattern, mishap in _MISHAPS.items() if re.match(pattern, data)), not_json)
    except (RecursionError, ValueError):
        cause = "its JSON is nested too deeply or holds a huge number"
    raise Unreadable(f"not a notebook: {cause}")
