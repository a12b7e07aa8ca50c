"""What makes a statement give something else when it runs again: random draws, the clock, and the order of a set.

Draws from the three generators that libraries share are seen in their state. The rest leaves no trace, and is
looked for in the text.
"""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Iterator
from typing import Any

from nbsafe import introspect
from nbsafe.graph import kinds
from nbsafe.history.scopes import Scope
from nbsafe.history.statements import last_name
from nbsafe.introspect import instance_dict

# Each generator is recorded as if it were a name, which a seed binds and a draw changes.
_GENERATORS = {
    "<random>": ("random", "_inst"),
    "<numpy>": ("numpy.random.mtrand", "_rand"),
    "<torch>": ("torch", "default_generator"),
}
_SEEDERS = {
    "<random>": r"random\.(Random\.)?seed",
    "<numpy>": r"numpy\..*\.seed",
    "<torch>": r"torch\.(random\.)?manual_seed",
}
_DIFFERENT_EACH_TIME = re.compile(
    r"time\.(time|perf_counter|monotonic)(_ns)?|(os|posix|nt)\.(getpid|urandom)|torch\.(random\.)?seed|uuid\.uuid[14]"
    r"|(datetime|pandas)\..*\.(now|today|utcnow)|secrets\.\w+|random\.SystemRandom|hash|input|getpass\.\w+"
)
_UNLESS_GIVEN_A_SEED = re.compile(r"random\.(Random|(Random\.)?seed)|numpy\..*\.(default_rng|RandomState|seed)")
_IGNORE_ORDER = frozenset({"sorted", "set", "frozenset", "len", "sum", "min", "max", "any", "all"})
# These describe the state of a Mersenne twister that has just been seeded.
_WORDS, _FIRST_WORD, _MULTIPLIER = 624, 1 << 31, 1812433253
_MOST_EPOCHS_TRIED = 8


def _generator(stream: str) -> Any:
    module, name = _GENERATORS[stream]
    return instance_dict(sys.modules.get(module)).get(name)


class Streams:
    """The shared generators, as they stood before a statement."""

    def __init__(self) -> None:
        self._states = self._now()
        self._torchs = _generator("<torch>").get_state() if "<torch>" in self._states else None

    @staticmethod
    def _now() -> dict[str, int]:
        return {name: kinds.generator_state(found) for name in _GENERATORS if (found := _generator(name)) is not None}

    def moved(self) -> set[str]:
        now = self._now()
        found = {name for name, state in now.items() if self._states.get(name, state) != state}
        # numpy imports its generator only when a statement first names it, and leaves it in this state.
        if "<numpy>" in now.keys() - self._states.keys() and _twister_of_numpy()[::2] != (_FIRST_WORD, _WORDS - 1):
            found.add("<numpy>")
        return found

    def has_only_seeded_loaders(self) -> bool:
        """Whether torch's generator has moved as it does when a loader begins an epoch, even an unshuffled one."""
        torch = sys.modules["torch"]
        if self._torchs is None:
            return False
        replay, now = torch.Generator().set_state(self._torchs), kinds.generator_state(_generator("<torch>"))
        for _ in range(_MOST_EPOCHS_TRIED):
            torch.empty((), dtype=torch.int64, device="cpu").random_(generator=replay)
            if kinds.generator_state(replay) == now:
                return True
        return False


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
            has_no_seed = all(map(scope.is_none, [*call.args, *(keyword.value for keyword in call.keywords)]))
            if _DIFFERENT_EACH_TIME.fullmatch(name) or (has_no_seed and _UNLESS_GIVEN_A_SEED.fullmatch(name)):
                return name
    return ""


def sets_gone_through(scope: Scope) -> Iterator[bool]:
    """Yield, for each set whose order becomes part of this code's result, whether it is known to hold strings."""
    orderless = [
        part
        for part in scope.parts
        if isinstance(part, ast.SetComp) or (isinstance(part, ast.Call) and last_name(part) in _IGNORE_ORDER)
    ]
    excused = {inner for part in orderless for inner in ast.walk(part) if inner is not part}
    for source in (source for part in scope.parts if part not in excused for source in _gone_through(part, scope)):
        if introspect.is_exactly(value := scope.value(source), set, frozenset):
            if type(next(iter(value), None)) is str:
                yield True
        elif _makes_a_set(scope.assigned.get(last_name(source), source) if scope.is_function else source):
            yield False


def _gone_through(part: ast.AST, scope: Scope) -> list[ast.expr]:
    match part:
        case ast.For(iter=source) | ast.comprehension(iter=source) | ast.Starred(source):
            return [source]
        case ast.Call(ast.Attribute(receiver, "update" | "extend"), arguments):
            return arguments if introspect.is_a(scope.value(receiver), (list, dict)) else []
        case ast.Call(
            ast.Name("list" | "tuple" | "enumerate" | "zip" | "iter") | ast.Attribute(attr="join"), arguments
        ):
            return arguments
    return []


def _makes_a_set(node: ast.expr) -> bool:
    if isinstance(node, ast.BinOp):
        return _makes_a_set(node.left) or (isinstance(node.left, ast.Call) and last_name(node.left) == "keys")
    is_called = isinstance(node, ast.Call) and last_name(node) in ("set", "frozenset")
    return is_called or isinstance(node, (ast.Set, ast.SetComp))
