"""The user's own modules in a sidecar. A script runs them again, and may then not get what the notebook has."""

from __future__ import annotations

import ast
import functools
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from nbsafe.base import introspect, modules, origins
from nbsafe.base.closures import closure
from nbsafe.base.introspect import is_a
from nbsafe.sidecar import chance, module_changes
from nbsafe.sidecar.steps import Flaw, Step
from nbsafe.state import own_modules
from nbsafe.syntax import harm
from nbsafe.syntax.scopes import Reach
from nbsafe.syntax.statements import bound_names

_SHARED_DRAW = re.compile(r"(numpy\.)?random\.(?!default_rng|seed)[a-z]\w*|torch\.rand\w*")


def modules_behind(steps: Iterable[Step]) -> list[str]:
    """Return the user's modules that the imports among these steps run."""
    imports = [step.imported for step in steps if step.imported]
    return own_modules.needed_with(name for each in imports for name in (each.module, each.dotted)) if imports else []


def seeded_by(own: list[str]) -> dict[str, tuple[int | None, int]]:
    """Return the generators that a file must put back after it has imported these modules."""
    texts = [known.text for known in map(origins.module_text, own) if known and b"seed" in known.text]
    streams = (stream for stream in chance.STREAMS if any(stream.strip("<>").encode() in text for text in texts))
    return dict.fromkeys(streams, (None, 0))


def harm_in(module: str, own: list[str]) -> Flaw | None:
    """Return why a script must not import a module, which runs these of the user's."""
    why = next(filter(None, map(harm.in_module, own)), "")
    fix = "move that line into a function, call the function from a cell, and restart the kernel"
    return Flaw(f"importing {module} again is not safe: {why}", fix) if why else None


def words_reached(words: frozenset[str], own: list[str]) -> frozenset[str]:
    """Add to some code's words those in the functions and classes of these modules that it names, and so on."""

    def following(word: str) -> Iterator[str]:
        for value in (vars(sys.modules[module]).get(word) for module in own):
            functions = introspect.methods(value) if is_a(value, type) else introspect.functions_in(value)  # type: ignore[arg-type]
            for function in filter(origins.is_users_code, functions):
                yield from introspect.code_names(function.__code__).words

    return frozenset(closure(words, following))


def flaw_for(words: frozenset[str], own: list[str]) -> Flaw | None:
    """Return why code with these words would get other values from these modules in a script."""
    for module in own:
        if (known := origins.module_text(module)) is None:
            continue
        file, now = os.path.basename(known.path), modules.stamp_of(known.path)
        # %autoreload takes an edit up without a new import.
        may_be_edited = now not in (None, known.stamp) and "IPython.extensions.autoreload" not in sys.modules
        if may_be_edited and Path(known.path).read_bytes() != known.text:
            return Flaw(f"{file} has been edited since it was imported", "restart the kernel, and run the cells again")
        for name, line in _drawn_on_import(module, known).items():
            if name in words:
                cause = f"{file}, line {line}, draws random numbers that no seed repeats"
                return Flaw(cause, "set a seed above that line")
    return module_changes.flaw_for(words) if own else None


@functools.lru_cache(maxsize=256)
def _drawn_on_import(module: str, known: origins.ModuleText) -> dict[str, int]:
    """Return a module's globals that follow from a draw before any seed, each with the line of that draw."""
    found: dict[str, int] = {}
    is_seeded = False
    for node in known.tree.body:
        scopes = Reach(node, vars(sys.modules[module]), known.tree).follow()
        for_later = {inner for part in ast.walk(node) if isinstance(part, ast.Lambda) for inner in ast.walk(part)}
        called = [scope.dotted(call) for scope in scopes for call in scope.calls if call not in for_later]
        named = {part.id for part in scopes[0].parts if isinstance(part, ast.Name)} - scopes[0].imported.keys()
        is_seeded |= any("seed" in name for name in called)
        draws = not is_seeded and any(map(_SHARED_DRAW.fullmatch, called))
        if line := node.lineno if draws else max((found[name] for name in named & found.keys()), default=0):
            # A statement that binds nothing, as `random.shuffle(FILES)`, changes what it names.
            found |= dict.fromkeys(set(bound_names(node)) or named, line)
    return found
