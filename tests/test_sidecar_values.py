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


FAITHFUL = {
    "an edit through a function": "cfg = {'n': 1}\ndef double(c): c['n'] *= 2\ndouble(cfg)\n# %%\n%%worker_safe data\nx = [cfg]",
    "an edit through another name": "steps = [1]\nheld = {'steps': steps}\n# %%\nsteps.append(2)\ndel steps\n# %%\n%%worker_safe data\nx = held",
    "one record of many edited": "rows = [{'y': n != 2377} for n in range(5000)]\nfor row in rows:\n    if not row['y']: row['y'] = 9\n# %%\n%%worker_safe data\nx = rows[2377]",
    "one record of many edited by a function": "rows = [[n] for n in range(5000)]\ndef mend(rows): rows[2377][0] = 0\nmend(rows)\n# %%\n%%worker_safe data\nx = rows[2377]",
    "one item of many edited by a library": "import operator\nimport numpy as np\nrows, items = np.ones(200_000), [1] * 5000\nrows[12346] = np.nan\nnp.nan_to_num(rows, copy=False);\noperator.setitem(items, 2377, 0)\n# %%\n%%worker_safe data\nx = float(rows.sum()), sum(items)",
    "an iterator that was moved on": "import csv\nreader = csv.reader(['name', 'a', 'b'])\nheader = next(reader)\nnext(reader)\nrows = list(reader)\n# %%\n%%worker_safe data\nx = rows",
    "an import that draws": "open('draws.py', 'w').write('import random; random.random(); N = 4')\nfrom draws import N\n# %%\n%%worker_safe data\nx = [N]",
    "a name rebound after its use": "n = 1\nfirst = [n]\nn = 2\n# %%\n%%worker_safe data\nx = first, n",
    "a loop": "%%worker_safe data\nx = {}\nfor size in (1, 2):\n    print(size)\n    x[size] = size * size",
    "a name that only a loop binds": "%%worker_safe data\nfor x in range(3): pass",
    "a cell run twice": "total = [0]\n# %%\ntotal[0] += 1\n# %%\ntotal[0] += 1\n# %%\n%%worker_safe data\nx = total",
    "a branch that was not taken": "x = [1]\nif len(x) > 5: x = [2]\n# %%\n%%worker_safe data\nx.append(3)",
    "an earlier cell that failed": None,
    "a star import": "from math import *\n# %%\n%%worker_safe data\nx = floor(pi)",
    "a module's name reused": "import json\n# %%\n%%worker_safe data\njson = json.dumps([1])\nx = json",
    "a seed": "import random\nrandom.seed(3)\nrandom.random()\n# %%\n%%worker_safe data\nx = random.random()",
    "a timed cell": "%%time\nn = 2\nm = [n]\nm.append(5)\n# %%\n%%worker_safe data\n%time x = m * n",
    "a cycle between cells": "def even(n): return n == 0 or odd(n - 1)\n# %%\n%%worker_safe data\ndef odd(n): return n != 0 and even(n - 1)\nx = odd(3)",
    "a global that a function fills": "seen = {}\ndef keep(f): seen[f.__name__] = f(1)\n# %%\n%%worker_safe data\n@keep\ndef one(n): return n\nx = seen",
    "an annotation and a long string": '%%worker_safe data\nx: list = list("""a\n b""")',
    "a library's setting": "import decimal\ndecimal.getcontext().prec = 3\n# %%\n%%worker_safe data\nx = str(decimal.Decimal(1) / 3)\n# %%\ndecimal.getcontext().prec = 28",
    "a folder on the path": "os.mkdir('src'); open('src/far.py', 'w').write('N = 4')\nsys.path.append(os.path.abspath('src'))\nimport far\n# %%\n%%worker_safe data\nx = far.N",
}


@pytest.mark.parametrize("name", FAITHFUL)
def test_a_script_gets_the_notebooks_value(spawn, name):
    if FAITHFUL[name] is None:
        spawn.fails("n = 1\n1 / 0\nn = 2")
    shown = spawn.run(FAITHFUL[name] or "%%worker_safe data\nx = [n]")
    assert "wrote data.py with" in shown and "not in the sidecar" not in shown
    spawn.run(DESCRIBE)
    assert in_a_script(spawn.folder, ["x"]) == {"x": spawn.value("describe(x)")}


REPORTED = {
    "magic": ("lines = !echo a", "lines"),
    "stopped half way": (None, "half"),
    "writes files": ("def prepare():\n    with open('a.txt', 'w') as file: return file.write('a')\nsize = prepare()", "size"),
    "trains": ("w = torch.ones(1, requires_grad=True)\nfor _ in range(2):\n    (w * w).sum().backward()\n    w.data -= w.grad", "w"),
    "no seed repeats": ("order = np.random.permutation(9)", "order"),
    "something else each time": ("def now(): return time.time()\nstart = now()", "start"),
    "whose order differs": ("classes = list(set('abc'))", "classes"),
    "goes through a set": ("counts = __import__('collections').Counter()\nfor text in ('abc', 'bcd'): counts.update(set(text))", "counts"),
    "set of strings": ("rare = list(dict.fromkeys('abc').keys() - {'a'})", "rare"),
    "draws random numbers": ("import random\nrandom.seed(0)\nopen('draws_too.py', 'w').write('import random; random.random()')\nimport draws_too\ndrawn = random.random()", "drawn"),
    "could not see it": ("import threading\nbox = []\nthreading.Timer(0.3, box.append, [1]).start()\n# %%\ntime.sleep(1)", "box"),
    "`%run`": ("open('setup.py', 'w').write('N = 1')\n%run setup.py", "N"),
    "downloads": ("""
        import http.server, threading, urllib.request
        server = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
        threading.Thread(target=server.handle_request).start()
        address = f"http://127.0.0.1:{server.server_port}"
        page = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address, timeout=30).read()
        server.server_close()
    """, "page"),
}  # fmt: skip


@pytest.mark.parametrize("cause", REPORTED)
def test_what_cannot_be_written_is_said_and_its_fix_works(spawn, cause):
    source, name = REPORTED[cause]
    spawn.run(source) if source else spawn.fails("half = []\nfor n in (1, 0): half.append(1 / n)")
    marked = f"%%worker_safe data\nx = [{name}]\nfine = 1"
    (said,) = re.findall(r"nbsafe: (x is not in the sidecar.*)", spawn.run(marked))
    assert cause in said
    assert in_a_script(spawn.folder, ["x", "fine"]) == {"x": f"failed: {said.strip()}", "fine": "1"}
    if stored := re.search(r"save it with (.*), and read it in a statement of its own: (.*)\.", said):
        assert "not in the sidecar" not in spawn.run(stored[1], stored[2], "%%worker_safe data\ny = x")
    if seed := re.search(r"call (\S+) just before", said):
        assert "not in the sidecar" not in spawn.run(f"{seed[1]}\n{source}", marked)
        assert script(spawn.folder, "import data; print(data.x)") == spawn.value("str(x)")


def test_importing_builds_no_dataset_and_a_checkpoint_needs_no_data(spawn):
    (spawn.folder / "rows.txt").write_text("abc")
    assert spawn.run("""
        import pathlib, pickle
        rows = pathlib.Path("rows.txt").read_text()
        # %%
        %%worker_safe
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

        cells = [cell(STATEMENTS) for _ in range(4)]
        cells = [START, *rng.choices(cells, k=rng.randint(2, 6))]
        cells.append(f"%%worker_safe data\n{cell(STATEMENTS[:-1])}\nx, y = p, [q]\ndef z(_): return r, Box.held")
        shown = [spawn.execute(source).text for source in cells][-1]
        names = rng.sample(["x", "y", "z"], 3)
        spawn.run(DESCRIBE)
        for name, found in in_a_script(folder, names).items():
            outcomes.append(is_equal := not str(found).startswith("failed: "))
            story = f"notebook {seed}, {name}:\n" + "\n# %%\n".join(cells)
            if is_equal:
                assert found == spawn.value(f"describe({name})"), story
            else:
                assert found.partition(", because ")[2].partition(" Fix: ")[0] in shown, story
    print(f"{sum(outcomes)} names were equal, and {outcomes.count(False)} reported")
    assert 0.3 < sum(outcomes) / len(outcomes) < 1
