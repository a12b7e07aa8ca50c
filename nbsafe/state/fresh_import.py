"""The fresh state of packages that were imported before nbsafe could see it, learnt from a new interpreter.

Objects of two processes cannot be compared by identity, so each side outlines what it has: a scalar by its
value, code by its name and line, anything else by its type. Where the outlines differ, the snapshot's copy is
spoilt on purpose, so that from then on the entry counts as changed, as if nbsafe had seen it happen.
"""

from __future__ import annotations

import ast
import collections
import contextlib
import enum
import importlib
import os
import pickle
import subprocess
import sys
import tempfile
import types
import zlib
from pathlib import Path
from typing import Any

from nbsafe.base import compat, introspect, origins
from nbsafe.base.introspect import MISSING, is_function
from nbsafe.graph import edges, kinds
from nbsafe.state import own_modules, places
from nbsafe.state.holders import Holder
from nbsafe.state.places import Place
from nbsafe.state.snapshot import Snapshot

_SECONDS = 180
_SMALLEST_ADDRESS, _LONGEST_SPELLED = 1 << 32, 100
_UNKNOWN = object()
_BOOT = (
    "import pickle, sys; sys.path[:], question = pickle.load(sys.stdin.buffer); "
    "from nbsafe.state.fresh_import import answer; answer(sys.argv[1], *pickle.loads(question))"
)


def find_users_code(snapshot: Snapshot) -> None:
    """Mark the notebook's code in a snapshot as a change. No fresh import holds it, so that needs no interpreter."""
    originals = {}
    for holder in (holder for holder in snapshot.holders if type(holder.original) is dict):
        keys = [k for k, v in holder.original.items() if origins.is_notebook_code(v) or origins.is_notebook_code(k)]
        if keys:
            originals[holder] = holder.original | dict.fromkeys(keys, _UNKNOWN)
    snapshot.correct(originals)


def compare(snapshots: list[Snapshot]) -> None:
    """Mark as changed whatever a new interpreter has otherwise.

    Raises `subprocess.SubprocessError` or OSError if it gives no answer.
    """
    asked = [
        (s, holder)
        for s in snapshots
        for holder in s.holders
        if edges.is_plain([getattr(step, "key", step) for step in holder.place.steps])
    ]
    imported = [holder.place.module for _, holder in asked if not holder.place.steps]
    outlines = [(holder.place, holder.has_items, _checksum(_outline(holder.original))) for _, holder in asked]
    question = own_modules.Finder(own_modules.libraries_off_the_path(imported)), imported, outlines
    path = [*(entry for entry in sys.path if isinstance(entry, str)), str(Path(__file__).parents[2])]
    with tempfile.TemporaryDirectory(prefix="nbsafe-") as folder, compat.without_debugger():
        reply = Path(folder, "reply")
        subprocess.run(
            [sys.executable, "-P", "-c", _BOOT, str(reply)],
            input=pickle.dumps((path, pickle.dumps(question))),
            capture_output=True,
            timeout=_SECONDS,
            check=True,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        differing: dict[int, Any] = pickle.loads(reply.read_bytes())
    originals: dict[Snapshot, dict[Holder, Any]] = {snapshot: {} for snapshot in snapshots}
    for position, fresh in differing.items():
        snapshot, holder = asked[position]
        if fresh is None and holder.place.steps:
            originals[snapshot][holder] = None
        elif type(fresh) is type(_outline(holder.original)):
            originals[snapshot][holder] = _as_it_was(holder.original, fresh)
    for snapshot in snapshots:
        snapshot.correct(originals[snapshot])


def answer(reply: str, finder: own_modules.Finder, imported: list[str], holders: list[tuple[Place, bool, int]]) -> None:
    """Write the outline of each holder that differs, or None for one that is not there.

    The new interpreter runs this.
    """
    # It stops a library that would import one of the user's modules.
    sys.meta_path.insert(0, finder)
    # The kernel's order is that in which imports ended, and a package has to begin before its parts.
    for name in sorted(imported, key=lambda name: "." in name):
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    differing: dict[int, Any] = {}
    for position, (place, has_items, checksum) in enumerate(holders):
        with contextlib.suppress(Exception):
            if (obj := place.value()) is not MISSING:
                outline = _outline(places.copy_of(obj if has_items else places.entries_of(obj)))
                if _checksum(outline) != checksum:
                    differing[position] = outline
            elif place.module in sys.modules:
                differing[position] = None
    Path(reply).write_bytes(pickle.dumps(differing))
    os._exit(0)


def _token(value: Any) -> str:
    """Return a text that is the same for a value and its twin in another process."""
    # An address or an id differs in every process, and would crash another. A large power of two is a size.
    if type(value) is int and value >= _SMALLEST_ADDRESS and value % 8 == 0 and value.bit_count() > 1:
        return "an address"
    if introspect.is_scalar(value):
        return repr(value)
    if introspect.is_exactly(value, tuple, frozenset) and len(value) < _LONGEST_SPELLED:
        return str(sorted(map(_token, value)) if type(value) is frozenset else list(map(_token, value)))
    if is_function(value):
        return f"{value.__module__}.{value.__code__.co_qualname}:{value.__code__.co_firstlineno}"
    if type(value) is types.BuiltinFunctionType:
        return value.__qualname__
    is_spelled = kinds.is_a_value(value) or introspect.is_a(value, enum.Enum)
    return repr(value) if is_spelled else f"{introspect.module_name(value)}.{introspect.qualified_name(value)}"


def _outline(contents: Any) -> Any:
    if type(contents) is dict:
        return {_token(key): _token(value) for key, value in contents.items()}
    return list(map(_token, contents)) if type(contents) is list else contents.tobytes()


def _checksum(outline: Any) -> int:
    return zlib.crc32(ascii(outline).encode())


def _as_it_was(held: Any, fresh: Any) -> Any:
    """Return a holder's contents, less what a fresh import lacks and with a mark for what it has otherwise."""
    if type(fresh) is bytes:
        return held[:0].copy() if held.ndim else held + 1
    if type(fresh) is list:
        left, kept = collections.Counter(fresh), []
        for item in held:
            left[token := _token(item)] -= 1
            if left[token] >= 0:
                kept.append(item)
        # A list may be in another order only because it was made from a set.
        return [*kept, _UNKNOWN] if any(count > 0 for count in left.values()) else kept
    tokens = {key: _token(key) for key in held}
    original = {
        key: value if fresh[tokens[key]] == _token(value) else _UNKNOWN
        for key, value in held.items()
        if tokens[key] in fresh
    }
    gone = fresh.keys() - set(tokens.values())
    return original | {ast.literal_eval(token): _UNKNOWN for token in gone if token.startswith(("'", '"'))}
