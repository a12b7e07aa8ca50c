"""netCDF4 datasets, groups, variables and dimensions, with their mask and scale settings."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from nbsafe.base.introspect import instance_dict
from nbsafe.base.reductions import blank, set_attributes
from nbsafe.handles import descriptors
from nbsafe.handles.descriptors import Located
from nbsafe.handles.reopening import Reopener, Reopening, closed, refuse, reopen_with, writable

_SETTERS = {
    "mask": "set_auto_mask",
    "scale": "set_auto_scale",
    "always_mask": "set_always_mask",
    "chartostring": "set_auto_chartostring",
}


def _root(group: Any) -> Any:
    while group.parent is not None:
        group = group.parent
    return group


def _variables(group: Any) -> Iterator[Any]:
    # An MFDataset puts its joined variables into the table of its first file.
    yield from (instance_dict(variable).get("_mastervar", variable) for variable in group.variables.values())
    for inner in group.groups.values():
        yield from _variables(inner)


def _source(root: Any, kind: str) -> tuple[str, Located | str]:
    """Return a dataset's description, and its file or URL. Refuse one that is writable or in memory."""
    path = root.filepath()
    what = f"netCDF4 {kind} {descriptors.shown(path)}"
    if "://" in path:
        return what, path
    located, is_writable = descriptors.locate_named(path, what)
    if is_writable:
        raise writable(what, 'netCDF4.Dataset(path, "r")')
    if os.path.normcase(located.path) not in {name for _, name in descriptors.open_files()}:
        raise refuse(
            what, "It is held in memory, and may differ from the file.", "Open it without diskless= or memory=."
        )
    return what, located


def _plan_dataset(root: Any) -> Reopening:
    if not root.isopen():
        return closed()
    what, source = _source(root, "file")
    return Reopening(
        what, lambda: (_open, (source, [[getattr(v, name) for name in _SETTERS] for v in _variables(root)]))
    )


def _open(source: Located | str, settings: list[list[bool]]) -> Any:
    import netCDF4

    path = source.verified() if isinstance(source, Located) else source
    if sys.platform == "win32" and isinstance(source, Located) and not path.isascii():
        # There netCDF cannot read such a folder's name, which a notebook that is inside it never notices.
        with contextlib.chdir(os.path.dirname(path)):
            root = netCDF4.Dataset(os.path.basename(path))
    else:
        root = netCDF4.Dataset(path)
    for variable, values in zip(_variables(root), settings, strict=True):
        for setter, value in zip(_SETTERS.values(), values, strict=True):
            getattr(variable, setter)(value)
    return root


def _part(kind: str, table: str) -> Reopener:
    def plan(part: Any) -> Reopening:
        group = part.parent if kind == "group" else part.group()
        try:
            root = _root(group)
            if not root.isopen():
                return closed()
        except ReferenceError:  # opened with keepweakref=True, and collected since
            return closed()
        # keepweakref=True leaves a proxy here, and a bound method knows the dataset behind it.
        return reopen_with(_source(root, f"{kind} in")[0], _look_up, group.isopen.__self__, table, part.name)

    return plan


def _look_up(group: Any, table: str, name: str) -> Any:
    return getattr(group, table)[name]


def _plan_many_files(dataset: Any) -> Reopening:
    """Say how to open an MFDataset again.

    It is plain Python around one dataset a file. Its attribute hooks go to netCDF, so its `__dict__` is used directly.
    """
    attributes = instance_dict(dataset)
    if not all(part.isopen() for part in attributes["_cdf"]):
        return closed()
    names = [_source(part, "files, from")[0] for part in attributes["_cdf"]]
    return Reopening(names[0], _plan_wrapper(dataset).reduce)


def _plan_wrapper(wrapper: Any) -> Reopening:
    return Reopening("", lambda: (blank, (type(wrapper),), dict(instance_dict(wrapper)), None, None, set_attributes))


def _plan_joined_variable(variable: Any) -> Reopening:
    planned = _plan_many_files(instance_dict(variable)["_dset"])
    if not planned.what:  # It is closed.
        return planned
    return Reopening(planned.what.replace("files,", "variable in files,"), _plan_wrapper(variable).reduce)


REOPENERS: dict[str, Reopener] = {
    "netCDF4._netCDF4.Dataset": _plan_dataset,
    "netCDF4._netCDF4.Group": _part("group", "groups"),
    "netCDF4._netCDF4.Variable": _part("variable", "variables"),
    "netCDF4._netCDF4.Dimension": _part("dimension", "dimensions"),
    "netCDF4._netCDF4.MFDataset": _plan_many_files,
    "netCDF4._netCDF4._Variable": _plan_joined_variable,
}
