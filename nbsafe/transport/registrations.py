"""What the notebook has entered where no snapshot looks: in `sys.modules`, in a function's defaults, and the like.

The cells' text only says where to look. What is sent is the value that stands there now.
"""

from __future__ import annotations

import ast
import itertools
import re
import signal
import sys
from collections.abc import Iterator
from typing import Any

from nbsafe.base import introspect, modules, origins, receiver
from nbsafe.base.introspect import MISSING, is_function
from nbsafe.base.origins import notebook
from nbsafe.base.reductions import Call, Dispensable
from nbsafe.graph import edges
from nbsafe.state import places
from nbsafe.syntax import bindings
from nbsafe.syntax.scopes import Scope

_DEFAULTS = "__defaults__", "__kwdefaults__"
_QUOTED_NAME = re.compile(r"""["']([\w.]+)["']""")


def entries(words: set[str], left_out: set[str], *, is_for_a_loader: bool) -> list[Dispensable]:
    """Return what makes each entry in a worker. One that cannot be sent comes back in `left_out`, by its label.

    `words` are the names in the code that workers run.
    """
    return [Dispensable(label, call) for label, call in _all_entries(words, is_for_a_loader) if label not in left_out]


def _all_entries(words: set[str], is_for_a_loader: bool) -> Iterator[tuple[str, Call]]:
    # An old library may import a module that has been renamed, and a cell then gives the new one the old name too.
    quoted = (name for cell in notebook.cells if "modules" in cell.source for name in _QUOTED_NAME.findall(cell.source))
    replaced = itertools.filterfalse(_has_parts, origins.replaced_modules())
    for name in sorted((sys.modules.keys() & {*quoted, *replaced}) - {"__main__", *notebook.sidecar_modules}):
        module: object = sys.modules[name]
        if introspect.module_name(module) == "unittest.mock" and name not in words:
            module = Call(sys.modules["unittest.mock"].MagicMock)  # The notebook's has a record of every call.
        if not modules.has_its_spec(name):
            yield f"sys.modules[{name!r}]", Call(_enter_module, name, module)
    # A pool's worker may have no use for torch, which takes seconds to import.
    if is_for_a_loader and any("safe_globals" in cell.source for cell in notebook.cells):
        for number, allowed in enumerate(sys.modules["torch"].serialization.get_safe_globals()):
            yield f"safe global {number}", Call(_allow_in_torch_load, allowed)
    for statement in bindings.naming("defaults__"):
        for part in (part for part in statement.parts if isinstance(part, ast.Attribute) and part.attr in _DEFAULTS):
            function = Scope(part, notebook.namespace).value(part.value)
            if is_function(function) and not origins.is_users_code(function):
                yield ast.unparse(part), Call(_set_defaults, function, part.attr, getattr(function, part.attr))
    # A worker needs the other signals for itself.
    if sys.platform != "win32" and edges.holds(handler := signal.getsignal(signal.SIGALRM), origins.is_users_code, 2):
        yield "the handler of SIGALRM", Call(signal.signal, signal.SIGALRM, handler)


def _has_parts(package: str) -> bool:
    """Whether it has submodules. They could not be imported through its copy, so a worker refuses to import it."""
    return any(name.startswith(f"{package}.") for name in list(sys.modules))


def _enter_module(name: str, module: Any) -> None:
    receiver.current.patches.on_undo(places.write, sys.modules, places.Item(name), sys.modules.get(name, MISSING))
    sys.modules[name] = module


def _set_defaults(function: Any, name: str, defaults: object) -> None:
    receiver.current.patches.on_undo(setattr, function, name, getattr(function, name))
    setattr(function, name, defaults)


def _allow_in_torch_load(allowed: Any) -> None:
    from torch import serialization

    if allowed not in serialization.get_safe_globals():
        (context := serialization.safe_globals([allowed])).__enter__()
        receiver.current.patches.on_undo(context.__exit__, None, None, None)
