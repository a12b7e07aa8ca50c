"""Keep a worker's copy from running its `__del__`, which may delete or overwrite what the original still uses.

A forked worker never runs it either. An instance that the worker makes for itself does.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from nbsafe import introspect, origins
from nbsafe.introspect import class_attribute
from nbsafe.reductions import Reduction

_CHANGES_FILES = re.compile(r"rmtree|unlink|remove|rename|write|dump|commit|sync")
# The ids of the copies that are alive in this process.
_copies: set[int] = set()


def may_do_harm(cls: type) -> bool:
    """Whether a class has a `__del__` of the user's, or one that seems to change files.

    Most of a library's only close what the copy has opened, which a warm worker needs them to do.
    """
    finalizer = class_attribute(cls, "__del__")
    functions = introspect.functions_in(finalizer)
    for function in functions:
        words = {*function.__code__.co_names, *function.__code__.co_varnames}
        if any(map(_CHANGES_FILES.search, words)):
            return True
        methods = {method for word in words for method in introspect.functions_in(class_attribute(cls, word))}
        functions += methods.difference(functions)
    return origins.is_users_code(finalizer)


def without_finalizer(reduced: Reduction) -> Reduction:
    """Change a reduction so that its copy is never finalized, even if the rest of the pickle fails to load."""
    return _make, reduced[:2], *reduced[2:]


def _make(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    copy = function(*arguments)
    _copies.add(id(copy))
    stock = class_attribute(type(copy), "__del__")

    def finalize(obj: object) -> None:
        if id(obj) in _copies:
            _copies.remove(id(obj))
        else:
            stock(obj)

    if getattr(stock, "__code__", None) not in (None, finalize.__code__):
        type.__setattr__(type(copy), "__del__", finalize)
    return copy
