"""`%%worker_safe`."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import python

pytestmark = pytest.mark.core
WHERE = "sys._getframe().f_globals.get('__file__')"


def sidecar_of(kernel, name):
    return Path(kernel.value(f"sys.modules[{name}.__module__].__file__"))


def test_the_body_behaves_as_a_plain_cell(spawn):
    result = spawn.execute("""
        %%worker_safe
        import asyncio
        !echo from the shell
        %time half = 21
        await asyncio.sleep(0)
        def line(): return sys._getframe().f_lineno
        2 * half, line()
    """)
    assert result.value == "(42, 6)"
    assert "from the shell" in result.text
    assert spawn.fails("%%worker_safe\ndef kept(): return 1\n1 / 0\ndef lost(): pass").startswith("ZeroDivisionError")
    assert spawn.value("(kept(), 'lost' in globals())") == (1, False)
    assert spawn.fails("%%worker_safe\ndef broken(:").startswith("SyntaxError")


@pytest.mark.parametrize(
    "heading",
    ["%%worker_safe", "# nbsafe: worker_safe", "#@title Data\n# nbsafe: worker_safe", "%%time\n%%worker_safe",
     "%%worker_safe\n%%time", "%%capture\n%%worker_safe", "\n%%worker_safe  "],
)  # fmt: skip
def test_ways_to_mark_a_cell(spawn, heading):
    spawn.run(f"{heading}\ndef where(i): return open and {WHERE}")
    assert spawn.value("list(DataLoader([0], None, num_workers=1, collate_fn=where))") == [
        str(sidecar_of(spawn, "where"))
    ]


def test_it_is_a_registered_magic(spawn):
    spawn.run("get_ipython().run_cell_magic('worker_safe', '', 'def marked(): pass')")
    assert spawn.value("marked.__module__").startswith("__nbsafe__.")
    assert "[NAME [--keep" in spawn.value("get_ipython().find_cell_magic('worker_safe').__doc__")


def test_the_text_of_a_sidecar(spawn, snapshot):
    spawn.run('''
        from dataclasses import dataclass
        import json, math
        SIZE, UNUSED = 8, 9
        TOKEN = os.getenv("NBSAFE_NO_SUCH", "none")
        # %%
        %%worker_safe shapes
        print("side effect")

        # One turn.
        @dataclass
        class Circle:
            """笔记"""
            radius: float = SIZE

            async def area(self):
                return math.pi * self.radius**2  # as written

        try:
            import no_such_library
        except ImportError:
            print("falling back")
            def login(): return TOKEN
        halve = lambda x: np.divide(x, 2)
    ''')
    assert (spawn.folder / "shapes.py").read_text(encoding="utf-8") == snapshot


def test_a_sidecar_imports_without_nbsafe_and_runs_nothing_else(spawn):
    spawn.run("""
        from __future__ import annotations
        import pickle
        STEP = 3
        class Base:
            def __call__(self, x: Unknown): return x + STEP
        # %%
        %%worker_safe
        with open("ran.txt", "a") as log: log.write("x")
        if sys.version_info >= (3,):
            class Step(Base): pass
        else:
            class Step: pass
        # %%
        %%worker_safe
        def check(step): return isinstance(step, Base), step(1)
        # %%
        with open("saved.pickle", "wb") as file: pickle.dump((check, Step()), file)
    """)
    script = "import pickle, sys; sys.modules['nbsafe'] = sys.modules['IPython'] = None\n"
    script += "check, step = pickle.load(open('saved.pickle', 'rb')); print(check(step))"
    assert python("-c", script, folder=spawn.folder).strip() == "(True, 4)"
    assert (spawn.folder / "ran.txt").read_text() == "x"
    assert (spawn.folder / "__nbsafe__" / ".gitignore").read_text() == "*\n"


@pytest.mark.parametrize(
    ("change", "expected", "imports"),
    [
        ("pass", 2, True),
        ("SCALE = 5", 5, False),
        ("TABLE[0] = 4", 8, False),
        ("def helper(): return -1", -2, False),
        ("Scaled.offset = 10", 12, False),
        ("Scaled.value = lambda self: 7", 7, False),
        ("import shutil; shutil.rmtree('__nbsafe__')", 2, False),
        ("open(sys.modules[Scaled.__module__].__file__, 'a').write('SCALE = 0')", 2, False),
    ],
)
@pytest.mark.parametrize("is_one_statement", [False, True])
def test_workers_import_a_sidecar_only_while_it_says_what_the_notebook_says(
    spawn, change, expected, imports, is_one_statement
):
    lines = [change, "batches = list(DataLoader(Scaled(), None, num_workers=1))"]
    spawn.run(
        "SCALE, TABLE = 2, [1]\ndef helper(): return TABLE[0]",
        f"""
        %%worker_safe
        class Scaled(Dataset):
            offset = 0
            def __len__(self): return 1
            def value(self): return helper() * SCALE + self.offset
            def __getitem__(self, i): return self.value(), {WHERE} is not None
        """,
        *(["\n    ".join(["for epoch in range(1):", *lines])] if is_one_statement else lines),
    )
    assert spawn.value("batches") == [[expected, imports]]


def test_a_class_attribute_that_is_replaced_by_its_namesake_reaches_workers(spawn):
    spawn.run("""
        from math import sqrt
        import cmath
        # %%
        %%worker_safe
        class Roots(Dataset):
            take = sqrt
            def __len__(self): return 1
            def __getitem__(self, i): return str(self.take(4))
        # %%
        Roots.take = cmath.sqrt
    """)
    assert spawn.value("list(DataLoader(Roots(), None, num_workers=1))") == ["(2+0j)"]


def test_a_decorator_of_the_users_runs_once_whatever_its_name(spawn):
    spawn.run("""
        %%worker_safe
        def final(function):
            with open("ran.txt", "a") as file: file.write("x")
            return function
        @final
        def double(i): return 2 * i
    """)
    assert spawn.value("load(double)") == [0, 2, 4, 6]
    assert (spawn.folder / "ran.txt").read_text() == "x"


def test_instances_of_earlier_runs_still_work_and_pickle(nb):
    cell = "%%worker_safe\nclass Version:\n    def __call__(self, i): return {}"
    nb.run(cell.format(1), "first = Version()", cell.format(2), "second = Version()", cell.format(2))
    assert nb.value("agree(lambda i: [first, second, Version(), first][i](i))") == [1, 2, 2, 1]
    nb.run("import pathlib, pickle\npathlib.Path('both').write_bytes(pickle.dumps((first, second)))")
    assert (
        python("-c", "import pickle; print([v(0) for v in pickle.load(open('both', 'rb'))])", folder=nb.folder)
        == "[1, 2]\n"
    )


def test_introspection_of_a_marked_class(spawn):
    spawn.run("""
        import inspect, typing
        from pathlib import Path
        # %%
        %%worker_safe
        class Record:
            where: "Path"
            def name(self): return "source"
        # %%
        assert typing.get_type_hints(Record) == {"where": Path}
        assert inspect.getsource(Record).startswith("class Record:") and "source" in inspect.getsource(Record.name)
    """)


def test_a_checkpoint_opens_after_a_restart(new_kernel):
    kernel = new_kernel()
    cell = "%%worker_safe\nclass Net(torch.nn.Module):\n    def forward(self, x): return x + {}"
    kernel.run("import torch", cell.format(1), "torch.save(Net(), 'net.pt')", cell.format(2))
    kernel.stop()
    kernel = new_kernel()
    kernel.run("import os, torch; os.mkdir('elsewhere'); os.chdir('elsewhere')")
    assert kernel.value("torch.load('../net.pt', weights_only=False)(1)") == 2


def test_cloudpickle_still_takes_marked_code_with_todays_globals(spawn):
    cell = "%%worker_safe\ndef scaled(x): return x * SCALE"
    spawn.run("import cloudpickle; SCALE = 3", cell, "earlier = scaled", cell, "SCALE = 10")
    spawn.run("with open('f.pickle', 'wb') as file: cloudpickle.dump((earlier, scaled), file)")
    script = "import pickle; print([f(1) for f in pickle.load(open('f.pickle', 'rb'))])"
    assert python("-c", script, folder=spawn.folder).strip() == "[10, 10]"


@pytest.mark.parametrize(
    "line", ["--force", "one two", "2fast", "class", "data.py", "../up", "mine", "json", "numpy", "edited", "taken"]
)
def test_a_bad_first_line_gets_one_line_and_changes_nothing(spawn, snapshot, line):
    (spawn.folder / "mine.py").write_text("precious = 1\n")
    (spawn.folder / "taken").mkdir()
    spawn.run("%%worker_safe edited\ndef f(): pass", "with open('edited.py', 'a') as file: file.write('# mine')")
    before = {path: path.read_bytes() for path in spawn.folder.rglob("*") if path.is_file()}
    assert spawn.fails(f"%%worker_safe {line}\ndef new(): pass") == snapshot
    assert {path: path.read_bytes() for path in spawn.folder.rglob("*") if path.is_file()} == before


def test_a_cell_with_nothing_to_write(spawn, snapshot):
    assert spawn.fails("%%worker_safe") == spawn.fails("%%worker_safe\n# later") == snapshot(name="empty")
    assert spawn.run("%%worker_safe\nprint(1)") == snapshot(name="no definition")
    assert list(spawn.folder.iterdir()) == []


def test_a_named_sidecar_is_replaced_and_says_what_it_lacks(spawn, snapshot):
    spawn.run("%%worker_safe tools\ndef f(): return 1", "%%worker_safe tools\ndef f(): return 2")
    assert python("-c", "import tools; print(tools.f())", folder=spawn.folder).strip() == "2"
    assert (
        spawn.run("table = np.random.default_rng().random(3000)", "%%worker_safe tools\ndef f(): return table[0]")
        == snapshot
    )


def test_an_edited_sidecar_is_not_overwritten(spawn):
    spawn.run(cell := "%%worker_safe\ndef f(): return 'edited later'")
    (path := sidecar_of(spawn, "f")).write_text("mine = 1\n")
    assert "was edited by hand" in spawn.fails(cell)
    assert path.read_text() == "mine = 1\n"


def test_a_folder_that_cannot_take_sidecars(spawn):
    (spawn.folder / "__nbsafe__").write_text("a file of the user's")
    spawn.run(f"%%worker_safe\ndef elsewhere(i): return {WHERE}")
    path = sidecar_of(spawn, "elsewhere")
    assert spawn.folder not in path.parents
    assert spawn.value("list(DataLoader([0], None, num_workers=1, collate_fn=elsewhere))") == [str(path)]
    assert sys.platform == "win32" or os.stat(path.parent.parent).st_mode & 0o077 == 0


def test_two_kernels_in_one_folder(new_kernel, folder):
    cells = [f"%%worker_safe\ndef f(): return {number}" for number in range(20)]
    with ThreadPoolExecutor() as threads:
        assert list(threads.map(lambda kernel: kernel.run(*cells), [new_kernel(), new_kernel()])) == ["", ""]
    assert len(list((folder / "__nbsafe__").iterdir())) == 20 + len([".gitignore"])


def test_a_lambdas_new_name_is_no_change_to_what_holds_it(spawn):
    spawn.run("%%worker_safe steps_data\nsteps = [abs, lambda x: x * 2]")
    shown = spawn.run("%%worker_safe steps_data\nboth = {'train': steps}")
    assert "not in the sidecar" not in shown and "both" in shown


def test_workers_see_a_module_that_was_given_to_a_marked_class_later(spawn):
    spawn.run("import cmath, math", """
        %%worker_safe
        class Roots(torch.utils.data.Dataset):
            backend = math
            def __len__(self): return 1
            def __getitem__(self, i): return self.backend.sqrt(4)
    """, "Roots.backend = cmath")  # fmt: skip
    assert spawn.value("repr(agree(Roots()))") == "[(2+0j)]"
