"""The calls that open a handle, and the parts of a handle that are handles too."""

from __future__ import annotations

import re
from typing import NamedTuple

from nbsafe.cli.flow.values import UNKNOWN, Arguments, Constant, Handle, Value, options, text_of

LOCK = "thread lock"
_MODE = re.compile(r"[rwax][bt+]{0,2}")


class _Opener(NamedTuple):
    kind: str
    # Empty where nbsafe gives workers a read-only handle whatever the mode.
    how_to_read: str = ""
    mode_position: int = 1
    default_mode: str = "r"


_FILE = _Opener("file", 'mode "r" or "rb"')
_OPENERS = {
    name: opener
    for opener, names in {
        _FILE: "open io.open io.FileIO codecs.open os.fdopen",
        _FILE._replace(mode_position=0, default_mode="w"): "tempfile.TemporaryFile tempfile.NamedTemporaryFile",
        _Opener("gzip file", 'mode "rb" or "rt"'): "gzip.open gzip.GzipFile",
        _Opener("bz2 file", 'mode "rb" or "rt"'): "bz2.open bz2.BZ2File",
        _Opener("lzma file", 'mode "rb" or "rt"'): "lzma.open lzma.LZMAFile",
        _Opener("zip archive", 'mode "r"'): "zipfile.ZipFile",
        _Opener("tar archive", 'mode "r"'): "tarfile.open tarfile.TarFile",
        _Opener("h5py file", 'h5py.File(path, "r")'): "h5py.File",
        _Opener("netCDF4 dataset", 'netCDF4.Dataset(path, "r")'): "netCDF4.Dataset",
        _Opener("netCDF4 dataset"): "netCDF4.MFDataset",
        _Opener("rasterio dataset", "rasterio.open(path)"): "rasterio.open",
        _Opener("lmdb environment"): "lmdb.open lmdb.Environment",
        _Opener("sqlite3 connection"): "sqlite3.connect",
        _Opener("memory map"): "mmap.mmap",
        _Opener(LOCK): "threading.Lock threading.RLock",
    }.items()
    for name in names.split()
}
_PARTS_BY_METHOD = {
    ("lmdb environment", "begin"): "lmdb transaction",
    ("lmdb transaction", "cursor"): "lmdb cursor",
    ("sqlite3 connection", "cursor"): "sqlite3 cursor",
    ("sqlite3 connection", "execute"): "sqlite3 cursor",
    ("zip archive", "open"): "zip member",
    ("h5py file", "create_dataset"): "h5py dataset",
    ("h5py file", "get"): "h5py dataset",
    ("netCDF4 dataset", "createVariable"): "netCDF4 variable",
}
_PARTS_BY_KEY = {
    "h5py file": "h5py dataset",
    "netCDF4 dataset": "netCDF4 variable",
    "netCDF4 variables": "netCDF4 variable",
}


def opened_by(name: str, arguments: Arguments) -> Handle | None:
    if name == "numpy.load" and text_of(arguments.get(0, "file")).endswith(".npz"):
        return Handle("npz archive", arguments.place)
    return _open(_OPENERS[name], arguments) if name in _OPENERS else None


def opened_by_path(arguments: Arguments, *, is_surely_a_path: bool) -> Value:
    """For `something.open(...)`, where a mode such as "rb" gives a path away."""
    if is_surely_a_path or _MODE.fullmatch(text_of(arguments.get(0, "mode"))):
        return _open(_FILE._replace(mode_position=0), arguments)
    return UNKNOWN


def _open(opener: _Opener, arguments: Arguments) -> Handle:
    modes = options(arguments.get(opener.mode_position, "mode", Constant(opener.default_mode)))
    # tarfile's modes name a compression after the colon, as in "r:xz".
    is_writable = all(re.match(r"[^:|]*[wax+]", text_of(mode)) for mode in modes)
    return Handle(opener.kind, arguments.place, opener.how_to_read if is_writable else "")


def _part(handle: Handle, kind: str) -> Handle:
    return Handle(kind, handle.place, handle.how_to_read, handle)


def attribute_of(handle: Handle, name: str) -> Handle | None:
    is_table = handle.kind.startswith("netCDF4") and name in ("variables", "groups")
    return _part(handle, "netCDF4 variables") if is_table else None


def item_of(handle: Handle, key: Value) -> Value:
    """`file["x"]` is still in the file, and `file["x"][:]` is an array in memory."""
    if handle.kind in _PARTS_BY_KEY:
        return _part(handle, _PARTS_BY_KEY[handle.kind])
    is_in_group = handle.kind in _PARTS_BY_KEY.values() and text_of(key)
    return _part(handle, handle.kind) if is_in_group else UNKNOWN


def result_of(handle: Handle, method: str, arguments: Arguments) -> Value:
    kind = _PARTS_BY_METHOD.get((handle.kind, method))
    if method == "begin" and kind and arguments.get(2, "write") == Constant(True):
        return Handle(kind, arguments.place, "begin(write=False)", handle)
    return _part(handle, kind) if kind else UNKNOWN


def is_closed_by_with(handle: Handle) -> bool:
    return handle.kind not in ("sqlite3 connection", LOCK)
