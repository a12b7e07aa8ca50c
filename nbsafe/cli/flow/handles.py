"""The calls that open a handle, and the parts of a handle that are handles too."""

from __future__ import annotations

import ast
import re
from dataclasses import replace

from nbsafe.cli.flow.table import Handle, Held, Rows, by_name, text_of

LOCK = "thread lock"
# The row that marks a handle as closed. Its parts share its rows, so they close with it.
CLOSED = "is closed"

# The kinds of handle, by a pattern for what is called.
_OPENERS = {
    r"open|io\.open|io\.FileIO|codecs\.open|os\.fdopen|pathlib\.Path\(\)\.open|tempfile\.\w*TemporaryFile": "file",
    r"gzip\.(open|GzipFile)": "gzip file",
    r"bz2\.(open|BZ2File)": "bz2 file",
    r"lzma\.(open|LZMAFile)": "lzma file",
    r"zipfile\.ZipFile": "zip archive",
    r"tarfile\.(open|TarFile)": "tar archive",
    r"h5py\.File": "h5py file",
    r"netCDF4\.(MF)?Dataset": "netCDF4 dataset",
    r"rasterio\.open": "rasterio dataset",
    r"lmdb\.(open|Environment)": "lmdb environment",
    r"sqlite3\.connect": "sqlite3 connection",
    r"mmap\.mmap": "memory map",
    r"threading\.R?Lock": LOCK,
}
# By a pattern for a handle's kind and the step taken from it. `file["x"]["y"]` is still in the file, while
# `file["x"][:]` is an array in memory.
_PARTS = {
    r"lmdb environment\.begin\(\)": "lmdb transaction",
    r"lmdb transaction\.cursor\(\)": "lmdb cursor",
    r"sqlite3 connection\.(cursor|execute)\(\)": "sqlite3 cursor",
    r"zip archive\.open\(\)": "zip member",
    r"h5py (file\[.*|file\.(get|create_dataset)\(\)|dataset\[text\])": "h5py dataset",
    r"netCDF4 \w+\.(variables|groups)": "netCDF4 variables",
    r"netCDF4 ((dataset|variables)\[.*|variable\[text\]|dataset\.createVariable\(\))": "netCDF4 variable",
}


def opened_by(origin: str, arguments: Rows, call: ast.AST) -> Held:
    """Give the handle that a call opens, or nothing."""
    first = text_of(arguments.get(0, []))
    if origin == "numpy.load" and first.endswith(".npz"):
        return [Handle("npz archive", node=call)]
    if origin == "lmdb environment.begin" and arguments.get("write") == [True]:
        return [Handle("lmdb transaction", node=call, how_to_read="begin(write=False)")]
    if re.fullmatch(r"(\?|.*\(\)).*\.open [rwa][bt+]{0,2}", f"{origin} {first}"):
        origin = "pathlib.Path().open"  # A mode in first place gives a path away.
    for pattern, kind in _OPENERS.items():
        if re.fullmatch(pattern, origin):
            is_temporary = origin.startswith("tempfile")
            parameters = ["mode"] if is_temporary or origin.startswith("pathlib") else ["file", "mode"]
            modes = by_name(arguments, parameters).get("mode", ["w" if is_temporary else "r"])
            # tarfile's modes name a compression after the colon, as in "r:xz".
            is_writable = all(re.match("[^:|]*[wax+]", text_of([mode])) for mode in modes)
            return [Handle(kind, node=call, how_to_read="a mode for reading" if is_writable else "")]
    return []


def part_of(owner: object, route: str) -> Held:
    """Give the part of a handle that a route such as "h5py file[text]" leads to, or nothing."""
    if isinstance(owner, Handle):
        return [replace(owner, origin=kind) for pattern, kind in _PARTS.items() if re.fullmatch(pattern, route)]
    return []
