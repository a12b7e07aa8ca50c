"""Whether running a statement again could change a file or a database, or run a program.

It reads the text, and goes by the habits with which libraries name such calls (`save_*`, `write_*`, a mode of "w").
So it may only refuse: what it does not recognise is not thereby safe.
"""

from __future__ import annotations

import ast
import functools
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

from nbsafe.base import origins
from nbsafe.base.introspect import MISSING
from nbsafe.syntax.scopes import Reach, Scope
from nbsafe.syntax.statements import arguments_of, last_name, root_name

WRITES, CHANGES_A_DATABASE, RUNS_A_PROGRAM = "writes files", "changes a database", "runs another program"

# These are matched against the whole dotted name of what is called.
_PROGRAM = re.compile(
    r"(os|posix|nt)\.(system|popen|startfile|kill|exec\w+|(posix_)?spawn\w*)"
    r"|subprocess\.(run|Popen|\w*call|\w*output)|get_ipython\.(system|getoutput)"
)
_WRITER = re.compile(
    r"(os|posix|nt)\.(remove|renames?|replace|link)|shutil\.(copy\w*|move|\w+_archive)"
    r"|.*\.(unlink|rmtree|rmdir|removedirs|touch|symlink(_to)?|hardlink_to|extractall|\w*extract_archive"
    r"|urlretrieve|download_url\w*|(im)?save(?!_hyperparameters|_for_backward)(_\w+|z\w*|txt|fig|mat)?"
    r"|(im)?write(_\w+|lines|rows?)?|tofile|dump|create_dataset|[A-Z]\w*Writer|open_memmap)"
    r"|(os|posix|nt)\.truncate|(shelve|dbm)\.open"
)
_DRAWS = re.compile(
    r"(matplotlib\.pyplot|seaborn)\.(?!imread|get_cmap|cm\.|\w*palette|load_).*|.*\.(\w*plot|(im)?show|hist)(\..*)?"
)
_IN_MEMORY = re.compile(r"_?io\.(Bytes|String)IO|sys\.(__)?std|tqdm\.|yaml\.dump")
# These are matched against its last part.
_EXPORT = re.compile(r"to_(csv|json|parquet|pickle|feather|hdf|excel|netcdf|zarr|file|filename)")
_OPENER = re.compile(r"(\w*_)?open|\w*File(Handler|IO)?|memmap|HDFStore")
_WRITING_MODE = re.compile(r"[bt]?([wax]|r[bt]?\+)[bt+-]*([:|]\w*)?")
_READING_SQL = re.compile(r"\s*(select|pragma|with|explain)\b", re.IGNORECASE)


def in_module(name: str) -> str:
    """Say which line of an imported module could do harm if the module ran again. It is empty if none seems to."""
    known = origins.module_text(name)
    return _in_text(name, known) if known else ""


@functools.lru_cache(maxsize=256)
def _in_text(name: str, known: origins.ModuleText) -> str:
    statement = harmful_statement(known.tree, vars(sys.modules[name]))
    return f"{os.path.basename(known.path)}, line {statement.lineno}, could change files" if statement else ""


def harmful_statement(tree: ast.Module, namespace: dict[str, Any]) -> ast.stmt | None:
    """Return the first top-level statement of a module that could do harm when the module is imported again."""
    for statement in tree.body:
        if harm_in(Reach(statement, namespace, tree).follow()):
            return statement
    return None


def harm_in(scopes: list[Scope]) -> str:
    """Return the first harm that this code could do, in words. It is empty if there is none."""
    return next(filter(None, (of(call, scope) for scope in scopes for call in _calls_in(scope))), "")


def _calls_in(scope: Scope) -> Iterator[ast.Call]:
    """Yield a scope's calls, and one for each function that it hands on, as in `map(os.remove, files)`."""
    for call in scope.calls:
        yield call
        for given in arguments_of(call):
            is_named = isinstance(given, (ast.Name, ast.Attribute))
            if is_named and (callable(scope.value(given)) or root_name(given) in scope.imported):
                yield ast.Call(given, [], [])


def draws(call: ast.Call, scope: Scope) -> bool:
    """Whether a call makes or shows a picture."""
    return bool(_DRAWS.fullmatch(scope.dotted(call))) and not scope.is_users(call.func)


def of(call: ast.Call, scope: Scope) -> str:
    """Return the harm that one call could do, in words. It is empty if there is none."""
    dotted, name = scope.dotted(call), last_name(call)
    if _PROGRAM.fullmatch(dotted):
        return RUNS_A_PROGRAM
    if name in ("executemany", "executescript", "commit", "to_sql") or (name == "execute" and _alters(call, scope)):
        return CHANGES_A_DATABASE
    # The user's own functions are read, and not judged by their names.
    is_users = re.fullmatch(r"self\.\w+", dotted) or scope.is_users(call.func)
    if is_users or any(_IN_MEMORY.match(scope.dotted(part)) for part in (call, *call.args[:2])):
        return ""
    # A path's `rename` is called for its effect, and a table's or a string's for its result.
    is_moved = name in ("rename", "replace") and len(call.args) == 1 and not call.keywords and scope.is_bare(call)
    is_exported = _EXPORT.fullmatch(name) and (call.args or any("path" in str(k.arg) for k in call.keywords))
    return WRITES if _WRITER.fullmatch(dotted) or is_moved or is_exported or _opens_to_write(call, scope) else ""


def _alters(call: ast.Call, scope: Scope) -> bool:
    """Whether the first argument is anything but a query."""
    for argument in call.args[:1]:
        query = scope.value(argument.values[0] if isinstance(argument, ast.JoinedStr) else argument)
        return not (type(query) is str and _READING_SQL.match(query))
    return False


def _opens_to_write(call: ast.Call, scope: Scope) -> bool:
    name = last_name(call)
    modes = [keyword.value for keyword in call.keywords if keyword.arg in ("mode", "filemode")]
    if name in ("open", "File") and any(scope.value(mode) is MISSING for mode in (*modes, *call.args[1:2])):
        return True
    if _OPENER.fullmatch(name):
        # A path's own `open` takes the mode first.
        modes += call.args[:2] if name == "open" and isinstance(call.func, ast.Attribute) else call.args[1:2]
    return any(type(mode) is str and _WRITING_MODE.fullmatch(mode) for mode in map(scope.value, modes))
