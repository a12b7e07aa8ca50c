"""Compressed files and archives. Each wraps a file, which is reopened as any other."""

from __future__ import annotations

import importlib
from typing import Any

from nbsafe.base.introspect import instance_dict, short_name
from nbsafe.handles.files import describe
from nbsafe.handles.reopening import Reopener, Reopening, closed, refuse, writable


def _compressed(module: str, inner: str) -> Reopener:
    def plan(file: Any) -> Reopening:
        if file.closed:
            return closed()
        what = describe(file, f"{module} file")
        if not file.readable():
            raise writable(what or f"{module} file", 'mode "rb" or "rt"')
        options = file._buffer.raw._decomp_args if module == "lzma" else {}
        return Reopening(what, lambda: (_open_compressed, (module, vars(file)[inner], options, file.tell())))

    return plan


def _open_compressed(module: str, inner: Any, options: dict[str, Any], position: int) -> Any:
    inner.seek(0)
    file = importlib.import_module(module).open(inner, "rb", **options)
    file.seek(position)
    return file


def _plan_zip(archive: Any) -> Reopening:
    # Its index is sent along, which spares each worker reading it again.
    what = describe(archive, "zip archive")
    if archive.fp is not None and archive.mode != "r":
        raise writable(what or "zip archive", 'mode "r"')
    return Reopening(what, None)


def _plan_tar(archive: Any) -> Reopening:
    if archive.closed:
        return closed(archive.name)
    what = describe(archive, "tar archive")
    if archive.mode != "r":
        raise writable(what or "tar archive", 'mode "r"')
    if short_name(archive.fileobj) == "_Stream":
        raise refuse(
            what or "tar archive",
            'It was opened as a stream (a mode with "|"), which can be read only once.',
            'Open it with mode "r", or open it inside the dataset\'s __iter__.',
        )
    return Reopening(what, None)


def _plan_npz(archive: Any) -> Reopening:
    if instance_dict(archive).get("zip") is None:
        return closed()
    # `f` is a weak proxy to the archive itself.
    attributes = {name: value for name, value in vars(archive).items() if name != "f"}
    return Reopening(
        describe(archive, "npz archive"), lambda: (_open_npz, (type(archive), type(archive.f), attributes))
    )


def _open_npz(cls: Any, by_attribute: Any, attributes: dict[str, Any]) -> Any:
    archive = cls.__new__(cls)
    vars(archive).update(attributes, f=by_attribute(archive))
    return archive


def _plan_zip_member(member: Any) -> Reopening:
    if member.closed:
        return closed(member.name)
    source = member._fileobj
    archive = source._close.__self__
    what = describe(archive, f"{member.name} in the zip archive")
    if archive.namelist().count(member.name) > 1:
        raise refuse(what, "The archive has several members of that name.", "Open it inside __getitem__.")
    return Reopening(what, lambda: (_open_zip_member, (archive, member.name, member._pwd, member.tell())))


def _open_zip_member(archive: Any, name: str, password: bytes | None, position: int) -> Any:
    member = archive.open(name, pwd=password)
    member.seek(position)
    return member


REOPENERS: dict[str, Reopener] = {
    "gzip.GzipFile": _compressed("gzip", "fileobj"),
    "bz2.BZ2File": _compressed("bz2", "_fp"),
    "lzma.LZMAFile": _compressed("lzma", "_fp"),
    "zipfile.ZipFile": _plan_zip,
    "zipfile.ZipExtFile": _plan_zip_member,
    "tarfile.TarFile": _plan_tar,
    "numpy.lib.npyio.NpzFile": _plan_npz,
    "numpy.lib._npyio_impl.NpzFile": _plan_npz,
}
