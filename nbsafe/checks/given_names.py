"""The names that a loader's dataset and its sampler's lists had when it was built, to notice one that is given
to another object.
"""

from __future__ import annotations

import ast
from typing import Any

from nbsafe.base import introspect
from nbsafe.base.introspect import instance_dict, is_a, is_array, is_tensor
from nbsafe.base.origins import notebook
from nbsafe.syntax import bindings
from nbsafe.syntax.statements import bound_names

_DEEPEST, _MOST_ATTRIBUTES = 3, 50
# By a loader's id: the names, with their paths from the loader.
_names: dict[int, dict[str, str]] = {}
# The id of each name's value when a loader last had it.
_values: dict[str, int] = {}


def watch(loader: object) -> None:
    """Note the names that the dataset and the sampler's lists have now."""
    held = {id(value): path for path, value in lists_of(loader).items()}
    held[id(instance_dict(loader).get("dataset"))] = ".dataset"
    names = {name: held[id(value)] for name, value in list(notebook.namespace.items()) if id(value) in held}
    names = {name: path for name, path in names.items() if not name.startswith("_") and not _is_a_loops(name)}
    if id(loader) not in _names:
        introspect.forget_with(loader, _names)
    for key, others in list(_names.items()):
        for name in names.keys() & others.keys():
            # A name whose new value goes to another loader was reused on purpose. Two loaders may share one value.
            if key != id(loader) and _values.get(name) != id(notebook.namespace[name]):
                del others[name]
    _values.update({name: id(notebook.namespace[name]) for name in names})
    _names[id(loader)] = _names.get(id(loader), {}) | names


def forget(loader: object) -> None:
    _names.get(id(loader), {}).clear()


def of(loader: object) -> dict[str, str]:
    return dict(_names.get(id(loader), {}))


def is_list(value: object) -> bool:
    return is_a(value, (list, tuple, range)) or is_array(value) or is_tensor(value)


def lists_of(loader: object) -> dict[str, Any]:
    options = instance_dict(loader)
    found, seen = {}, {id(options.get("dataset"))}
    waiting = [(f".{name}", options.get(name)) for name in ("sampler", "batch_sampler")]
    for path, value in waiting:
        if id(value) in seen:
            continue
        seen.add(id(value))
        if is_list(value):
            found[path] = value
        elif (
            path.count(".") < _DEEPEST
            and not introspect.is_definition(value)
            and len(instance_dict(value)) < _MOST_ATTRIBUTES
        ):
            waiting += [(f"{path}.{name}", inner) for name, inner in instance_dict(value).items()]
    return found


def _is_a_loops(name: str) -> bool:
    """Whether a name is a loop's variable."""
    loops = (node for cell in notebook.cells[-1:] if name in cell.source for node in ast.walk(cell.tree))
    is_running = any(isinstance(node, ast.For) and name in bound_names(node.target) for node in loops)
    return is_running or any(made.is_temporary(name) for made in bindings.made_by(name)[:1])
