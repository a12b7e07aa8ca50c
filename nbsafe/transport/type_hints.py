"""The objects that annotations and type parameters are made of, some of which Python evaluates only when asked."""

from __future__ import annotations

import contextlib
import functools
import sys
import typing
from typing import Any

from nbsafe import origins
from nbsafe.introspect import MISSING
from nbsafe.reductions import Reduction
from nbsafe.transport import references


def annotations_of(definition: Any) -> dict[str, Any]:
    """From 3.14 they are evaluated here. A name that does not exist stays a reference."""
    if sys.version_info >= (3, 14):
        import annotationlib

        with contextlib.suppress(Exception):
            return annotationlib.get_annotations(definition, format=annotationlib.Format.FORWARDREF)
        return annotationlib.get_annotations(definition, format=annotationlib.Format.STRING)
    return dict(definition.__annotations__)


def reduce_forward_reference(reference: Any) -> Reduction:
    """It holds compiled code and the cell of its class's body. Its text is enough."""
    text = getattr(reference, "__resolved_str__", reference.__forward_arg__)
    options = {"module": reference.__forward_module__, "is_class": reference.__forward_is_class__}
    return functools.partial(reference.__class__, text, **options), ()


def reduce_parameter(parameter: Any) -> Reduction | str:
    if references.is_importable(parameter):
        return str(parameter.__name__)
    variances = ("covariant", "contravariant", "infer_variance")
    options: dict[str, Any] = {name: True for name in variances if getattr(parameter, f"__{name}__", False)}
    constraints: tuple[Any, ...] = ()
    # A bound may name the class that is being sent, or nothing that exists. It plays no part when the code runs.
    with contextlib.suppress(NameError):
        constraints = getattr(parameter, "__constraints__", ())
        bound = getattr(parameter, "__bound__", None)
        options |= {"bound": bound.__name__ if origins.is_notebook_code(bound) else bound} if bound is not None else {}
        default = parameter.__default__ if getattr(parameter, "has_default", bool)() else MISSING
        if default is not MISSING:
            options["default"] = default.__name__ if origins.is_notebook_code(default) else default
    return functools.partial(parameter.__class__, parameter.__name__, *constraints, **options), ()


def reduce_alias(alias: Any) -> Reduction | str:
    """A `type` statement's value may hold the alias itself, so the alias is made first and given its value
    afterwards.
    """
    if references.is_importable(alias):
        return str(alias.__name__)
    try:
        value = alias.__value__
    except NameError:
        value = typing.Any
    stars = {"TypeVarTuple": "*", "ParamSpec": "**"}
    parameters = [stars.get(type(each).__name__, "") + each.__name__ for each in alias.__type_params__]
    box: list[Any] = []
    return _make_alias, (alias.__name__, parameters, box), (box, value), None, None, _fill_alias


def _make_alias(name: str, parameters: list[str], box: list[Any]) -> Any:
    scope = {"__name__": "__main__", "_box": box}
    brackets = f"[{', '.join(parameters)}]" if parameters else ""
    exec(f"type {name}{brackets} = _box[0]", scope)
    return scope[name]


def _fill_alias(alias: object, state: tuple[list[Any], Any]) -> None:
    state[0].append(state[1])
