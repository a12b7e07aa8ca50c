"""The keys and passwords that were typed into a statement, which no file or message may repeat."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

_NAME_OF_A_SECRET = re.compile(
    r"(pass(wd|word|phrase)|secret|(^|_)pwd?|(api|access|auth|private|secret|hf|hub|bearer)_?(key|token)|authorization)$",
    re.IGNORECASE,
)
# A `pad_token` or a `label_key` is a word, and a secret with such a name is long and has digits.
_NAME_OF_ANYTHING = re.compile(r"(key|token|auth|credentials?)$", re.IGNORECASE)
_OPAQUE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+/=.:-]{16,}")
# The forms that well-known services give to their keys, and a password inside a URL.
KNOWN_FORM = re.compile(
    r"\b(hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[abp]-|AKIA|AIza|eyJ)(?=[\w-]*[A-Z0-9])[\w.-]{16,}"
    r"|(?<=://)[^\s/:@{]+:[^\s/@{]+(?=@)|-----BEGIN [A-Z ]*PRIVATE KEY"
)


def typed_in(statement: ast.stmt) -> dict[ast.expr, str]:
    """Return each expression that spells out a secret, with the name that the notebook has for it."""
    found: dict[ast.expr, str] = {}
    covered: set[ast.AST] = set()
    pairs = [pair for part in ast.walk(statement) for pair in _named_values(part)]
    for name, value in [*pairs, *(("secret", part) for part in ast.walk(statement))]:
        if value in covered or not isinstance(value, ast.expr) or not (text := text_of(value)):
            continue
        is_named = name != "secret" or (name, value) in pairs
        is_secret = _NAME_OF_A_SECRET.search(name) or (_NAME_OF_ANYTHING.search(name) and _OPAQUE.fullmatch(text))
        if (is_named and is_secret and not isinstance(value, ast.JoinedStr)) or KNOWN_FORM.search(text):
            found[value] = name
            covered.update(ast.walk(value))
    return found


def text_of(node: ast.AST) -> str:
    """Return the text that a string, a sum of strings or an f-string spells out."""
    match node:
        case ast.Constant(str(text)):
            return text
        case ast.BinOp(left, ast.Add(), right) if text_of(left) and text_of(right):
            return text_of(left) + text_of(right)
        case ast.JoinedStr(parts):
            return "".join(text_of(part) or "{}" for part in parts)
    return ""


def _named_values(node: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    pairs: list[tuple[ast.AST | None, ast.expr | None]]
    match node:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) | ast.Dict(targets, values):
            pairs = list(zip(targets, values, strict=False))
        case ast.Assign([target, *_], value) | ast.AnnAssign(target, value=value):
            pairs = [(target, value)]
        case ast.keyword(name, value):
            pairs = [(ast.Constant(name), value)]
        case ast.Call(ast.Attribute(attr="get" | "getenv" | "setdefault"), [target, value]):
            pairs = [(target, value)]
        case ast.arguments():
            pairs = [
                *zip(node.args[::-1], node.defaults[::-1], strict=False),
                *zip(node.kwonlyargs, node.kw_defaults, strict=True),
            ]
        case _:
            return
    for holder, given in pairs:
        named = holder.slice if isinstance(holder, ast.Subscript) else holder
        name = next((vars(named)[key] for key in ("attr", "id", "arg", "value") if named and key in vars(named)), None)
        if type(name) is str and given is not None:
            yield name, given.values[-1] if isinstance(given, ast.BoolOp) else given
