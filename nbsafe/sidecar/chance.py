"""What makes a statement give something else when it runs again: random draws, the clock, and the order of a set.

Draws from the three generators that libraries share are seen in their state. The rest leaves no trace, and is
looked for in the text.
"""

from __future__ import annotations

import ast
import random
import re
import sys
from collections.abc import Iterator
from typing import Any

from nbsafe.base import introspect
from nbsafe.base.introspect import instance_dict
from nbsafe.base.origins import notebook
from nbsafe.graph import kinds
from nbsafe.syntax.scopes import Scope
from nbsafe.syntax.statements import arguments_of, last_name

# Each generator is treated as if it were a name, which a seed binds and a draw changes.
STREAMS = {
    "<random>": ("random", "_inst"),
    "<numpy>": ("numpy.random.mtrand", "_rand"),
    "<torch>": ("torch", "default_generator"),
}
_SEEDERS = {
    "<random>": r"random\.(Random\.)?seed",
    "<numpy>": r"numpy\..*\.seed",
    "<torch>": r"torch\.(random\.)?manual_seed",
}
_CLOCKS = re.compile(r"time\.(time|perf_counter|monotonic)(_ns)?|(datetime|pandas)\..*\.(now|today|utcnow)")
_PRINTS = frozenset({"print", "info", "debug"})
_DIFFERENT_EACH_TIME = re.compile(
    r"(os|posix|nt)\.(getpid|urandom)|torch\.(random\.)?seed|uuid\.uuid[14]"
    r"|secrets\.\w+|random\.SystemRandom|hash|input|getpass\.\w+"
)
_UNLESS_GIVEN_A_SEED = re.compile(r"random\.(Random|(Random\.)?seed)|numpy\..*\.(default_rng|RandomState|seed)")
_IGNORE_ORDER = frozenset({"sorted", "set", "frozenset", "len", "sum", "min", "max", "any", "all"})
# These describe the state of a Mersenne twister that has just been seeded.
_WORDS, _FIRST_WORD, _MULTIPLIER = 624, 1 << 31, 1812433253
_NUMBER = re.compile(r"\b\d{1,20}\b")


def _generator(stream: str) -> Any:
    module, name = STREAMS[stream]
    return instance_dict(sys.modules.get(module)).get(name)


def states() -> dict[str, int]:
    """Return the state of each shared generator that exists. numpy makes its own when a statement first names it."""
    return {name: kinds.generator_state(found) for name in STREAMS if (found := _generator(name)) is not None}


def moved_since(before: dict[str, int], now: dict[str, int]) -> set[str]:
    found = {name for name, state in now.items() if before.get(name, state) != state}
    if "<numpy>" in now.keys() - before.keys() and _twister_of_numpy()[::2] != (_FIRST_WORD, _WORDS - 1):
        found.add("<numpy>")
    return found


def seeding_call(stream: str) -> tuple[str, str] | None:
    """Return the module and the call that give a generator its state, if nothing has been drawn since a seed."""
    if not is_freshly_seeded(stream):
        return None
    if stream == "<numpy>":
        return "numpy", f"random.seed({_twister_of_numpy()[0]})"
    if stream == "<torch>":
        seed = _generator(stream).initial_seed()
        return ("torch", f"manual_seed({seed})") if seed < 1 << 32 else None  # torch chose a larger one itself.
    # Python's generator does not show its seed, so the notebook's numbers are tried.
    typed = (
        number for cell in notebook.cells if "seed" in cell.source.lower() for number in _NUMBER.findall(cell.source)
    )
    state = _generator(stream).getstate()
    for seed in {*map(int, typed), *(value for value in list(notebook.namespace.values()) if type(value) is int)}:
        if random.Random(seed).getstate() == state:
            return "random", f"seed({seed})"
    return None


def _twister_of_numpy() -> tuple[int, int, int]:
    """Return the first two words of numpy's generator, and its position."""
    state = _generator("<numpy>").get_state(legacy=False)["state"]
    first, second = map(int, state.get("key", (0, 0))[:2])
    return first, second, state.get("pos", 0)


def is_freshly_seeded(stream: str) -> bool:
    """Whether nothing has been drawn since a seed, which is how a library's `seed_everything` shows."""
    generator = _generator(stream)
    if stream == "<torch>":
        fresh = type(generator)().manual_seed(generator.initial_seed())
        return kinds.generator_state(fresh) == kinds.generator_state(generator)
    if stream == "<random>":
        return bool(generator.getstate()[1][::_WORDS] == (_FIRST_WORD, _WORDS))
    first, second, position = _twister_of_numpy()
    return position == _WORDS and second == (_MULTIPLIER * (first ^ first >> 30) + 1) % (1 << 32)


def seeded_in(scopes: list[Scope]) -> set[str]:
    """Return the shared generators that this code seeds."""
    called = {scope.dotted(call) for scope in scopes for call in scope.calls if "seed" in last_name(call)}
    return {stream for stream, seeder in _SEEDERS.items() if any(re.fullmatch(seeder, name) for name in called)}


def unrepeatable_call(scopes: list[Scope]) -> str:
    """Return the name of a function that this code calls, and that gives something else each time."""
    for scope in scopes:
        for call in scope.calls:
            name = scope.dotted(call)
            has_no_seed = all(map(scope.is_none, arguments_of(call)))
            if _CLOCKS.fullmatch(name) and not _is_only_printed(call, scope):
                return name
            if _DIFFERENT_EACH_TIME.fullmatch(name) or (has_no_seed and _UNLESS_GIVEN_A_SEED.fullmatch(name)):
                return name
    return ""


def _is_only_printed(call: ast.Call, scope: Scope) -> bool:
    """Whether a call's result goes to prints and nowhere else, perhaps by way of a function's variables."""
    prints = (each for each in scope.calls if scope.is_bare(each) and last_name(each) in _PRINTS)
    harmless = {part for each in prints for part in ast.walk(each)}
    sums = list(_sums_in(scope))
    uses: list[ast.AST] = [call]
    for use in uses:
        if use in harmless:
            continue
        target = next((name for name, parts in sums if use in parts), "")
        if not scope.is_local(target):
            return False
        harmless.add(use)
        uses += [p for p in scope.parts if isinstance(p, ast.Name) and p.id == target and isinstance(p.ctx, ast.Load)]
    return True


def _sums_in(scope: Scope) -> Iterator[tuple[str, list[ast.AST]]]:
    """Yield each variable that is assigned plain arithmetic, such as `time.time() - start`, with its parts."""
    for part in scope.parts:
        match part:
            case ast.Assign([ast.Name(name)], value):
                parts = list(ast.walk(value))
                if not any(isinstance(each, ast.Call) and (each.args or each.keywords) for each in parts):
                    yield name, parts


def sets_gone_through(scope: Scope) -> Iterator[ast.expr]:
    """Yield each set whose order becomes part of this code's result."""
    orderless = [
        part
        for part in scope.parts
        if isinstance(part, ast.SetComp) or (isinstance(part, ast.Call) and last_name(part) in _IGNORE_ORDER)
    ]
    excused = {inner for part in orderless for inner in ast.walk(part) if inner is not part}
    for source in (source for part in scope.parts if part not in excused for source in _gone_through(part, scope)):
        if found := _set_behind(scope.assigned.get(last_name(source), source) if scope.is_function else source, scope):
            yield found


def _gone_through(part: ast.AST, scope: Scope) -> list[ast.expr]:
    match part:
        case ast.For(iter=source) | ast.comprehension(iter=source) | ast.Starred(source):
            return [source]
        case ast.Call(ast.Attribute(receiver, "update" | "extend"), arguments):
            return arguments if introspect.is_a(scope.value(receiver), (list, dict)) else []
        case ast.Call(
            ast.Name("list" | "tuple" | "enumerate" | "zip" | "iter" | "map" | "filter")
            | ast.Attribute(attr="join" | "fromkeys"),
            arguments,
        ):
            return arguments
    return []


def _set_behind(node: ast.expr, scope: Scope) -> ast.expr | None:
    """Return the expression if it is a set. If it combines sets, return the first."""
    match node:
        case ast.Set() | ast.SetComp() | ast.Call(ast.Name("set" | "frozenset")):
            return node
        case ast.BinOp(ast.Call(ast.Attribute(attr="keys"))):
            return node
        case ast.BinOp(operand) | ast.Call(ast.Attribute(operand)):
            return _set_behind(operand, scope)
    return node if introspect.is_exactly(scope.value(node), set, frozenset) else None
