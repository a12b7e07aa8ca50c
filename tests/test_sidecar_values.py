"""A sidecar gives a script what the notebook has, or says why it cannot."""

import ast
import os
import random
import re
import sys

import pytest
from harness import python

pytestmark = pytest.mark.core
# It describes a value by its content, in the kernel and in a script alike.
DESCRIBE = """
def describe(value):
    if isinstance(value, dict): return {key: describe(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)): return [describe(item) for item in value]
    if isinstance(value, type): return describe(value())
    if callable(value): return "gives", describe(value(1))
    return describe(vars(value)) if hasattr(value, "__dict__") else repr(value)
"""


def script(folder, source):
    return python("-c", f"import sys; sys.modules['nbsafe'] = None\n{source}", folder=folder).strip()


def in_a_script(folder, names):
    """Each name's description, or the words with which importing it failed. The names are asked for in this order."""
    source = f"""{DESCRIBE}
import data
found = {{}}
for name in {names!r}:
    try: found[name] = describe(getattr(data, name))
    except ImportError as error: found[name] = "failed: " + str(error)
print("<found>", found)"""
    return ast.literal_eval(script(folder, source).partition("<found>")[2].strip())


def all_marked(notebook):
    cells = notebook.replace("%%worker_safe data\n", "").split("# %%\n")
    return "# %%\n".join(f"%%worker_safe data\n{cell}" for cell in cells)


MARKED = {
    "an edit through a function": "cfg = {'n': 1}\ndef double(c): c['n'] *= 2\ndouble(cfg)\n# %%\nx = [cfg]",
    "an edit through another name": "steps = [1]\nheld = {'steps': steps}\n# %%\nsteps.append(2)\ndel steps\n# %%\nx = held",
    "one record of many edited": "rows = [{'y': n != 2377} for n in range(5000)]\nfor row in rows:\n    if not row['y']: row['y'] = 9\n# %%\nx = rows[2377]",
    "one item of many edited by a library": "import operator\nrows, items = np.ones(200_000), [1] * 5000\nrows[12346] = np.nan\nnp.nan_to_num(rows, copy=False);\noperator.setitem(items, 2377, 0)\n# %%\nx = float(rows.sum()), sum(items)",
    "an output array by position": "rows = np.zeros(5_000_000)\n# %%\nfirst = np.add(rows, 1, rows)[:2].tolist()\n# %%\nx = float(rows[77])",
    "an edit through a view": "rows = np.ones(300)\n# %%\npart = rows[70:80]\n# %%\npart[7] = 0\n# %%\nx = float(rows[77])",
    "an edit of a tensor through numpy": "rows = torch.ones(300)\nview = rows.numpy()\nview[77] = 0\n# %%\nx = float(rows[77])",
    "an edit by a helper that prints": "rows = np.ones(300)\ndef zero(a):\n    print(1, file=sys.stderr); a[70:].fill(0); return 1\nzero(rows)\n# %%\nx = float(rows[77])",
    "a list that holds itself": "rows = [1]\nrows.append(rows)\n# %%\nrows[0] = 2\nx = rows[1][1][0]",
    "an iterator that was moved on": "import csv\nreader = csv.reader(['name', 'a', 'b'])\nheader = next(reader)\nnext(reader)\nrows = list(reader)\n# %%\nx = rows",
    "a name rebound after its use": "n = 1\nfirst = [n]\nn = 2\n# %%\nx = first, n",
    "a loop": "x = {}\nfor size in (1, 2):\n    print(size)\n    x[size] = size * size",
    "a loop's variable": "for n in range(3): pass\nx = n",
    "a branch that was not taken": "x = [1]\nif len(x) > 5: x = [2]\n# %%\nx.append(3)",
    "a module's name reused": "import json\njson = json.dumps([1])\nx = json",
    "a seed": "import random\nrandom.seed(3)\nfirst = random.random()\n# %%\nx = random.random()",
    "a timed cell": "%%time\nn = 2\nm = [n]\nm.append(5)\n# %%\n%time x = m * n",
    "a global that a function fills": "seen = {}\ndef keep(f): seen[f.__name__] = f(1)\n# %%\n@keep\ndef one(n): return n\nx = seen",
    "an annotation and a long string": 'x: list = list("""a\n b""")',
    "a library's setting": "torch.set_default_dtype(torch.float64)\nx = str(torch.ones(1).dtype)\n# %%\n# nothing\nx += ''",
    "a tensor that has no memory of its own": "masked = torch.masked.masked_tensor(torch.ones(600, 600), torch.ones(600, 600) > 0)\nx = list(masked.shape)",
    "an edit inside display": "x = [1, 2]\ndisplay(x.pop())",
    "an edit that changes nothing the second time": "x = [3, 1]\n# %%\nx.pop() if len(x) > 1 else 0\n# %%\nx.pop() if len(x) > 1 else 0",
}  # fmt: skip
SUPPLIED = {
    "a star import": "from math import *\n# %%\n%%worker_safe data\nx = floor(pi)",
    "a cycle between cells": "def even(n): return n == 0 or odd(n - 1)\n# %%\n%%worker_safe data\ndef odd(n): return n != 0 and even(n - 1)\nx = odd(3)",
    "a folder on the path": "os.mkdir('src'); open('src/far.py', 'w').write('N = 4')\nsys.path.append(os.path.abspath('src'))\nimport far\n# %%\n%%worker_safe data\nx = far.N",
    "a class with edited attributes": "class CFG:\n    size, rate = 1, 2\n    names = ['a']\nCFG.size = 4; CFG.names.append('b'); CFG.new = 5\n# %%\n%%worker_safe data\nx = CFG.size, CFG.rate, CFG.names, CFG.new",
    "a class made from a number that has changed": "N = 1\nclass CFG: size = N\nN = 2\n# %%\n%%worker_safe data\nx = CFG.size, N",
    "a dataclass and an enum": "import dataclasses, enum\nclass Pool(enum.Enum): MAX = 1\n@dataclasses.dataclass\nclass Cfg:\n    pool: Pool = Pool.MAX\n    size: int = 1\ncfg = Cfg(); cfg.size = 7\n# %%\n%%worker_safe data\nx = cfg.size, cfg.pool.name",
    "numbers that were computed": "mean = np.random.rand(3).astype('float32'); std = torch.rand(2); kind = torch.float16; top = np.float32(0.1), float('inf')\n# %%\n%%worker_safe data\nx = repr((mean, mean.tolist(), std.tolist(), kind, top))",
    "a value as each cell found it": "n = 1\n# %%\n%%worker_safe data\nfirst = [n]\n# %%\nn = 2\n# %%\n%%worker_safe data\nx = first, n",
    "a class's attributes as each cell found them": "class CFG: fold = 0\n# %%\n%%worker_safe data\na = [CFG.fold]\n# %%\nCFG.fold, CFG.new = 2, 1\n# %%\n%%worker_safe data\nb = [CFG.fold, CFG.new]\n# %%\nclass CFG: fold = 0\n# %%\n%%worker_safe data\nx = a, b, CFG.fold, hasattr(CFG, 'new')",
    "a class's attribute that is replaced later": "import collections\nclass CFG:\n    size = 2\n    window = collections.deque(maxlen=size)\n# %%\n%%worker_safe data\ndef size(): return CFG.size\na = size()\n# %%\nCFG.window = None\n# %%\n%%worker_safe data\nx = a, CFG.window",
    "a name that a branch leaves alone": "x = 5\n# %%\n%%worker_safe data\nif x > 9: x = 0",
    "seeds of all three generators": "import random\nSEED = 7\nrandom.seed(SEED); np.random.seed(SEED); torch.manual_seed(SEED)\n# %%\n%%worker_safe data\nx = random.random(), np.random.rand(), torch.rand(()).item()",
    "a definition after a failure": None,
}  # fmt: skip


@pytest.mark.parametrize("name", MARKED | SUPPLIED)
def test_a_script_gets_the_notebooks_value(spawn, name):
    notebook = all_marked(MARKED[name]) if name in MARKED else SUPPLIED[name]
    if notebook is None:
        spawn.fails("def f(): return 1\n1 / 0\ndef f(): return 2")
    shown = spawn.run(notebook or "%%worker_safe data\nx = f()", "torch.set_default_dtype(torch.float32)")
    assert "wrote data.py with" in shown and "not in the sidecar" not in shown
    spawn.run(DESCRIBE)
    assert in_a_script(spawn.folder, ["x"]) == {"x": spawn.value("describe(x)")}


REPORTED = {
    "magic": "made = !echo a\nmade = list(made)",
    "writes files": "def prepare():\n    with open('a.txt', 'w') as file: return file.write('a')\nmade = prepare()",
    "trains": "made = torch.ones(1, requires_grad=True)\nfor _ in range(2):\n    (made * made).sum().backward()\n    made.data -= made.grad\nmade = made.tolist()",
    "no seed repeats": "made = np.random.permutation(9).tolist()",
    "something else each time": "def now(): return time.time()\nmade = now()",
    "whose order differs": "made = list(set('abc'))",
    "goes through a set": "made = __import__('collections').Counter()\nfor text in ('abc', 'bcd'): made.update(set(text))",
    "set of strings": "made = list(dict.fromkeys('abc').keys() - {'a'})",
    "draws random numbers": "np.random.seed(0)\nprint(np.random.rand())\nmade = np.random.rand()",
    "connect('a.db')` (cell 3, line 2) writes": "db = __import__('sqlite3').connect('a.db')\nmade = db.execute('select 1').fetchall()",
    "comes from an unmarked cell": "made = table.sum().item()",
    "table comes from": "made = len(table)\ntable = table[:3]",
}  # fmt: skip


@pytest.mark.parametrize("cause", REPORTED)
def test_what_cannot_be_written_is_said_and_its_line_mends_it(spawn, cause):
    spawn.run(DESCRIBE, "table = np.ones(1000)")
    body = f"{REPORTED[cause]}\nx = [made]\nfine = 1"
    said = re.findall(r"nbsafe: .*not in the sidecar, (.*)", spawn.run(f"%%worker_safe data\n{body}"))[0].strip()
    assert cause in said
    assert in_a_script(spawn.folder, ["x", "fine"]) == {"x": f"failed: x is not in the sidecar, {said}", "fine": "1"}
    assert "not in the sidecar" not in spawn.run(re.search("`(%%worker_safe data --keep.*?)`", said)[1] + f"\n{body}")
    assert in_a_script(spawn.folder, ["x"]) == {"x": spawn.value("describe(x)")}


def test_a_value_from_a_function_that_was_defined_again_is_told(spawn):
    first = "%%worker_safe data\nx = norm(1)"
    spawn.run("def norm(n): return n", first, "def norm(n): return -n")
    assert "cell 2 has not run since norm changed" in spawn.run("%%worker_safe data\ny = norm(2)")
    assert "has not run" not in spawn.run(first)
    assert in_a_script(spawn.folder, ["x", "y"]) == {"x": "-1", "y": "-2"}


def test_a_call_that_changes_nothing_of_a_new_object_is_left_out(spawn):
    (spawn.folder / "site-packages").mkdir()
    store = "class Store:\n    def clear(self): open('cleared', 'a').write('x')"
    (spawn.folder / "site-packages" / "stores.py").write_text(store)
    spawn.run("sys.path.append(os.path.abspath('site-packages')); import stores")
    spawn.run("%%worker_safe data\nx = stores.Store()\nx.clear()\nnames = ['a']\nnames.sort()")
    text = (spawn.folder / "data.py").read_text(encoding="utf-8")
    assert "x = stores.Store()" in text and "clear" not in text and "names.sort()" in text


HELPER = """
from types import SimpleNamespace
cfg, sizes, names, level = SimpleNamespace(n=1), {"crop": {"n": 1}}, ["a"], 1
def set_level(n):
    global level
    level = n
history, jitter = [], lambda x: x + __import__("random").random()
def show(): print(level)
def train(): history.append(level)
class Config:
    def apply(self): set_level(7)
def everything(): return cfg.n, sizes, names, level
"""


@pytest.mark.parametrize(
    ("change", "is_written"),
    [
        ("from lib import cfg; cfg.n = 5", True),
        ("lib.sizes['crop']['n'] = 5", True),
        ("lib.show(); lib.train()", True),
        ("from lib import cfg; cfg.loss = torch.nn.MSELoss()", True),
        ("for fold in range(1): lib.history[:] = [fold]", True),
        ("for key in lib.sizes: lib.sizes[key] = 5", False),
        ("lib.names.append('b')", False),
        ("lib.set_level(5)", False),
    ],
)
def test_a_change_to_a_module_of_the_users_is_written_or_refused_until_it_is_marked(spawn, module, change, is_written):
    name = module(spawn, HELPER, installed=False).stem
    change, cell = change.replace("from lib", f"from {name}"), "%%worker_safe data\nx = lib.everything()"
    shown = spawn.run(DESCRIBE, change, cell)
    assert ("not in the sidecar" not in shown) is is_written
    if not is_written:
        assert "mark that cell" in shown and in_a_script(spawn.folder, ["x"])["x"].startswith("failed")
        spawn.run("_ = lib.names.pop()" if "append" in change else "", cell.replace("x =", f"{change}\nx ="))
    assert in_a_script(spawn.folder, ["x"]) == {"x": spawn.value("describe(x)")}


def test_a_marked_call_that_only_changes_a_module_of_the_users_is_written(spawn, module):
    module(spawn, HELPER, installed=False)
    spawn.run("%%worker_safe data\nconfig = lib.Config()\nconfig.apply()\nx = lib.everything()[-1]")
    assert in_a_script(spawn.folder, ["x"]) == {"x": "7"}


def test_a_cell_that_ran_before_a_change_to_a_module_is_told(spawn, module):
    module(spawn, HELPER, installed=False)
    spawn.run("%%worker_safe data\nx = lib.level", "lib.level = 5")
    assert "has not run since lib changed" in spawn.run("%%worker_safe data\ny = lib.level")


@pytest.mark.parametrize("cause", ["draws random numbers", "has been edited"])
def test_a_module_that_a_script_would_get_otherwise_is_refused_and_keep_mends_it(spawn, module, cause):
    file = module(
        spawn,
        "import random\njitter = lambda: random.random()\n"
        + ("rows = [*range(99)]\nrandom.shuffle(rows)\nvalue = rows[:9]" if "draws" in cause else "value = 1"),
        installed=False,
    )
    if "edited" in cause:
        file.write_text("value = 222")
    said = spawn.run(body := "%%worker_safe data\nx = [lib.value]")
    assert cause in said and "line 2, draws" not in said and in_a_script(spawn.folder, ["x"])["x"].startswith("failed")
    spawn.run(body.replace("%%worker_safe data", re.search("`(%%worker_safe data --keep.*?)`", said)[1]), DESCRIBE)
    assert in_a_script(spawn.folder, ["x"]) == {"x": spawn.value("describe(x)")}


def test_an_edit_of_a_mapped_array_is_a_change(spawn):
    spawn.run(
        "np.save('rows.npy', np.ones(4))",
        "%%worker_safe data\nrows = np.load('rows.npy', mmap_mode='c')",
        "rows[0] = 9",
    )
    assert "rows was changed by an unmarked cell" in spawn.run("%%worker_safe data\nx = rows.sum()")


def test_a_namesake_from_another_library_is_a_change(spawn):
    spawn.run("import posixpath, ntpath", "%%worker_safe data\nsteps = [posixpath.join]", "steps[0] = ntpath.join")
    assert "steps was changed by an unmarked cell" in spawn.run("%%worker_safe data\nx = steps[0]('a', 'b')")


def test_no_statement_of_an_unmarked_cell_runs_and_all_cells_to_mark_are_named(spawn):
    cells = ["rows = np.arange(1000)", "size = 3", "rows = rows * 2", "rows[0] = 5", "x = rows[:size].tolist()"]
    first = spawn.value("get_ipython().execution_count")
    spawn.run(*cells[:-1])
    shown = spawn.run(f"%%worker_safe data\n{cells[-1]}")
    assert f"above cell {first}, cell {first + 2}, cell {first + 3}, and run" in shown
    assert "arange" not in (spawn.folder / "data.py").read_text()
    spawn.run(*(f"%%worker_safe data\n{cell}" for cell in cells[:-1]))
    assert spawn.run(f"%%worker_safe data\n{cells[-1]}").startswith("nbsafe: wrote data.py with size, rows, x.")
    assert in_a_script(spawn.folder, ["x"]) == {"x": ["5", "2", "4"]}


def test_a_string_that_no_cell_typed_is_never_written(spawn):
    spawn.run(
        "os.environ['ROWS_KEY'] = '2retnuh'[::-1]; key = os.environ.get('ROWS_KEY').strip(); word = ''.join(reversed('terces'))"
    )
    shown = spawn.run("%%worker_safe data\nx = [key]\ny = [word]", "del os.environ['ROWS_KEY']")
    text = (spawn.folder / "data.py").read_text()
    assert (
        "--keep word" in shown and 'os.environ["ROWS_KEY"]' in text and "hunter2" not in text and "secret" not in text
    )


def test_importing_builds_no_dataset_and_a_checkpoint_needs_no_data(spawn):
    (spawn.folder / "rows.txt").write_text("abc")
    assert spawn.run("""
        import pathlib, pickle
        # %%
        %%worker_safe
        rows = pathlib.Path("rows.txt").read_text()
        class Rows:
            def __init__(self): print("built")
            def __getitem__(self, i): return rows[i]
        train_set = Rows()
        pathlib.Path("saved").write_bytes(pickle.dumps(train_set));
    """) == "built\n"  # fmt: skip
    assert script(spawn.folder, "import pickle; print(pickle.load(open('saved', 'rb'))[1])") == "b"
    (spawn.folder / "rows.txt").unlink()
    assert script(spawn.folder, "import pickle; print(type(pickle.load(open('saved', 'rb'))).__name__)") == "Rows"


def test_lambdas_and_closures_pickle_without_nbsafe(spawn):
    spawn.run("""
        import pathlib, pickle
        SCALE = int("10")
        def shift(by): return lambda x: x + by
        # %%
        %%worker_safe
        steps = {"plain": [lambda x: x * SCALE], "loop": [lambda x, k=k: x * k for k in (2, 3)], "made": [shift(5)]}
        # %%
        pathlib.Path("saved").write_bytes(pickle.dumps(steps))
    """)
    source = "import pickle; again = pickle.loads(pickle.dumps(pickle.load(open('saved', 'rb'))))\n"
    assert script(spawn.folder, source + "print([f(1) for fs in again.values() for f in fs])") == "[10, 2, 3, 6]"


def test_a_lambda_in_a_statement_that_reads_data_opens_without_that_data(spawn):
    (data := spawn.folder / "data.txt").write_text("rows")
    spawn.run(
        "import pathlib, pickle",
        "%%worker_safe\nparts = [pathlib.Path('data.txt').read_text(), lambda x: x + 1]",
        "pathlib.Path('saved').write_bytes(pickle.dumps(parts))",
    )
    data.unlink()
    assert script(spawn.folder, "import pickle; print(pickle.load(open('saved', 'rb'))[1](1))") == "2"


def test_a_later_change_is_told_once_for_a_named_file(spawn):
    cell = "%%worker_safe data\nclass Rows:\n    def __getitem__(self, i): return self.seen.setdefault(i, SIZE)\nrows = Rows(); rows.seen = {}"
    assert spawn.run("SIZE = 1", cell) == "nbsafe: wrote data.py with Rows, rows.\n"
    assert spawn.run("SIZE = 1", "first = rows[0]", "%%worker_safe\ndef unnamed(): return SIZE") == ""
    assert "SIZE changed after data.py was written" in spawn.run("SIZE = 2")
    assert spawn.run("SIZE = 3") == ""
    spawn.run(cell)
    assert script(spawn.folder, "import data; print(data.rows[0])") == "3"


def test_a_cell_that_fails_leaves_the_earlier_file(spawn):
    spawn.run("%%worker_safe data\nx = 1")
    result = spawn.execute("%%worker_safe data\nx = 2\nclass A: pass\n1 / 0")
    assert "data.py was not written" in result.text
    assert script(spawn.folder, "import data; print(data.x)") == "1"


def test_a_secret_in_the_environment_stays_out_of_the_file(spawn):
    shown = spawn.run(
        "os.environ['ROWS_KEY'] = 'hunter2'",
        "%%worker_safe data\nkey = os.environ['ROWS_KEY']",
        "del os.environ['ROWS_KEY']",
    )
    assert "A script must set ROWS_KEY" in shown
    assert "hunter2" not in (spawn.folder / "data.py").read_text()


MODEL = """%%worker_safe
import dataclasses, enum
class Pool(enum.Enum):
    MEAN, MAX = 1, 2
@dataclasses.dataclass
class Config:
    pool: Pool = Pool.MAX
"""
NET = "class Net:\n    def is_max(self, cfg, wanted=Pool.MAX): return cfg.pool is wanted is Pool.MAX\n"


def test_a_checkpoint_loads_with_the_notebooks_definitions(spawn, folder):
    spawn.run(MODEL + NET, "torch.save(Config(), 'config.pt'); torch.save((Net(), Config()), 'net.pt')")
    spawn.run(
        MODEL + NET + "    def added(self): pass", "assert torch.load('config.pt', weights_only=False) == Config()"
    )
    spawn.begin_notebook(folder)
    spawn.run(
        MODEL, "net, cfg = torch.load('net.pt', weights_only=False)", "assert cfg == Config() and net.is_max(cfg)"
    )
    spawn.run("torch.save(net, 'again.pt'); assert agree(lambda i: net.is_max(cfg)) == [True] * 4")
    if spawn.value("torch.__version__ >= '2.6'"):
        spawn.run("with torch.serialization.safe_globals([Config, Pool]): assert torch.load('config.pt') == Config()")
        assert "Unsupported global" in spawn.fails("torch.load('config.pt')")


STATEMENTS = [
    "{a} = [{n}, {n}]",
    "{a} = list({b})",
    "{a} = {b}",
    "{a} = [{b}, size]",
    "{a} += [{n}]",
    "{a}.append(size)",
    "{a}[0] = {n}",
    "{a}.reverse()",
    "size = {n}",
    "size += len({a})",
    "for k in range({n}): {a}.append(k)",
    "if size > {n}: {a} = [size]",
    "grow({a})",
    "def grow(items): items.append(size + {n})",
    "{a} = [lambda x: x + size + {n}]",
    "{a} = [lambda x, k=k: x * k for k in (size, {n})]",
    "class Box:\n    held = {a}\n    def __init__(self): self.size = size",
    "{a} = [Box()]",
    "Box.held = [{n}]",
    "random.seed({n})",
    "{a} = [random.random()]",
    "random.shuffle({a})",
    "{a} = [pathlib.Path('input.txt').read_text()]",
    "{a}.append(pathlib.Path('output.txt').write_text('a'))",
    "del {a}\n{a} = [size]",
    "{a}.append({n}); 1 / 0",
]
START = "import pathlib, random\nsize = 1\np = [1]\nq = [2]\nr = [p]\ndef grow(items): items.append(0)\nclass Box: held = []"


def test_generated_notebooks(spawn, tmp_path):
    """NBSAFE_NOTEBOOKS sets how many."""
    outcomes = []
    for seed in range(int(os.environ.get("NBSAFE_NOTEBOOKS", 10 if sys.platform == "win32" else 40))):
        rng = random.Random(seed)
        (folder := tmp_path / str(seed)).mkdir()
        (folder / "input.txt").write_text("input")
        spawn.begin_notebook(folder)

        def cell(choices, rng=rng):
            texts = rng.choices(choices, k=rng.randint(1, 4))
            return "\n".join(
                text.format(a=rng.choice("pqr"), b=rng.choice("pqr"), n=rng.randrange(4)) for text in texts
            )

        # Each cell has an id, so none is taken for another's second run.
        cells = [START, *(cell(STATEMENTS) for _ in range(rng.randint(1, 5)))]
        cells = [rng.choice(["", "%%worker_safe data\n"]) * ("1 / 0" not in each) + each for each in cells]
        body = f"{cell(STATEMENTS[:-1])}\nx, y = p, [q]\ndef z(_): return r, Box.held"
        cells.append(f"%%worker_safe data\n{body}")
        shown = [spawn.execute(source, cell_id=str(number)).text for number, source in enumerate(cells)]
        story = f"notebook {seed}:\n" + "\n# %%\n".join(cells)
        assert not any("fault of its own" in text for text in shown), story + "".join(shown)
        spawn.run(DESCRIBE)
        for name, found in in_a_script(folder, rng.sample(["x", "y", "z"], 3)).items():
            outcomes.append(is_equal := not str(found).startswith("failed: "))
            if is_equal:
                assert found == spawn.value(f"describe({name})"), f"{name} in {story}"
            else:
                assert found.partition(", because ")[2].partition(" Fix: ")[0] in "".join(shown), f"{name} in {story}"
    print(f"{sum(outcomes)} names were equal, and {outcomes.count(False)} reported")
    assert 0.3 < sum(outcomes) / len(outcomes) < 1
