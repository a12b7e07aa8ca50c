"""A worker gets a copy or a refusal. None of the user's code runs a second time on the way, or after the job."""

import os
import random

import pytest

pytestmark = pytest.mark.core


@pytest.mark.parametrize("size", ["None", "8"])
def test_a_cache_brings_every_entry(spawn, size):
    spawn.run(f"""
        import dataclasses, enum, functools, pathlib
        Split, NOTHING = enum.Enum("Split", "TRAIN"), object()
        @functools.lru_cache({size}, typed=True)
        def maker(*args, **options): return [os.getpid()]
        @dataclasses.dataclass(frozen=True)
        class Rows:
            name: str
            @functools.lru_cache({size})
            def own(self): return os.getpid()
            def __call__(self, i):
                return self.own(), maker(pathlib.Path("a")), maker(Split.TRAIN, NOTHING, by=self), maker((1, 2))
        first = (rows := Rows("a"))(0)
        assert load(rows) == [first] * 4
    """)


def test_an_entry_that_cannot_be_sent_is_named(spawn):
    spawn.run("import functools, zlib\n@functools.cache\ndef packer(level): return zlib.compressobj(level)\npacker(9);")
    error = spawn.fails("load(lambda i: len(packer(9).copy().flush()))")
    assert "global packer(9)" in error and "`packer.cache_clear()`" in error


FINALIZERS = {
    "made by __setstate__": "self.guard = Guard(state)",
    "dropped by __setstate__": "Guard(state)",
    "a weakref.finalize": "weakref.finalize(self, os.rmdir, state).atexit = False",
    "a dropped weakref.finalize": "weakref.finalize(set(), os.rmdir, state)",
    "multiprocessing's": "multiprocessing.util.Finalize(self, os.rmdir, [state], exitpriority=0)",
    "the close of a file class": "self.file = Scratch(); self.file.path = state",
    "before a failure": "self.guard = Guard(state); 1 / 0",
}


@pytest.mark.parametrize("kind", FINALIZERS)
def test_nothing_that_loading_made_is_finalized(spawn, kind):
    spawn.run(f"""
        import io, multiprocessing.util, weakref
        os.mkdir("data")
        class Guard:
            def __init__(self, path): self.path = path
            def __del__(self): os.rmdir(self.path)
        class Scratch(io.RawIOBase):
            def close(self): os.rmdir(self.path)
        class Unpacked:
            def __getstate__(self): return os.path.abspath("data")
            def __setstate__(self, state): {FINALIZERS[kind]}
            def __call__(self, i):
                os.mkdir(own := f"own{{i}}"); Guard(own)
                return os.path.exists(own)
    """)
    result = spawn.execute("assert load(Unpacked()) == [False] * 4")
    assert result.error.startswith("ZeroDivisionError") if "failure" in kind else not result.error
    assert (spawn.folder / "data").exists()


@pytest.mark.parametrize("hook", ["__reduce__(self): return Stored, ()", "__getstate__(self): return {}"])
@pytest.mark.parametrize("mode", ["w", "a"])
def test_own_pickling_does_not_hide_a_file_that_is_being_written(spawn, hook, mode):
    spawn.run(f"""
        class Stored:
            def __init__(self): self.file = open("rows", {mode!r})
            def {hook}
            def __call__(self, i): return i
        print("kept", file=(stored := Stored()).file, flush=True)
    """)
    assert ("open for writing" in spawn.execute("load(stored)").error) == (mode == "w")
    spawn.run("stored.file.close()")
    assert (spawn.folder / "rows").read_text() == "kept\n"


@pytest.mark.parametrize(
    ("choice", "is_refused"),
    [("sizes(0)", False), ("sizes.packer = zlib.compressobj(9)", True), ("sizes.use(zlib.compressobj(9))", True)],
)
def test_a_default_that_is_opened_on_first_use_replaces_no_choice(spawn, choice, is_refused):
    spawn.run(f"""
        import zlib
        class Sizes:
            packer = None
            {"def use(self, packer): self.packer = packer" if "use" in choice else ""}
            def __call__(self, i):
                if self.packer is None: self.packer = zlib.compressobj(0)
                return len(self.packer.copy().flush())
        sizes = Sizes()
        {choice}
    """)
    assert ("packer" in spawn.execute("agree(sizes)").error) == is_refused


def test_loggers_and_handlers_that_a_dataset_keeps(nb):
    nb.run("""
        import logging
        own, handler = logging.Logger("direct", logging.INFO), logging.FileHandler("log")
        own.addHandler(handler)
        def sample(i):
            own.debug("hidden"); own.info("row %d", i)
            handler.handle(logging.makeLogRecord({"msg": "direct"})); handler.flush()
        load(Each(sample, 2))
        handler.close()
    """)
    assert sorted((nb.folder / "log").read_text().splitlines()) == ["direct", "direct", "row 0", "row 1"]


def test_a_function_that_was_added_to_sqlite_is_told(spawn):
    spawn.run("import sqlite3\ndb = sqlite3.connect(':memory:')\ndef look(i): return db.execute('select 1').fetchall()")
    assert "create_function" not in spawn.run("rows = load(look)")
    assert "create_function added to it: lower" in spawn.run(
        "db.create_function('lower', 1, str.lower)", "rows = load(look)"
    )


@pytest.mark.parametrize("tool", ["compare(loader)", "scan(loader)", "profile(loader, 0.2)"])
def test_a_tool_edits_no_shared_tensor_and_drains_no_queue(nb, tool):
    nb.run(f"""
        pixels = torch.full((4, 3), 255.0).share_memory_()
        loader = DataLoader(Each(lambda i: pixels[i].div_(255)), 2, num_workers=2)
        assert nbsafe.{tool}
        assert (pixels == 255).all()
        (jobs := __import__("multiprocessing").Queue()).put(1)
        loader = DataLoader(Each(lambda i: jobs.get(timeout=1), 1), num_workers=1)
    """)
    assert "global jobs is a queue" in nb.fails(f"nbsafe.{tool}")
    assert nb.value("jobs.get(timeout=5)") == 1


CHANGING = """
    import itertools, types
    class Photos(Dataset):
        def __init__(self): self.size, self.seen, self.trainer, self.shared = 8, np.zeros(4), types.SimpleNamespace(step=0), torch.zeros(1).share_memory_()
        def __len__(self): return 6
        def __getitem__(self, i): return self.size + self.seen.sum() + LIMIT + float(self.shared)
    photos, LIMIT = Photos(), 1
"""


@pytest.mark.parametrize(
    ("change", "told"),
    [
        ("photos.size += 1", ".dataset.size"),
        ("photos.seen[0] += 1", ".dataset.seen"),
        ("LIMIT += 1", "global LIMIT"),
        ("photos.trainer.step += 1", None),
        ("photos.shared += 1", None),
        ("photos.size += step == 5", None),
    ],
)
def test_a_change_inside_an_epoch(nb, change, told):
    shown = nb.run(CHANGING, f"for step, batch in enumerate(DataLoader(photos, num_workers=2)): {change}")
    assert (told in shown and "share_memory_" in shown) if told else shown == ""


def test_a_change_is_told_early_in_an_endless_epoch(spawn):
    loop = "for step, _ in zip(range(99), DataLoader(photos, sampler=itertools.repeat(0), num_workers=1)): photos.size += 1"
    assert ".dataset.size" in spawn.run(CHANGING, loop)


@pytest.mark.parametrize(("labels", "is_told"), [("['cat', 'dog']", True), ("[1, 2]", False)])
def test_a_set_that_workers_make(spawn, labels, is_told):
    shown = spawn.run(f"""
        class Pets:
            def __init__(self): self.labels = {labels}
            def classes(self): return list(set(self.labels))
            def __call__(self, i): return self.classes().index(self.labels[0])
        rows = load(Pets())
    """)
    assert ("set(self.labels)" in shown) == is_told


def test_contexts_around_the_loop(spawn):
    pytest.importorskip("rasterio")
    spawn.run("with torch.inference_mode(): assert agree(lambda i: torch.is_inference_mode_enabled())[0]")
    assert spawn.value("load(lambda i: torch.is_inference_mode_enabled())") == [False] * 4
    spawn.run("import rasterio\ndef driver(i): return bool(rasterio.__version__)")
    assert spawn.run("with rasterio.Env(GDAL_CACHEMAX=64): rows = load(abs)") == ""
    assert "with rasterio.Env(GDAL_CACHEMAX=64):" in spawn.run(
        "with rasterio.Env(GDAL_CACHEMAX=64): rows = load(driver)"
    )


# For each base: what its constructor is given, and a way to read what it holds.
BASES = {
    "object": ("", "0"),
    "tuple": ("(1, 2)", "tuple.__repr__(obj)"),
    "frozenset": ("{1, 2}", "sorted(frozenset.__iter__(obj))"),
    "str": ("'ab'", "str.__str__(obj)[:]"),
    "int": ("7", "int.__add__(obj, 0)"),
    "float": ("0.5", "float.__add__(obj, 0)"),
    "list": ("[1, 2]", "list.copy(obj)"),
    "set": ("{1, 2}", "sorted(set.__iter__(obj))"),
    "dict": ("{'a': 1}", "list(dict.items(obj))"),
    "collections.OrderedDict": ("{'b': 1, 'a': 2}", "list(collections.OrderedDict.items(obj))"),
    "collections.defaultdict": ("list, {'a': [1]}", "(obj.default_factory.__name__, list(dict.items(obj)))"),
    "collections.Counter": ("'aab'", "list(dict.items(obj))"),
    "collections.deque": ("[1, 2], 5", "(obj.maxlen, list(collections.deque.__iter__(obj)))"),
    "datetime.date": ("2020, 1, 2", "obj.toordinal()"),
    "decimal.Decimal": ("'1.5'", "float(obj)"),
    "ValueError": ("'wrong', 2", "obj.args"),
}
FIXED = {"tuple", "frozenset", "str", "int", "float", "datetime.date", "decimal.Decimal"}


def drawn_class(name, rng):
    base = rng.choice(list(BASES))
    given, reading = BASES[base]
    lines = [f"class {name}({base}):"]
    has_slots = base not in ("tuple", "int") and rng.random() < 0.3
    if has_slots:
        lines.append("__slots__ = ('note',)")
    parameters = rng.choice(["*items", "first, *, named=1", "first=None"])
    if base in FIXED or rng.random() < 0.5:
        lines.append(
            f"def __new__(cls, {parameters}): return ran() or super().__new__(cls, {given if base in FIXED else ''})"
        )
    setup = "None" if base in FIXED else f"super().__init__({given})"
    lines.append(f"def __init__(self, {parameters}): ran(); {setup}; object.__setattr__(self, 'note', [os.getpid()])")
    extras = [
        "def __setattr__(self, name, value): raise AttributeError('frozen')",
        "def __getattr__(self, name): return getattr(self.note, name)",
        "def __iter__(self): return iter(['other'])",
        "def append(self, item): ran()\n    extend = add = append",
        "def __getstate__(self): return {'kept': self.note}\n    def __setstate__(self, state): object.__setattr__(self, 'note', state['kept'])",
        "def __reduce__(self): return made_again, (type(self), self.note)",
    ]
    lines += [extra for extra in extras if rng.random() < 0.25]
    lines += ["@functools.lru_cache(4)", "def cached(self=None): return os.getpid()"]
    lines.append(f"def read(obj): return type(obj).__name__, {reading}, obj.note, type(obj).cached(pathlib.Path('a'))")
    return "\n    ".join(lines) + f"\nmade.append({name}(0))"


def test_generated_classes_are_equal_in_a_worker_and_on_the_way_back(nb):
    rng = random.Random(0)
    nb.run("""
        import collections, datetime, decimal, functools, pathlib
        made, KERNEL, is_asked = [], os.getpid(), False
        def ran(): assert os.getpid() == KERNEL or is_asked, "a constructor ran in a worker"
        def made_again(cls, note):
            global is_asked
            is_asked = True
            object.__setattr__(obj := cls(0), "note", note)
            is_asked = False
            return obj
    """)
    nb.run(
        "\n".join(drawn_class(f"Drawn{number}", rng) for number in range(int(os.environ.get("NBSAFE_CLASSES", 150))))
    )
    nb.run("""
        expected = [type(each).read(each) for each in made]
        got = load(Each(lambda i: (type(made[i]).read(made[i]), [made[i]]), len(made)))
        for wanted, (there, (back,)) in zip(expected, got, strict=True):
            assert wanted == there == type(back).read(back), (wanted, there, type(back).read(back))
    """)


def test_a_module_that_has_kept_the_kernels_input_is_still_copied(spawn, module):
    module(spawn, "print('top level')\nTABLE = {input: 1}\ndef size(): return len(TABLE)", installed=False)
    shown = spawn.run("assert agree(lambda i: lib.size()) == [1] * 4")
    assert "top level" not in shown and "again" not in shown
