"""The walk and the fingerprint as the transport uses them: stopping at the objects that it takes whole."""

from __future__ import annotations

from collections.abc import Mapping

from nbsafe import handles
from nbsafe.base import introspect
from nbsafe.graph import fingerprint, kinds, walk
from nbsafe.graph.walk import Reach
from nbsafe.transport import obstacles


def reach_of(roots: Mapping[str, object], *, exhaustive: bool = False, follow_code: bool = True) -> Reach:
    """Return everything that a worker could reach from these objects."""
    return walk.walk(roots, _is_opaque, exhaustive=exhaustive, follow_code=follow_code)


def stamp(value: object) -> int:
    """Return one number for a value and what it holds. The globals of its code have stamps of their own."""
    return fingerprint.of_value(value, reach_of({"": value}, follow_code=False))


def _is_opaque(cls: type) -> bool:
    return (
        handles.reopener_for(cls) is not None
        or kinds.belongs_to_multiprocessing(cls)
        or obstacles.known_obstacle(cls) is not None
        or not {"torch.jit._script.ScriptModule", "logging.Logger", "logging.Handler"}.isdisjoint(kinds.lineage(cls))
        or introspect.package_name(cls) in ("logging", "IPython", "ipykernel", "numba", "nbsafe")
    )
