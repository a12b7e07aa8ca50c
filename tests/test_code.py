"""Notebook code as people write it gives the same samples with workers as without."""

import sys
import textwrap

import pytest

pytestmark = pytest.mark.core

# Each defines `sample(i)`.
CODE = {
    "closures and defaults": """
        def make(step, *, table=[10, 20, 30, 40]):
            total = 0
            def inner(i, scale=2): return table[i] * scale + step + total
            return inner
        sample = make(1)
    """,
    "recursion between functions": """
        def even(n): return n == 0 or odd(n - 1)
        def odd(n): return n != 0 and even(n - 1)
        def sample(i): return even(i)
    """,
    "a local class and super": """
        def build(offset):
            class Base:
                def get(self, i): return i + offset
            class Child(Base):
                def get(self, i): return 2 * super().get(i)
            return Child()
        sample = build(5).get
    """,
    "a closure that leads to itself, and a global": """
        STEPS = list(range(9))
        def build():
            def total(n): return STEPS[n] + (n and total(n - 1))
            return total
        sample = build()
    """,
    "dataclasses": """
        import dataclasses
        @dataclasses.dataclass(frozen=True, order=True, slots=True)
        class Box:
            size: int
            tags: list = dataclasses.field(default_factory=list)
        LIMIT = Box(2)
        def sample(i): return dataclasses.asdict(dataclasses.replace(Box(0), size=i)), Box(i) < LIMIT, Box(i)
    """,
    "enums": """
        import enum
        class Split(str, enum.Enum):
            TRAIN = "train"
            TEST = "test"
            def short(self): return self.value[:2]
        class Flip(enum.Flag):
            X = enum.auto()
            Y = enum.auto()
        Level = enum.IntEnum("Level", "LOW HIGH")
        import datetime
        class Day(datetime.date, enum.Enum): FIRST = 2020, 1, 2
        def sample(i): return Split("test").short(), list(Split)[i % 2], Flip(i), Level(1 + i % 2), Day.FIRST.day
    """,
    "abstract and generic classes": """
        import abc, typing
        T = typing.TypeVar("T")
        class Source(abc.ABC, typing.Generic[T]):
            @abc.abstractmethod
            def get(self, i) -> T: ...
        class Ints(Source[int]):
            def get(self, i): return i
        Source.register(range)
        @typing.runtime_checkable
        class Gets(typing.Protocol):
            def get(self, i): ...
        def sample(i): return Ints().get(i), isinstance(range(1), Source), isinstance(Ints(), Gets), len(Source.__abstractmethods__)
    """,
    "slots": """
        class Point:
            __slots__ = ("x", "__y")
            def __init__(self, x): self.x, self.__y = x, -x
            def y(self): return self.__y
        origin = Point(3)
        def sample(i): return origin.y() + i, hasattr(origin, "__dict__")
    """,
    "metaclass and subclass registries": """
        MADE = []
        class Counting(type):
            def __new__(mcs, name, bases, body, **options):
                MADE.append(name)
                return super().__new__(mcs, name, bases, body, **options)
        class Step(metaclass=Counting):
            known = {}
            def __init_subclass__(cls, key): Step.known[key] = cls
        class Double(Step, key="double"):
            def __call__(self, i): return 2 * i
        def sample(i): return Step.known["double"]()(i), list(MADE), len(Step.known)
    """,
    "global statements": """
        cache = None
        def sample(i):
            global cache
            if cache is None: cache = [3, 1, 4, 1]
            return cache[i]
    """,
    "caching and dispatching decorators": """
        import functools
        @functools.lru_cache(maxsize=None)
        def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
        @functools.singledispatch
        def kind(x): return "other"
        @kind.register
        def _(x: int): return "int"
        class Table:
            @functools.cached_property
            def rows(self): return [fib(n) for n in range(10, 14)]
            @functools.singledispatchmethod
            def size(self, x): return 0
            @size.register
            def _(self, x: str): return len(x)
        table = Table()
        def sample(i): return table.rows[i], kind(i), kind(""), table.size("abc")
    """,
    "named tuples and typed dicts": """
        import collections, typing
        Pair = collections.namedtuple("Pair", "x y", defaults=[0])
        class Row(typing.NamedTuple):
            label: int
            def shifted(self): return self.label + 1
        class Sample(typing.TypedDict):
            row: Row
        def sample(i): return Pair(i), Sample(row=Row(i)), Row(i).shifted()
    """,
    "descriptors and class methods": """
        class Typed:
            def __set_name__(self, owner, name): self.name = name
            def __get__(self, obj, owner): return self.name
        class Config:
            field = Typed()
            @property
            def size(self): return 4
            @classmethod
            def make(cls): return cls()
            @staticmethod
            def twice(i): return 2 * i
        Config.default = Config()
        def sample(i): return Config.make().field, Config.default.size, Config.twice(i)
    """,
    "a model": """
        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 2)
            def forward(self, x): return self.layer(x).relu()
        net = Net().eval()
        net.register_forward_hook(lambda module, args, output: output + 1)
        @torch.no_grad()
        def sample(i): return net(torch.tensor([float(i)])).tolist()
    """,
    "a scripted function": """
        import warnings
        with warnings.catch_warnings(action="ignore"):
            @torch.jit.script
            def norm(x: torch.Tensor): return x / 2
        def sample(i): return norm(torch.tensor(i)).item()
    """,
    "submodules, sentinels and lambdas of libraries": """
        import collections, dataclasses, xml.dom.minidom
        NOTHING = object()
        counts = collections.defaultdict(lambda: 7)
        def sample(i, missing=NOTHING, other=dataclasses.MISSING):
            return missing is NOTHING, other is dataclasses.MISSING, counts[i], xml.dom.minidom.parseString("<a/>").firstChild.tagName
    """,
    "a global found by its name": """
        def flip(i): return -i
        def sample(i): return globals()["fl" + "ip"](i)
    """,
    "an unused method that names what cannot cross": """
        stream = (i for i in range(3))
        class Rows:
            def get(self, i): return i
            def preview(self): return next(stream)
        sample = Rows().get
    """,
    "what a cache holds": """
        import functools, random
        def draw(*args, **options): return random.random()
        caches = [functools.lru_cache(size, typed)(draw) for size in (None, 9) for typed in (False, True)]
        def sample(i): return [(cache(), cache(1), cache((1, 2)), cache(1, 2.0, key="a")) for cache in caches]
        sample(0)
    """,
    "the identity of NaN": """
        import math
        cells, codes, long = ["a", np.nan, math.nan, float("nan")], {np.nan: 0}, [np.nan] * 20_000
        def sample(i): return cells[i] is np.nan, cells[i] is math.nan, codes.get(cells[i]), long[i] is np.nan
    """,
    "wrappers and attribute dicts": """
        class Wrapper:
            def __init__(self, inner): self.inner = inner
            def __getattr__(self, name): return getattr(self.inner, name)
        class Options(dict):
            def __init__(self, **values): super().__init__(values); self.__dict__ = self
        wrapped, options = Wrapper([1, 1, 2]), Options(size=3)
        def sample(i): return wrapped.count(i), options.size, vars(options) is options
    """,
    "a scripted module": """
        import warnings
        with warnings.catch_warnings(action="ignore"): scripted = torch.jit.script(torch.nn.Linear(1, 1))
        def sample(i): return scripted(torch.ones(1) * i).item()
    """,
    "a global found through the module": """
        def flip(i): return -i
        def sample(i): return getattr(sys.modules[__name__], "fl" + "ip")(i)
    """,
    "exceptions": """
        class Damaged(ValueError):
            def __init__(self, path, code): super().__init__(path); self.code = code
        def sample(i):
            try: raise Damaged("a", i)
            except Damaged as error: return error.code
    """,
}
if sys.version_info >= (3, 12):
    CODE["type parameters"] = """
        type Index = int
        class Holder[T]:
            def get[U](self, i: Index) -> T: return i
        def sample(i): return Holder[int]().get(i)
    """


@pytest.mark.parametrize("heading", ["", "%%worker_safe\n"], ids=["plain", "marked"])
@pytest.mark.parametrize("name", CODE)
def test_code(nb, name, heading):
    if "jit.script" in CODE[name] and not nb.value("hasattr(torch.jit, 'script')"):
        pytest.skip("this torch has no TorchScript")
    nb.run(heading + textwrap.dedent(CODE[name]).lstrip())
    nb.run("agree(sample)", "assert list(DataLoader(range(4), None, num_workers=2, collate_fn=sample))")


def test_globals_are_those_at_the_start_of_each_epoch(nb):
    nb.run("table, SCALE = [1, 2], 1", "loader = DataLoader(Each(lambda i: table[i] * SCALE, 2), None, num_workers=2)")
    assert nb.value("list(loader)") == [1, 2]
    nb.run("table[0], SCALE = 5, 10", "running = iter(loader)", "SCALE = 0")
    assert nb.value("(list(running), list(loader))") == ([50, 20], [0, 0])


def test_notebook_types_come_home_as_the_kernels_own(nb):
    nb.run("""
        import enum
        class Colour(enum.Enum): RED = 1
        class Sample:
            def hello(self): return "old"
        def local():
            class Hidden: pass
            return Hidden
        Old, Hidden, method = Sample, local(), Sample.hello
        # %%
        class Sample: pass
        # %%
        (old, new, hidden, colour), *_ = load(lambda i: (Old(), Sample(), Hidden(), Colour.RED))
        assert (type(old), type(new), type(hidden), colour) == (Old, Sample, Hidden, Colour.RED)
        assert Old.hello is method
    """)


def test_a_subclass_with_its_own_context_collate_and_init(nb):
    nb.run("""
        class Loader(DataLoader):
            def __init__(self, dataset):
                def init(worker): get_worker_info().dataset.length = worker
                super().__init__(dataset, 2, num_workers=2, collate_fn=self.add, worker_init_fn=init, multiprocessing_context="spawn")
            def add(self, rows): return sum(rows), get_worker_info().dataset.length
    """)
    assert nb.value("list(Loader(Each(abs)))") == [(1, 0), (5, 1)]


def test_seeds_and_order_are_torchs(nb):
    nb.run("""
        import random
        from random import random as bound
        def epoch():
            torch.manual_seed(0)
            return load(lambda i: (i, get_worker_info().id, torch.rand(1).item(), np.random.rand(), bound()), shuffle=True)
        first = epoch()
        assert first == epoch() and len({row[2:] for row in first}) == 4 and [row[1] for row in first] == [0, 1, 0, 1]
        assert len({row[4] for row in first}) == 4
    """)


def test_a_stream_that_ends_unevenly(nb):
    nb.run("""
        class Uneven(IterableDataset):
            def __iter__(self): return (torch.tensor(i) for i in range(3 * get_worker_info().id))
    """)
    assert nb.value("[int(t) for t in load(Uneven(), 3)]") == [0, 0, 1, 1, 2, 2, 3, 4, 5]


def test_after_reset_and_with_an_editors_file(nb):
    nb.run("%reset -f", "__file__ = 'no such notebook.py'\nimport multiprocessing, torch")
    assert nb.value("list(torch.utils.data.DataLoader([1], None, num_workers=1, collate_fn=lambda x: -x))") == [-1]
    nb.run(
        "child = multiprocessing.Process(target=lambda: None); child.start(); child.join(60); assert child.exitcode == 0"
    )


def test_a_singleton_and_weak_proxies(nb):
    nb.run("""
        import weakref
        class Config:
            only = None
            def __new__(cls):
                cls.only = cls.only or super().__new__(cls)
                return cls.only
        config = Config()
        config.size = 3
        proxies = weakref.proxy(config), weakref.proxy(Each(abs))
    """)
    assert nb.value("agree(lambda i: (Config() is config, proxies[0].size))") == [(True, 3)] * 4


def test_a_class_has_its_subclasses_in_their_order(nb):
    nb.run("""
        class Step: pass
        class Double(Step):
            def __call__(self, x): return x * 2
        class Shift(Step):
            def __call__(self, x): return x + 1
        class Stepping(Each):
            def __getitem__(self, x):
                for step in Step.__subclasses__(): x = step()(x)
                return x
    """)
    assert nb.value("agree(Stepping(Shift()))") == [1, 3, 5, 7]


def test_a_vocabulary_that_counts_itself_and_a_vectorized_function_that_has_run(nb):
    nb.run("""
        import collections
        vocab = collections.defaultdict()
        vocab.default_factory = vocab.__len__
        double = np.vectorize(lambda n: 2 * n, otypes=[int])
        double([vocab[word] for word in "abcd"])
    """)
    assert nb.value("agree(lambda i: (int(double(vocab['abcd'[i]])), vocab['new']))") == [
        (0, 4),
        (2, 4),
        (4, 4),
        (6, 4),
    ]


@pytest.mark.parametrize("test", ["split is 'train'", "'train' is split", "not (split is not 'train')"])
@pytest.mark.parametrize("repeats", [1, 5000])
def test_a_string_that_is_compared_with_is(nb, test, repeats):
    nb.run(f"""
        import pathlib
        rows = [(pathlib.Path("a"), split) for split in ("train", "test", "".join("train"), "train")] * {repeats}
        def sample(i):
            split = rows[i][1]
            if {test}: return True
            return False
    """)
    assert nb.value("agree(sample)") == [True, False, False, True]


def test_hashed_nodes_that_hold_each_other_in_sets_are_told_with_a_fix(spawn):
    spawn.run("""
        class Node:
            def __init__(self, *place): self.place, self.near = place, set()
            def __hash__(self): return hash(self.place)
            def __eq__(self, other): return self.place == other.place
        nodes = [Node(i, 0) for i in range(4)]
        for i, node in enumerate(nodes): node.near.update(nodes[:i:2], nodes[i + 1 :])
    """)
    assert "Fix: Keep them in lists" in spawn.fails("load(lambda i: Node(1, 0) in nodes[i].near)")
    spawn.run("for node in nodes: node.near = list(node.near)")
    assert spawn.value("agree(lambda i: Node(1, 0) in nodes[i].near)") == [True, False, False, False]
