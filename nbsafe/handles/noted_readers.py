"""Open a reader again with the arguments that `openings.py` noted."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from nbsafe.base.reductions import PER_WORKER, Call
from nbsafe.handles import descriptors, openings
from nbsafe.handles.descriptors import Located
from nbsafe.handles.reopening import refuse


def arguments_of(reader: object, kind: str) -> tuple[str, tuple[Any, ...], dict[str, Any]]:
    """Return what to call the reader, and the arguments that open it again in a worker."""
    if (opening := openings.noted.get(id(reader))) is None:
        raise refuse(
            kind,
            "It was opened before nbsafe was loaded, and does not show how.",
            f"Run the cell that opened it again. Or: {PER_WORKER}",
        )
    args, options, file = opening
    if file is None:
        return kind, args, options
    located = Located(*file)
    what = f"{kind} {descriptors.shown(located.path)}"
    if not os.path.exists(located.path) or Located.at(located.path) != located:
        raise descriptors.gone(what)
    path = Call(located.verified)
    if args:
        return what, (path, *args[1:]), options
    return what, args, options | {key: path for key in openings.PATH_OPTIONS if key in options}


def open_with(cls: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return cls(*args, **options)
