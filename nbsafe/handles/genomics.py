"""pysam's readers. Each starts at its beginning in a worker, since `fetch` does not depend on where it stands."""

from __future__ import annotations

import os
from typing import Any

from nbsafe.base.reductions import PER_WORKER, Call
from nbsafe.handles import descriptors, noted_readers
from nbsafe.handles.reopening import Reopener, Reopening, closed, refuse, reopen_with, writable

# The constructor's options that a reader shows, by the attribute that shows each.
_OPTIONS = {
    "AlignmentFile": {
        "threads": "threads",
        "index_filename": "index_filename",
        "reference_filename": "reference_filename",
    },
    "VariantFile": {"threads": "threads", "index_filename": "index_filename", "drop_samples": "drop_samples"},
    "TabixFile": {"threads": "threads", "filename_index": "index"},
    "FastaFile": {},
}


def _reopener(kind: str) -> Reopener:
    def plan(file: Any) -> Reopening:
        if file.closed:
            return closed()
        name = os.fsdecode(file.filename)
        what = f"pysam {kind} {descriptors.shown(name)}"
        if getattr(file, "is_write", False):
            raise writable(what, 'mode "r"')
        if getattr(file, "is_stream", False):
            raise refuse(what, "It reads a stream, which gives each byte to one reader.", PER_WORKER)
        source = _found(name, what)
        shown = {option: value for attribute, option in _OPTIONS[kind].items() if (value := getattr(file, attribute))}
        options = {
            option: _found(os.fsdecode(value), what) if isinstance(value, (bytes, str)) else value
            for option, value in shown.items()
        }
        if kind == "TabixFile":
            # It does not show its parser, but a row does, and a second iterator leaves the first where it is.
            apart = os.path.exists(name) or "://" in name
            row = next((row for contig in file.contigs for row in file.fetch(contig, multiple_iterators=apart)), "")
            if type(row) is not str:
                raise refuse(what, "It was opened with a parser, which it does not show.", PER_WORKER)
        if kind == "VariantFile":
            return reopen_with(what, _open_variants, type(file), source, options, list(file.header.samples))
        return reopen_with(
            what,
            noted_readers.open_with,
            type(file),
            (source,),
            options | ({"check_sq": False} if kind == "AlignmentFile" else {}),
        )

    return plan


def _found(name: str, what: str) -> object:
    """Return what loads as the file's full path, since the notebook may have left the folder where it was opened."""
    return name if "://" in name else Call(descriptors.locate_named(name, what)[0].verified)


def _open_variants(cls: Any, source: str, options: dict[str, Any], samples: list[str]) -> Any:
    file = cls(source, **options)
    if list(file.header.samples) != samples:
        file.subset_samples(samples)
    return file


REOPENERS: dict[str, Reopener] = {
    "pysam.libcalignmentfile.AlignmentFile": _reopener("AlignmentFile"),
    "pysam.libcbcf.VariantFile": _reopener("VariantFile"),
    "pysam.libctabix.TabixFile": _reopener("TabixFile"),
    "pysam.libcfaidx.FastaFile": _reopener("FastaFile"),
}
