"""The language's newer features cross to workers, from a plain cell and from a marked one."""

import sys

import pytest

pytestmark = pytest.mark.core
# The oldest Python that has the feature, and a cell that defines `sample`.
FEATURES = {
    "type parameters": ((3, 12), """
        class Box[T: int, *Rest, **Call]:
            def __init__(self, item: T): self.item = item
            def map[U](self, change) -> "Box[U]": return Box(change(self.item))
        def first[T](items: list[T]) -> T: return items[0]
        def sample(i): return first([Box(i).map(str).item]), str(Box.__type_params__), str(first.__type_params__)
    """),
    "a recursive alias": ((3, 12), """
        type Tree[T] = T | list[Tree[T]]
        type Json = int | list[Json] | dict[str, Json]
        def sample(i, tree: Tree[int] = 0): return str(Json.__value__), Tree.__name__
    """),
    "defaults of type parameters": ((3, 13), """
        class Box[T = int]: pass
        def sample(i): return Box.__type_params__[0].__default__, str(Box[str].__args__)
    """),
    "deferred annotations": ((3, 14), """
        import dataclasses, typing
        @dataclasses.dataclass
        class Node:
            value: int
            after: Node | None = None
            owner: NeverDefined = None
        class Pair(typing.NamedTuple):
            node: Node
            later: Later
        class Options(typing.TypedDict):
            size: Later
        class Later: pass
        def helper(node: Node, other: NeverDefined = 0) -> Later: return node.value
        def sample(i): return dataclasses.asdict(Node(i, Node(1))), Pair(helper(Node(i)), 2), Options(size=i), typing.get_type_hints(Pair)["later"] is Later
    """),
    "template strings": ((3, 14), """
        name = "cat"
        PROMPT = t"a photo of a {name!r:>8}"
        def sample(i): return PROMPT.strings, PROMPT.values, PROMPT.interpolations[0].format_spec, t"{name} {i}".values
    """),
    "lazy imports": ((3, 15), """
        lazy import colorsys
        lazy from fractions import Fraction
        lazy import never_installed
        def sample(i): return colorsys.rgb_to_hsv(i, 1, 1), Fraction(i, 3), i < 0 and never_installed
    """),
    "frozen dicts and sentinels": ((3, 15), """
        UNSET = sentinel("UNSET")
        SCALES = frozendict(small=lambda i: i, none=UNSET)
        def sample(i): return SCALES["small"](i), SCALES["none"] is UNSET
    """),
}  # fmt: skip


@pytest.mark.parametrize("heading", ["", "        %%worker_safe"], ids=["plain", "marked"])
@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature(spawn, feature, heading):
    oldest, cell = FEATURES[feature]
    if sys.version_info < oldest:
        pytest.skip("this Python is too old")
    shown = spawn.run(heading + cell, "agree(sample); agree(sample); None")
    assert "lambda" in cell or shown == ""
    spawn.run(
        "import multiprocessing\nwith multiprocessing.Pool(1) as pool: assert repr(pool.map(sample, [1])) == repr([sample(1)])"
    ) if not heading else None


def test_an_epoch_that_the_collector_ends_lets_its_worker_finish_a_file(nb):
    """From Python 3.14 on, a weak reference to garbage is still alive while finalizers run."""
    nb.run("""
        import gc
        def cached(i):
            with open(f"cache{i}", "w") as file:
                time.sleep(i)
                file.write("whole")
        cycle = [iter(DataLoader(Each(cached, 2), None, num_workers=1))]
        cycle.append(cycle)
        next(cycle[0])
        while not os.path.exists("cache1"): time.sleep(0.01)
        del cycle
        gc.collect()
    """)
    assert (nb.folder / "cache1").read_text() == "whole"
    assert nb.value("__import__('multiprocessing').active_children()") == []
