"""What a cell enters in Python's and torch's own tables reaches workers, and is gone again after the epoch."""

import sys

import pytest

pytestmark = pytest.mark.core


def test_a_name_that_a_cell_put_into_sys_modules(nb):
    nb.run("""
        import math, types
        sys.modules["old_math"], sys.modules["old_name"] = math, types.ModuleType("old_name")
        sys.modules["old_name"].K = 2
        stub = sys.modules["unsendable"] = types.ModuleType("unsendable")
        stub.rows = (row for row in "ab")
        def sample(i):
            from old_math import floor
            from old_name import K
            return floor(i * K)
    """)
    assert nb.value("agree(sample)") == [0, 2, 4, 6]
    nb.run("for name in ('old_math', 'old_name', 'unsendable'): del sys.modules[name]")
    assert nb.value("agree(lambda i: 'old_name' in sys.modules)") == [False] * 4


def test_the_classes_that_torch_load_may_make(nb):
    nb.run("""
        class Record: size = 3
        torch.save(Record(), "record.pt")
        def sample(i): return torch.load("record.pt", weights_only=True).size
        with torch.serialization.safe_globals([Record]): sizes = agree(sample)
    """)
    assert nb.value("sizes") == [3] * 4
    assert "Weights only load failed" in nb.fails("load(sample)")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGALRM")
def test_a_handler_for_a_timeout(nb):
    nb.run("""
        import signal
        def give_up(*_): raise TimeoutError
        def sample(i):
            try: signal.setitimer(signal.ITIMER_REAL, 0.01); time.sleep(20)
            except TimeoutError: return i
        earlier = signal.signal(signal.SIGALRM, give_up)
        try: rows = load(sample)
        finally: signal.signal(signal.SIGALRM, earlier)
    """)
    assert nb.value("rows") == [0, 1, 2, 3]


def test_a_class_that_is_registered_with_an_abstract_one(nb):
    nb.run("import collections.abc\n@collections.abc.Mapping.register\nclass Record: pass")
    assert nb.value("agree(lambda i: isinstance(Record(), collections.abc.Mapping))") == [True] * 4


@pytest.mark.parametrize(
    "patch", ["functools.partial(torch.full, fill_value=5)", "mock.Mock(return_value=torch.tensor([5]))"]
)
def test_a_function_of_torchs_that_is_replaced_by_a_callable_object(nb, patch):
    nb.run(f"""
        import functools
        from unittest import mock
        with mock.patch("torch.ones", {patch}): rows = agree(lambda i: int(torch.ones((1,))))
    """)
    assert nb.value("rows") == [5] * 4


def test_the_defaults_of_a_librarys_function(nb):
    nb.run("""
        import textwrap
        def sample(i): return textwrap.wrap("a b")
        stock, textwrap.wrap.__defaults__ = textwrap.wrap.__defaults__, (1,)
        try: narrow = agree(sample)
        finally: textwrap.wrap.__defaults__ = stock
    """)
    assert nb.value("narrow[0], agree(sample)[0]") == (["a", "b"], ["a b"])
