"""What a statement does to the world outside the notebook's names, seen while it runs.

A name such as `save` or `download` says little: `MNIST(root, download=True)` only reads once the files are
there, and `prepare()` may write. So files, connections and programs are seen through Python's audit events,
and chance through the state of the three generators that libraries draw from. Two things cannot be seen in
that way. A C library opens files without an event, so the files that a statement names are looked at after
it. The clock and the system's entropy leave no trace, so the code is searched for those very functions.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import os
import stat
import sys
import threading
import time
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from nbsafe import introspect, modules
from nbsafe.graph import kinds
from nbsafe.introspect import MISSING, instance_dict
from nbsafe.origins import notebook

# Each is recorded as if it were a name, which a seed binds and a draw changes. With the call that seeds it.
STREAMS = {"<random>": "random.seed(0)", "<numpy>": "np.random.seed(0)", "<torch>": "torch.manual_seed(0)"}
_GENERATORS = {
    "<random>": ("random", "_inst"),
    "<numpy>": ("numpy.random.mtrand", "_rand"),
    "<torch>": ("torch", "default_generator"),
}
_SEEDERS = {"<random>": "random.seed", "<numpy>": "numpy.random.seed", "<torch>": "torch.manual_seed"}
_DIFFERENT_EACH_TIME = (
    *("time.time", "time.time_ns", "time.perf_counter", "time.monotonic", "os.getpid", "os.urandom", "torch.seed"),
    *("datetime.datetime.now", "datetime.datetime.today", "datetime.datetime.utcnow", "datetime.date.today"),
    *("uuid.uuid1", "uuid.uuid4", "secrets.token_hex", "secrets.token_bytes", "secrets.token_urlsafe"),
    *("secrets.randbelow", "secrets.randbits", "secrets.choice", "random.SystemRandom", "builtins.hash"),
    *("builtins.input", "getpass.getpass", "tempfile.mkdtemp"),
)
_UNLESS_GIVEN_A_SEED = (
    "random.Random",
    "random.seed",
    "numpy.random.default_rng",
    "numpy.random.RandomState",
    "numpy.random.seed",
)
_READS = frozenset({"open", "os.listdir", "os.scandir", "sqlite3.connect"})
_WRITES = frozenset({"os.rename", "os.remove", "os.rmdir", "os.symlink", "os.link", "os.truncate"})
_OUTSIDE = {
    "socket.connect": "network",
    "urllib.Request": "network",
    "subprocess.Popen": "program",
    "os.system": "program",
}
_EVENTS = frozenset({*_READS, *_WRITES, *_OUTSIDE})
_OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MOST_FILES = 16
# These stand in for a file's earlier stamp.
_EMPTIED, _NEW_LOG = (-1, -1), (-2, 0)


@dataclass
class Effects:
    """What the user's code did during a block."""

    started: float = field(default_factory=time.time)
    # Of "read", "network", "program", "picture", and "cache" for a library's download cache.
    kinds: set[str] = field(default_factory=set)
    # The files that the block left changed, made or removed. It is filled as the block ends.
    written: list[str] = field(default_factory=list)
    # How each file stood before it was first opened for writing, moved or removed.
    _before: dict[str, tuple[int, int] | None] = field(default_factory=dict)

    def add_named_files(self, texts: Iterable[str]) -> None:
        for text in texts:
            with contextlib.suppress(OSError, ValueError):
                if (
                    "." in os.path.basename(text)
                    and not text.startswith(("//", "\\\\"))
                    and stat.S_ISREG((status := os.stat(text)).st_mode)
                ):
                    self.kinds.add("read")
                    if status.st_mtime > self.started:
                        self.written.append(text)

    @property
    def has_written(self) -> bool:
        """A file that came and went, a new folder and a log that was only opened do not count."""
        return bool(self.written)

    @property
    def has_run_a_program(self) -> bool:
        return "program" in self.kinds

    @property
    def has_downloaded(self) -> bool:
        """`from_pretrained` asks a server whether its cache is current, and a script will read that same cache."""
        return "network" in self.kinds and "cache" not in self.kinds


# Those of the blocks that are running, the innermost last.
running: list[Effects] = []


@contextlib.contextmanager
def watching() -> Iterator[Effects]:
    """Yield the effects of the user's code in this block, which are complete once it ends."""
    start_listening()
    running.append(effects := Effects())
    try:
        yield effects
    finally:
        running[:] = [other for other in running if other is not effects]
        for path, before in effects._before.items():
            now = modules.stamp_of(path)
            if now != before and not (before == _NEW_LOG and (not now or not now[1])):
                effects.written.append(path)


@functools.cache
def start_listening() -> None:
    """Add the audit hook. Python cannot remove one, so it stays, and returns at once outside `watching`."""
    sys.addaudithook(_on_event)


def _on_event(event: str, details: tuple[Any, ...]) -> None:
    if event in _EVENTS and running:
        with contextlib.suppress(Exception):
            _note(running[-1], event, details)


def _note(effects: Effects, event: str, details: tuple[Any, ...]) -> None:
    if event in _OUTSIDE:
        if _is_the_users_doing():
            effects.kinds.add(_OUTSIDE[event])
        return
    if not isinstance(subject := details[event in ("os.rename", "os.symlink", "os.link")], (str, bytes, os.PathLike)):
        return
    path = os.fsdecode(subject)
    flags = details[2] if event == "open" else 0
    is_write = event in _WRITES or flags & (os.O_WRONLY | os.O_RDWR)
    if path.startswith(_caches()):
        effects.kinds.update(("cache", "read"))
    elif (
        ("read" in effects.kinds and not is_write)
        or len(effects._before) > _MOST_FILES
        or path.startswith(("/proc/", "/sys/", "/dev/"))
        or (path.endswith(".py") and not is_write)
        or not _is_the_users_doing()
    ):
        return
    elif is_write:
        before = modules.stamp_of(path)
        if before and flags & os.O_TRUNC:
            before = _EMPTIED
        elif not before and flags & os.O_APPEND:
            before = _NEW_LOG
        effects._before.setdefault(os.path.abspath(path), before)
    elif not modules.is_installed_file(path):
        effects.kinds.add("read")


def _caches() -> tuple[str, ...]:
    chosen = map(os.environ.get, ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "TORCH_HOME"))
    return (os.path.join(os.path.expanduser("~"), ".cache"), *filter(None, chosen))


def _is_the_users_doing() -> bool:
    """Whether a cell or the top level of a user's module caused the event, and not a library's import or nbsafe."""
    frame: Any = sys._getframe(3)
    while frame is not None and frame.f_globals is not notebook.namespace:
        file = frame.f_code.co_filename
        if file.startswith(("<frozen importlib", _OWN_FOLDER)):
            return False
        if frame.f_code.co_name == "<module>":
            return not modules.is_installed_file(file) and not file.startswith("<frozen")
        frame = frame.f_back
    return frame is not None or threading.current_thread().name.startswith("ThreadPoolExecutor")


def stream_states() -> dict[str, int]:
    found = {name: instance_dict(sys.modules.get(module)).get(held) for name, (module, held) in _GENERATORS.items()}
    return {name: kinds.generator_state(generator) for name, generator in found.items() if generator is not None}


def is_freshly_seeded(stream: str) -> bool:
    """Whether nothing has been drawn since a seed, which is how a helper such as `seed_everything` shows."""
    module, name = _GENERATORS[stream]
    generator = vars(sys.modules[module])[name]
    if stream == "<torch>":
        return kinds.generator_state(type(generator)().manual_seed(generator.initial_seed())) == kinds.generator_state(
            generator
        )
    if stream == "<random>":
        return bool(generator.getstate()[1][::624] == (1 << 31, 624))
    state = generator.get_state(legacy=False)["state"]
    first, second = map(int, state.get("key", (0, 0))[:2])
    return bool(state.get("pos") == 624 and second == (1812433253 * (first ^ first >> 30) + 1) % (1 << 32))


def has_numpy_drawn() -> bool:
    """Whether numpy's generator has moved from where its import leaves it."""
    generator = instance_dict(sys.modules.get("numpy.random.mtrand")).get("_rand")
    state = generator.get_state(legacy=False)["state"] if generator else {}
    return bool("key" in state and (state["key"][0], state["pos"]) != (1 << 31, 623))


def calls_in(codes: Iterable[types.CodeType]) -> tuple[set[str], str]:
    """The streams that this code seeds, and a function in it that gives something else each time."""
    named = [(resolve(notebook.namespace, chain), is_bare) for code in codes for chain, is_bare in _chains(code)]

    def is_named(dotted: str, *, only_bare: bool = False) -> bool:
        wanted = resolve(sys.modules, dotted.split("."))
        return wanted is not MISSING and any(found is wanted and (is_bare or not only_bare) for found, is_bare in named)

    chance = [
        *filter(is_named, _DIFFERENT_EACH_TIME),
        *(n for n in _UNLESS_GIVEN_A_SEED if is_named(n, only_bare=True)),
    ]
    return {stream for stream, seeder in _SEEDERS.items() if is_named(seeder)}, "".join(chance[:1]).removeprefix(
        "builtins."
    )


def resolve(scope: dict[str, Any], chain: Iterable[str]) -> Any:
    first, *rest = chain
    return functools.reduce(
        introspect.attribute, rest, scope.get(first, vars(sys.modules["builtins"]).get(first, MISSING))
    )


@functools.lru_cache(maxsize=1024)
def _chains(code: types.CodeType) -> list[tuple[list[str], bool]]:
    """Each dotted name that the code loads, with whether it is then called without arguments."""
    found: list[tuple[list[str], bool]] = []
    chain: list[str] = []
    for instruction in dis.get_instructions(code):
        if chain and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(instruction.argval)
        elif instruction.opname not in ("PUSH_NULL", "EXTENDED_ARG"):
            found += [(chain, instruction.opname in ("PRECALL", "CALL") and not instruction.arg)] * bool(chain)
            chain = [instruction.argval] if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") else []
    return found
