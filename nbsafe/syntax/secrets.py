"""The keys and passwords that were typed into the notebook, which no file or message may repeat."""

from __future__ import annotations

import ast
import re
import weakref
from collections.abc import Iterator

from nbsafe.base import introspect
from nbsafe.base.origins import Cell, notebook

_NAME_OF_A_SECRET = re.compile(
    r"(pass(wd|word|phrase|code)|secret|(^|_)(pwd?|pass)|authorization"
    r"|(api|access|auth|private|secret|hf|hub|bearer)_?(key|token))s?$",
    re.IGNORECASE,
)
# A `pad_token` or a `label_key` is a word, and a secret with such a name is long and has digits.
_NAME_OF_ANYTHING = re.compile(r"(key|token|auth|credential)s?$", re.IGNORECASE)
_OPAQUE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+/=.:-]{16,}")
# The forms that well-known services give to their keys, and a password inside a URL.
_KNOWN_FORM = re.compile(
    r"\b(hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[abp]-|AKIA|AIza|eyJ)(?=[\w-]*[A-Z0-9])[\w.-]{16,}"
    r"|(?<=://)[^\s/:@{]+:[^\s/@{]+(?=@)|-----BEGIN [A-Z ]*PRIVATE KEY"
)
# A name and its value in a URL's query or a connection string, and in code that was turned into a comment.
_PAIR_IN_A_STRING = re.compile(r"(?:^|[?&;])\s*(\w+)=(\w[^;&\s]*)")
_QUOTED_PAIR = re.compile(r"""\b(\w+)["'\]]*\s*[=:]\s*["']([^"']+)""")
# The same in JSON or after a space. SQL and prompts have such pairs too, so the value must have a digit.
_PAIR_IN_A_TEXT = re.compile(r"""\b(\w+)(?:=|":\s*")((?=[^\s"]*\d)\w[^\s"]{5,})""")
# A shorter one may well stand elsewhere for something else.
_SHORTEST_SOUGHT = 6

# Each secret of the cells that have been read, with its name.
_known: dict[str, str] = {}
_cells_read: weakref.WeakSet[Cell] = weakref.WeakSet()


def within(node: ast.AST) -> dict[ast.expr, str]:
    """Return each expression that spells out a secret, with the name that this or another cell has for it."""
    for cell in notebook.cells:
        if cell not in _cells_read:
            _cells_read.add(cell)
            for value, name in _typed_in(cell.tree).items():
                if len(text := text_of(value)) >= _SHORTEST_SOUGHT:
                    _known.setdefault(text, name)
    return _typed_in(node)


def _typed_in(node: ast.AST) -> dict[ast.expr, str]:
    found: dict[ast.expr, str] = {}
    covered: set[ast.AST] = set()
    parts = list(ast.walk(node))
    names = {value: name for part in parts for name, value in _named_values(part)}
    for part in parts:
        if part in covered or not isinstance(part, ast.expr) or not (text := text_of(part)):
            continue
        pairs = _PAIR_IN_A_STRING.findall(text) + _PAIR_IN_A_TEXT.findall(text)
        if part in names and not isinstance(part, ast.JoinedStr):
            pairs.append((names[part], text))
        is_known = text in _known or any(secret in text for secret in _known if not secret.isalpha())
        if is_known or _KNOWN_FORM.search(text) or any(_is_secret(*pair) for pair in pairs):
            found[part] = _known.get(text) or names.get(part, "secret")
            covered.update(ast.walk(part))
        elif isinstance(part, ast.JoinedStr):  # Its pieces of text cannot be replaced by themselves.
            covered.update(part.values)
    return found


def _is_secret(name: str, text: str) -> bool:
    return bool(_NAME_OF_A_SECRET.search(name) or (_NAME_OF_ANYTHING.search(name) and _OPAQUE.fullmatch(text)))


def blanked(source: str) -> str:
    """Return code with dots in place of the secrets in its comments, and of those that stand inside a longer string."""

    def blank(comment: re.Match[str]) -> str:
        text = comment[0]
        for secret in (
            *_known,
            *(value for name, value in _QUOTED_PAIR.findall(text) if _is_secret(name, value)),
        ):
            text = text.replace(secret, "...")
        return text

    return _KNOWN_FORM.sub("...", re.sub("#.*", blank, source))


def text_of(node: ast.AST) -> str:
    """Return the text that a string, bytes, a sum of strings or an f-string spells out."""
    match node:
        case ast.Constant(str(text)):
            return text
        case ast.Constant(bytes(data)):
            return data.decode("latin-1")
        case ast.BinOp(left, ast.Add(), ast.Constant(str(end))) if (start := text_of(left)) and "{}" not in start:
            return start + end
        case ast.JoinedStr(parts):
            return "".join(text_of(part) or "{}" for part in parts)
    return ""


def _named_values(node: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    """Yield each value to which a node gives a name, such as that of a variable, a key or a parameter."""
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
        case ast.Call(function, arguments):
            given = zip(_parameters_of(function), arguments, strict=False)
            pairs = [(ast.Constant(name), value) for name, value in given if _NAME_OF_A_SECRET.search(name)]
        case ast.arguments():
            pairs = [
                *zip(node.args[::-1], node.defaults[::-1], strict=False),
                *zip(node.kwonlyargs, node.kw_defaults, strict=True),
            ]
        case _:
            return
    for holder, held in pairs:
        named = holder.slice if isinstance(holder, ast.Subscript) else holder
        name = next((vars(named)[key] for key in ("attr", "id", "arg", "value") if named and key in vars(named)), None)
        if type(name) is str and held is not None:
            yield from _parts_named(name, held)


def _parts_named(name: str, value: ast.expr) -> Iterator[tuple[str, ast.expr]]:
    """Yield the parts of a value that its name describes."""
    match value:
        case ast.Tuple([_, password]) if name.lower().endswith(("auth", "credentials")):
            yield "password", password
        case ast.List(parts) | ast.Tuple(parts) | ast.Set(parts) | ast.BoolOp(values=parts):
            yield from ((name, part) for part in parts)
        case _:
            yield name, value


def _parameters_of(function: ast.expr) -> list[str]:
    """Return the positional parameters of the Python function or class that a dotted name stands for."""
    first, *rest = ast.unparse(function).split(".")
    callee = notebook.namespace.get(first)
    for name in rest:
        callee = introspect.attribute(callee, name)
    if introspect.is_a(callee, type):
        callee = introspect.attribute(callee, "__init__")
    codes = [each.__code__ for each in introspect.functions_in(callee)[:1]]
    return [name for code in codes for name in code.co_varnames[: code.co_argcount] if name not in ("self", "cls")]
