"""rasterio readers."""

from __future__ import annotations

from typing import Any

from nbsafe.handles import descriptors
from nbsafe.handles.descriptors import Located
from nbsafe.handles.reopening import Reopener, Reopening, closed, refuse, reopen_with, writable


def _plan(reader: Any) -> Reopening:
    if reader.closed:
        return closed(reader.name)
    what = f"rasterio dataset {descriptors.shown(reader.name)}"
    if reader.mode != "r":
        raise writable(what, "rasterio.open(path)")
    if type(reader).__name__ == "WarpedVRT" or reader.name.startswith(("/vsimem/", "/vsiriopener")):
        raise refuse(
            what,
            "It exists only in this process's memory.",
            "Write it to a file and open that, or make it inside __getitem__.",
        )
    # Addresses such as s3://, zip:// and NETCDF:file:layer are GDAL's to resolve.
    is_address = reader.name.startswith("/vsi") or ":" in reader.name[2:]
    source = reader.name if is_address else descriptors.locate_named(reader.name, what)[0]
    return reopen_with(what, _open, source, reader.driver, dict(reader.options))


def _open(source: Located | str, driver: str, options: dict[str, Any]) -> Any:
    import rasterio

    return rasterio.open(source.verified() if isinstance(source, Located) else source, driver=driver, **options)


REOPENERS: dict[str, Reopener] = {"rasterio._base.DatasetBase": _plan}
