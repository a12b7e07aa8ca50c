"""h5py files, groups and datasets."""

from __future__ import annotations

import sys
from typing import Any

from nbsafe.handles import descriptors
from nbsafe.handles.descriptors import Located
from nbsafe.handles.reopening import Reopener, Reopening, closed, refuse, reopen_with, writable


def _plan(item: Any) -> Reopening:
    if not item.id.valid:
        return closed(is_true=False)
    h5py, file = sys.modules["h5py"], item.file
    kind = "file" if isinstance(item, h5py.File) else f"{type(item).__name__.lower()} in"
    what = f"h5py {kind} {descriptors.shown(file.filename)}"
    if file.mode != "r":
        # HDF5 locks such a file, and a reader that ignores the lock gets stale data.
        raise writable(what, 'h5py.File(path, "r")')
    if file.driver == "fileobj" or item.name is None:
        raise refuse(what, "It was not opened by a path, so a worker cannot find it.", 'Use h5py.File(path, "r").')
    options = {"swmr": file.swmr_mode, "driver": None if file.driver in ("sec2", "windows") else file.driver}
    access = file.id.get_access_plist()
    _, options["rdcc_nslots"], options["rdcc_nbytes"], options["rdcc_w0"] = access.get_cache()
    if hasattr(access, "get_file_locking") and not access.get_file_locking()[0]:
        options["locking"] = False
    if options["driver"] is None:
        located = descriptors.locate(file.id.get_vfd_handle(), what)
    else:
        located, _ = descriptors.locate_named(file.filename, what)
    if isinstance(item, h5py.File):
        return reopen_with(what, _open, located, options)
    return reopen_with(what, _open_item, located, options, item.name)


def _open(located: Located, options: dict[str, Any]) -> Any:
    import h5py

    return h5py.File(located.verified(), "r", **options)


def _open_item(located: Located, options: dict[str, Any], name: str) -> Any:
    return _open(located, options)[name]


REOPENERS: dict[str, Reopener] = {"h5py._hl.base.HLObject": _plan}
