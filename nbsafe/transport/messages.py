"""Notebook code in messages between running processes: a pool's tasks, and batches and results coming back."""

from __future__ import annotations

import functools
import io
import pickle
import zlib
from typing import Any

from nbsafe.base import introspect, origins, receiver
from nbsafe.base.reductions import Reduction
from nbsafe.sidecar import registry
from nbsafe.transport import finalizers, initializers, instances, packing, references, tokens
from nbsafe.transport.pickler import Options, Pickler, Unpickler

# The checksum of the bytes that last brought each definition here, and what they gave.
_loaded: dict[tokens.Token, tuple[int, Any]] = {}


def needs_help(obj: object) -> bool:
    """Whether stock pickle would fail on this object, or name something that the other side does not have."""
    if is_from_a_cell(obj):
        return True
    if not introspect.is_definition(obj):
        return False
    imports = references.Imports()
    return imports.lacks_class(obj) if isinstance(obj, type) else not imports.has(obj)


def is_from_a_cell(obj: object) -> bool:
    """Whether it is notebook code, a wrapper of such code, or a definition that has come here by value."""
    if not introspect.is_definition(obj):
        wrapped = introspect.instance_dict(obj).get("__wrapped__") if callable(obj) else None
        return origins.is_notebook_code(wrapped) and not origins.is_notebook_code(type(obj))
    return bool(origins.is_notebook_code(obj) or registry.owner_of(obj) or tokens.known(obj))


def reduce_instance(pickler: Any, obj: object) -> Any:
    """Reduce an instance of the user's class, if pickle would rebuild it wrongly."""
    cls = type(obj)
    if introspect.is_a(obj, type) or cls in getattr(pickler, "dispatch_table", ()) or instances.is_ordinary(cls):
        return NotImplemented
    return instances.reduce(obj, pickle.DEFAULT_PROTOCOL)


def reduce_for_child(definition: object) -> Reduction:
    """Reduce a definition by value, with the globals as they are now. Raises `packing.Blocked`."""
    options = Options(has_segment=False, with_stamps=True)
    pickler = packing.pack({getattr(definition, "__name__", ""): definition}, options, with_state=False).pickler
    return _load, (tokens.token_for(definition), pickler.output.getvalue())


def reduce_from_child(definition: object, *, only_to_parent: bool) -> Reduction:
    """Reduce a definition to its token where that is enough, and never with globals: the receiver's are true."""
    token = tokens.token_for(definition)
    if only_to_parent and not tokens.is_ours(token):
        return tokens.home, (token, introspect.short_name(definition))
    pickler = Pickler(Options(has_segment=False, with_globals=False, tokens_suffice=only_to_parent)).write(definition)
    if pickler.refused:
        raise pickle.PicklingError(str(pickler.refused[0][1]))
    return _find_or_load, (token, pickler.output.getvalue())


def _find_or_load(token: tokens.Token, body: bytes) -> Any:
    found = tokens.find(token)
    if found is None:
        found = pickle.loads(body)
        receiver.finish_loading()
    return found


def _load(token: tokens.Token, body: bytes) -> Any:
    if tokens.is_ours(token) and (original := tokens.find(token)) is not None:
        return original
    initializers.note_first_task()
    checksum = zlib.crc32(body)
    if token not in _loaded or _loaded[token][0] != checksum:
        if not _loaded:
            receiver.current.patches.on_undo(_loaded.clear)
        try:
            unpickler = Unpickler(io.BytesIO(body))
            with finalizers.disarmed():
                _loaded[token] = checksum, unpickler.load()[0]
                receiver.finish_loading()
        except Exception as error:
            # A pool's worker that fails to read a task dies with it, and the pool then waits for ever.
            return functools.partial(_fail, error)
    return _loaded[token][1]


def _fail(error: Exception, /, *args: object, **options: object) -> None:
    raise error
