"""The objects that annotations and type parameters are made of, some of which Python evaluates only when asked."""

from __future__ import annotations

import contextlib
import functools
import sys
import typing
from typing import Any

from nbsafe.base import origins
from nbsafe.base.reductions import Call, Reduction, nothing

# The classes in `typing` whose instances pickle as their names.
NAMED = ("TypeVar", "ParamSpec", "TypeVarTuple", "TypeAliasType")


def annotations_of(definition: Any) -> dict[str, Any]:
    """Return a definition's own annotations. From 3.14 that evaluates them, and an unknown name stays a reference."""
    if sys.version_info >= (3, 14):
        import annotationlib

        with contextlib.suppress(Exception):
            return annotationlib.get_annotations(definition, format=annotationlib.Format.FORWARDREF)
        return annotationlib.get_annotations(definition, format=annotationlib.Format.STRING)
    # Asking a class that has none would give it an empty dict.
    found = vars(definition).get("__annotations__") if isinstance(definition, type) else definition.__annotations__
    return dict(found) if isinstance(found, dict) else {}


def reduce_forward_reference(reference: Any) -> Reduction:
    """Reduce a reference to its text. It also holds compiled code, and the cell of its class's body."""
    text = getattr(reference, "__resolved_str__", reference.__forward_arg__)
    options = {"module": reference.__forward_module__, "is_class": reference.__forward_is_class__}
    return functools.partial(reference.__class__, text, **options), ()


def reduce_named(hint: Any) -> Reduction:
    """Reduce a type parameter or an alias that cannot be imported."""
    if type(hint).__name__ == "TypeAliasType":
        return _reduce_alias(hint)
    variances = ("covariant", "contravariant", "infer_variance")
    options: dict[str, Any] = {name: True for name in variances if getattr(hint, f"__{name}__", False)}
    constraints: tuple[Any, ...] = ()
    # A bound may name the class that is being sent, or nothing that exists. It plays no part when the code runs.
    with contextlib.suppress(NameError):
        constraints = getattr(hint, "__constraints__", ())
        if getattr(hint, "__bound__", None) is not None:
            options["bound"] = hint.__bound__
        if hasattr(hint, "has_default") and hint.has_default():
            options["default"] = hint.__default__
    options = {name: value.__name__ if origins.is_notebook_code(value) else value for name, value in options.items()}
    return functools.partial(hint.__class__, hint.__name__, *constraints, **options), ()


def _reduce_alias(alias: Any) -> Reduction:
    """Make the alias first and give it its value afterwards, since that may hold the alias itself."""
    try:
        value = alias.__value__
    except NameError:
        value = typing.Any
    stars = {"TypeVarTuple": "*", "ParamSpec": "**"}
    parameters = [stars.get(type(each).__name__, "") + each.__name__ for each in alias.__type_params__]
    box: list[Any] = []
    return _make_alias, (alias.__name__, parameters, box), Call(list.append, box, value), None, None, nothing


def _make_alias(name: str, parameters: list[str], box: list[Any]) -> Any:
    scope = {"__name__": "__main__", "_box": box}
    brackets = f"[{', '.join(parameters)}]" if parameters else ""
    exec(f"type {name}{brackets} = _box[0]", scope)
    return scope[name]
