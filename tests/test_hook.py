"""The pre-run hook tells before any iteration, runs no user code, and keeps nothing alive."""

import pytest

pytestmark = pytest.mark.core
MAKE = "DataLoader(Each(lambda i: i), num_workers=1)"


@pytest.mark.parametrize(
    ("building", "using"),
    [
        (f"loader = {MAKE}", "if False: next(iter(loader))"),
        (f"loaders = {{'train': [{MAKE}]}}", "if False: loaders"),
        (f"import types; data = types.SimpleNamespace(train={MAKE})", "if False: data.train"),
        (f"loader = {MAKE}\ndef train(): list(loader)", "if False: train()"),
        (f"loader = {MAKE}", "%%time\nif False: loader"),
    ],
)
def test_it_tells_once_before_a_cell_that_can_reach_the_loader(nb, building, using):
    assert nb.run(building, "unrelated = 1") == ""
    assert ".dataset.function (cell 1, line 1)" in nb.run(using)
    assert "lambda" not in nb.run(using)


def test_a_hostile_namespace(spawn):
    shown = spawn.run("""
        import weakref
        touched = []
        def touch(*args):
            touched.append(args[1:])
            raise RuntimeError
        class Meta(type):
            __getattr__ = __eq__ = __repr__ = touch
            def __hash__(cls): return touched.append("hash") or 1
        class Hostile(metaclass=Meta):
            __getattribute__ = __repr__ = __len__ = __iter__ = __getitem__ = __eq__ = __bool__ = __reduce_ex__ = touch
            __class__ = __dict__ = property(touch)
            def __hash__(self): return 1
        class Sly(dict):
            items = values = keys = __iter__ = __len__ = touch
        hostile, sly, cycle, deep = Hostile(), Sly(a=1), [], []
        cycle.append(cycle)
        for _ in range(10_000): deep = [deep]
        dead = weakref.proxy(Each(abs))
        dataset = Each(abs)
        dataset.parts = [hostile, sly, cycle, deep, dead, {hostile: 1}, Hostile, lambda: 0]
        loader = DataLoader(dataset, num_workers=1)
        touched.clear()
        # %%
        if False: hostile, sly, cycle, deep, dead, loader, Hostile
    """)
    assert ".dataset.parts[7]" in shown
    assert spawn.value("len(touched)") == 0
    spawn.run("del hostile, sly, cycle, deep, dead, loader, dataset, Hostile")


def test_it_keeps_no_dataset_alive(nb):
    nb.run(f"import gc, weakref\nloader = {MAKE}\nalive = weakref.ref(loader.dataset)", "assert list(loader)")
    nb.run("gc.disable()\ndel loader\nis_gone = alive() is None\ngc.enable()", "assert is_gone")


def test_a_front_ends_request_is_no_cell(nb):
    nb.run(f"loader = {MAKE}", "from nbsafe.base.origins import notebook; count = len(notebook.cells)")
    assert nb.silently("_size = len(loader)").text == ""
    assert nb.value("len(notebook.cells) - count") == 0
    assert "lambda" in nb.run("if False: loader")


def test_what_a_magic_runs_is_a_cell(nb):
    nb.run(f"%%capture\nloader = {MAKE}")
    assert ".dataset.function (cell " in nb.run("if False: loader")


@pytest.mark.parametrize("fix", ["db.commit()", "finish()"])
def test_a_cell_that_begins_with_the_fix_gets_no_alarm(spawn, fix):
    spawn.run("""
        import sqlite3
        db = sqlite3.connect("rows.db")
        db.execute("create table rows(n)"), db.execute("insert into rows values(7)")
        def finish(): db.commit()
        def row(i): return db.execute("select n from rows").fetchone()[0]
        loader = DataLoader(Each(row, 1), None, num_workers=1)
    """)
    assert "not committed" not in spawn.run(f"{fix}\nassert list(loader) == [7]")
    spawn.run("db.execute('insert into rows values(8)')")
    assert "not committed" in spawn.run("if False: loader")
