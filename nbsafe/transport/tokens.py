"""Names for the notebook's functions and classes that stay right when a cell is run again.

A definition gets a token in the process that sends it, and the receiver files its copy under the same
token. When the copy comes back in a batch, the token alone leads to the original.
"""

from __future__ import annotations

import itertools
import os
import weakref
from typing import Any

from nbsafe.base import introspect
from nbsafe.base.findings import NbSafeError

Token = tuple[int, int]

_numbers = itertools.count()
_by_token: weakref.WeakValueDictionary[Token, Any] = weakref.WeakValueDictionary()
# By id, since hashing a class runs its metaclass's code.
_by_id: dict[int, Token] = {}


def known(definition: object) -> Token | None:
    token = _by_id.get(id(definition))
    return token if token is not None and _by_token.get(token) is definition else None


def token_for(definition: object) -> Token:
    token = known(definition)
    if token is None:
        token = os.getpid(), next(_numbers)
        remember(token, definition)
    return token


def remember(token: Token, definition: Any) -> Any:
    if id(definition) not in _by_id:
        introspect.forget_with(definition, _by_id)
    _by_token[token], _by_id[id(definition)] = definition, token
    return definition


def find(token: Token) -> Any:
    return _by_token.get(token)


def is_ours(token: Token) -> bool:
    return token[0] == os.getpid()


def home(token: Token, name: str) -> Any:
    found = find(token)
    if found is None:
        raise NbSafeError(f"A worker sent back a {name}, but that definition no longer exists in the notebook.")
    return found


def forget_all() -> None:
    _by_token.clear()
