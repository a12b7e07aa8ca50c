"""A sidecar is plain, harmless to import, and free of secrets, and what it refuses it refuses fairly."""

import ast

import pytest
from harness import python

from nbsafe.sidecar import store
from nbsafe.syntax import secrets

pytestmark = pytest.mark.core


def script(kernel, source):
    return python("-c", source, folder=kernel.folder).strip()


def test_a_named_file_has_no_history_and_no_looks(spawn, snapshot):
    (spawn.folder / "rows.txt").write_text("3 1 2")
    spawn.run("""
        from types import SimpleNamespace
        cfg = SimpleNamespace(path="rows.txt")
        cfg.size, cfg.other = 9, 9
        cfg.scale = 32
        cfg.shift = 1
        cfg.scale = 3
        # %%
        %%worker_safe data
        rows = np.loadtxt(cfg.path)
        rows.max()
        # %%
        %%worker_safe data
        # Smallest first.
        rows.sort()
        print(rows)
        # %%
        %%worker_safe data
        def scaled(x): return x * cfg.scale
        # %%
        %%worker_safe data
        first = scaled(rows[0])
    """)
    assert (spawn.folder / "data.py").read_text(encoding="utf-8") == snapshot
    assert script(spawn, "from data import *; print(first, scaled(2))") == "3.0 6"


REFUSED = {
    "writes files": "x = []\nfor name in ['kept.txt']:\n    if len(x) > 5: os.remove(name)\n    x.append(name)",
    "which has changed since": "np.save('a.npy', [1])\nx = np.load('a.npy') * 2\nnp.save('a.npy', [*x, 0])",
    "after a change of folder": "os.mkdir('in'); os.chdir('in'); np.save('a.npy', [1])\nx = np.load('a.npy')\nos.chdir('..')",
    "something else each time": "def drawn(seed=None): return np.random.default_rng(seed).random()\nx = drawn()",
    "set of strings": "class Pets:\n    def __init__(self, names): self.classes = list(set(names))\nx = Pets('abc')",
    "a set of strings": "pets = np.array(['a', 'b'])\nx = np.vectorize({p: i for i, p in enumerate(set(pets))}.get)(pets).tolist()",
    "of strings, whose": "pets, cats = {'a', 'b', 'c'}, {'a'}\nx = list(pets - cats)",
    "whose order differs": "x = np.array(list(set('abc').difference('a')))",
    "each time": "def load():\n    start = time.time(); took = time.time() - start; print(took); return took\nx = load()",
    "time.time()": "class Stamp:\n    def __init__(self, at=0): self.at = time.time()\nx = Stamp()",
    "go another way": "if __name__ == '__main__': x = 1\nelse: x = 2",
    "read in, which has changed": "os.mkdir('in'); np.save('in/a', 1)\nx = os.listdir('in')\ntime.sleep(0.05); np.save('in/b', 1)",
    "no seed repeats": "x = [int(batch) for batch in DataLoader(range(4), shuffle=True)]",
}  # fmt: skip


@pytest.mark.parametrize("cause", REFUSED)
def test_what_would_differ_or_do_harm_is_refused(spawn, cause):
    shown = spawn.run(f"%%worker_safe data\n{REFUSED[cause]}\ny = [x]")
    assert cause in shown and "changed after" not in shown


FAIR = {
    "a look at random rows": "rows = np.full(2, 3)\nprint(np.random.choice(rows))\nx = int(rows.sum())",
    "a set of numbers": "names, out = list('abcd'), {0}\nx = np.sum(list(set(range(len(names))) - out))",
    "a time that is printed": "def load():\n    start = time.time(); took = time.time() - start; print(took, file=sys.stderr); return 6\nx = load()",
    "a display in a function": "def load():\n    display(); return 6\nx = load()",
    "a checkpoint beside the data": "os.mkdir('in'); np.save('in/a', 1)\nx = 6 * ('a.npy' in os.listdir('in'))\ntime.sleep(0.05); torch.save(1, 'in/b.pt')",
    "data that was saved": "rows = np.full(2, 3)\nnp.save('rows.npy', rows)\nx = int(rows.sum())",
}  # fmt: skip


@pytest.mark.parametrize("name", FAIR)
def test_what_is_harmless_is_not_refused(spawn, name):
    assert "not in the sidecar" not in spawn.run(f"%%worker_safe data\n{FAIR[name]}\ny = x")
    assert script(spawn, "from data import y; print(y)").splitlines()[-1] == "6"


@pytest.mark.parametrize("use", ["", "\ndef first(): return order[0]"])
def test_importing_leaves_the_generators_alone(spawn, use):
    spawn.run("import random\ndef seed_all(n): random.seed(n); np.random.seed(n); torch.manual_seed(n)\nseed_all(0)")
    spawn.run("%%worker_safe data\norder = [random.random(), np.random.rand(), torch.rand(()).item()]" + use)
    source = """import random, numpy, torch
def draws(): return random.random(), numpy.random.rand(), torch.rand(()).item()
def seed(): random.seed(5); numpy.random.seed(5); torch.manual_seed(5)
seed(); expected = draws(); seed()
from data import order
print(order, draws() == expected)"""
    assert script(spawn, source) == f"{spawn.value('order')} True"


def test_a_module_that_does_harm_is_not_imported(spawn, module):
    module(spawn, "import shutil\nshutil.rmtree('runs', ignore_errors=True)\nSIZE = 3", installed=False)
    (spawn.folder / "runs").mkdir()
    shown = spawn.run("%%worker_safe data\nx, y = lib.SIZE, 1\nz = 2", "%nbsafe compare data")
    assert "x, y are not in the sidecar" in shown and "line 2, could change files" in shown
    assert script(spawn, "from data import z; print(z)") == "2" and (spawn.folder / "runs").exists()


def test_a_module_that_seeds_leaves_the_importer_alone(spawn, module):
    module(spawn, "import random\nrandom.seed(42)\nSIZE = 3", installed=False)
    spawn.run("%%worker_safe data\nx = lib.SIZE")
    source = "import random; before = random.getstate(); from data import x; print(x, random.getstate() == before)"
    assert script(spawn, source) == "3 True"


def test_a_setting_of_a_library_below_the_one_in_use(spawn, module):
    lower = module(spawn, "IS_LENIENT = False", installed=True).stem
    spawn.run("below = lib", "below.IS_LENIENT = True")
    module(spawn, f"import {lower}\ndef read(): return {lower}.IS_LENIENT", installed=True)
    spawn.run("%%worker_safe data\nx = lib.read()")
    assert script(spawn, "import sys; sys.path.append('site-packages'); from data import x; print(x)") == "True"


def test_a_variable_that_a_cell_set_is_asked_for(spawn):
    spawn.run("os.environ['ROWS_SPLIT'] = 'val'", "%%worker_safe data\nx = os.getenv('ROWS_SPLIT', 'train')")
    assert "had the notebook's ROWS_SPLIT" in spawn.run("%nbsafe compare data", "del os.environ['ROWS_SPLIT']")
    source = "try:\n    from data import x\nexcept AssertionError as error:\n    print(error)"
    assert script(spawn, source) == "Set ROWS_SPLIT, as the notebook did."


def test_a_result_of_a_function_that_plots_is_refused_aloud(spawn):
    spawn.run("class Axes:\n    hist = staticmethod(len)\ndef load(): Axes().hist('a'); return 1")
    assert "x is not in the sidecar" in spawn.run("%%worker_safe data\nx = load()")


def test_secrets_in_other_spellings(spawn):
    shown = spawn.run("""
        OTHER_API_KEY = "in another cell 1"
        def login(user, password): return password
        # %%
        %%worker_safe data
        # password = "in a comment"
        dsn, saved = "host=db password=inaline7 user=me", '{"user": "me", "key": "injson0123456789abcdef"}'
        zip_pwd, page = b"in bytes", 2
        x = [zip_pwd, login("me", "by position"), str("in another cell 1"), f"/rows?token=inaquery0123456789&p={page}"]
    """)
    text = (spawn.folder / "data.py").read_text(encoding="utf-8") + shown
    assert not any(part in text for part in ("in another", "in a comment", "in bytes", "by position", "inaquery"))
    assert "inaline" not in text and "injson" not in text
    assert "gives a script the same data" in spawn.run("%nbsafe compare data")


def test_no_secret_is_written(spawn):
    shown = spawn.run("""
        cfg = {"db": "postgres://me:hunter22@host/db", "pad_token": "<pad>"}
        password = "correct horse"  # not correct horse battery
        stamp = dict(api_key="correct horse", at=time.time())
        # %%
        %%worker_safe data
        def login(): return cfg, password, "correct horse"
        late = stamp
    """)
    text = (spawn.folder / "data.py").read_text(encoding="utf-8") + shown
    assert "<pad>" in text and "hunter22" not in text and "correct horse" not in text
    source = "import os; os.environ.update(DB='d', PASSWORD='p'); import data; print(data.login())"
    assert "DB (for db), PASSWORD (for password)" in shown
    assert script(spawn, source) == "({'db': 'd', 'pad_token': '<pad>'}, 'p', 'p')"


@pytest.mark.parametrize(
    ("source", "is_secret"),
    [
        ("login('hf_' + 'aB3' * 1 + 'x', token='hf_aaaaaaaaaaaaaaaaaaaaB')", True),
        ("key = os.environ.get('WANDB_KEY', '0123456789abcdef0123')", True),
        ("def connect(password='x'): pass", True),
        ("user, pwd = 'me', 'x'", True),
        ("db_pass, API_KEYS = '', ['x']", True),
        ("get(url, auth=('me', 'x'))", True),
        ("connect('DRIVER=a;UID=me;PWD=x;')", True),
        ("query, url = 'select 1 where a;password=?', f'/rows?api_key={key}'", False),
        ("def f():\n    'Try /rows?api_key=Zq81kfLw02mmXa77'", True),
        ("""query, ask = "where qc_pass = 'yes'", 'Say password: "click here"'""", False),
        ("""dsn = f"user='{user}' password='{pw}'" """, False),
        ("eos_token, label_key = '<|endoftext|>', 'category_id'", False),
        ("md5 = '0123456789abcdef0123456789abcdef'", False),
        ("url = f'postgres://{user}:{password}@host'", False),
    ],
)
def test_what_counts_as_a_secret(source, is_secret):
    assert bool(secrets.within(ast.parse(source).body[0])) is is_secret


def test_a_formatter_is_no_edit_and_a_file_that_cannot_be_replaced_stops_no_cell(spawn):
    spawn.run("%%worker_safe data\ndef f(): return ( 'a' )")
    file = spawn.folder / "data.py"
    file.write_bytes(file.read_text().replace("return ( 'a' )", '\n    return "a"').replace("\n", "\r\n").encode())
    assert "wrote data.py" in spawn.run("%%worker_safe data\ndef f(): return 'b'")
    file.write_text(file.read_text().replace("'b'", "'mine'"))
    assert "edited by hand" in spawn.fails("%%worker_safe data\ndef f(): return 'c'")
    assert spawn.value("f()") == "c" and "mine" in file.read_text()


def test_the_meaning_of_a_file():
    same = {
        store.meaning_of(text) for text in ("import b, a\nx=(1,\n2) #why", "import a\nimport b\n\nx = 1, 2  # why\n")
    }
    assert len(same) == 1 and same.isdisjoint(
        map(store.meaning_of, ("import a, b\nx = 1, 2", "import a, b\nx = 1, '2' # why"))
    )


def test_a_second_run_and_a_stale_checkpoint_are_told(spawn):
    spawn.run(
        "import pickle\nSIZE = 1", "%%worker_safe data\nrows = [1]", again := "%%worker_safe data\nrows.append(2)"
    )
    assert "the notebook has another rows than data.py gives" in spawn.run(again)
    assert script(spawn, "from data import rows; print(rows)") == "[1, 2]"
    spawn.run("%%worker_safe\nclass Size:\n    def get(self): return SIZE")
    assert "SIZE changed after the cell that marks Size" in spawn.run("SIZE = 2\nsaved = pickle.dumps(Size())")
