"""A named file is its marked cells, and `--keep` stores values beside it."""

import shutil
import sys

import pytest
from harness import python

pytestmark = pytest.mark.core
SCALE = "%%worker_safe data\nclass Scale:\n    def __call__(self, x): return x * {}"
SPLIT = """%%worker_safe data --keep train_set val_set
class Numbers(Dataset):
    def __init__(self, step): self.step = step
    def __len__(self): return 50
    def __getitem__(self, i): return self.step(i) * SCALE
train_set, val_set = torch.utils.data.random_split(Numbers(lambda i: i + 1), [45, 5])
"""


def script(kernel, source):
    return python("-c", f"import sys; sys.modules['nbsafe'] = None\n{source}", folder=kernel.folder).strip()


def text_of(kernel, name="data"):
    return (kernel.folder / f"{name}.py").read_text(encoding="utf-8")


def pickles(kernel):
    return sorted(path.name for path in (kernel.folder / "data.data").iterdir() if path.name != ".gitignore")


@pytest.mark.parametrize("has_ids", [True, False])
def test_an_edit_replaces_its_cell_and_names_the_cells_that_have_not_run_since(spawn, has_ids):
    spawn.execute(SCALE.format(2), cell_id="a" if has_ids else None)
    spawn.execute("%%worker_safe data\nstep = Scale()", cell_id="b" if has_ids else None)
    shown = spawn.execute(SCALE.format(3), cell_id="a" if has_ids else None).text
    assert "has not run since Scale changed" in shown and "the older step" in shown
    assert text_of(spawn).count("class Scale") == 1
    assert script(spawn, "import data, pickle; print(pickle.loads(pickle.dumps(data.step))(1))") == "3"
    assert (
        spawn.execute("%%worker_safe data\nstep = Scale()", cell_id="b" if has_ids else None).text.count("nbsafe:") == 1
    )


@pytest.mark.parametrize(
    ("source", "cell_id", "deleted"),
    [
        ("%%worker_safe data\ndef renamed(): pass", "a", []),
        ("def first(): pass", "a", []),
        ("# %%worker_safe data\ndef first(): pass", None, []),
        ("%%worker_safe other\ndef first(): pass", "a", []),
        ("%%worker_safe\ndef first(): pass", "a", []),
        ("pass", "c", ["a"]),
    ],
)
def test_a_cell_leaves_its_file(spawn, source, cell_id, deleted):
    spawn.execute("%%worker_safe data\ndef first(): pass", cell_id="a")
    spawn.execute("%%worker_safe data\ndef second(): pass", cell_id="b")
    spawn.execute("%%capture\n%%worker_safe data\ndef second(): return 2", cell_id="b")
    assert "def first" in text_of(spawn)
    assert not spawn.execute(source, cell_id=cell_id, deleted=deleted).error
    assert "def first" not in text_of(spawn) and script(spawn, "import data; print(data.second())") == "2"


def test_a_class_that_is_marked_late_stands_once_above_its_use(spawn):
    spawn.run(SCALE.format(2).partition("\n")[2], "%%worker_safe data\nstep = Scale()", SCALE.format(3))
    assert text_of(spawn).count("class Scale") == 1 and script(spawn, "import data; print(data.step(1))") == "3"


def test_an_edit_by_an_unmarked_cell_is_refused_until_that_cell_is_marked(spawn):
    cells = ["%%worker_safe data\nrows = np.zeros(1000)", "rows[7] = 1", "%%worker_safe data\ntotal = rows.sum()"]
    assert "rows was changed by an unmarked cell" in spawn.run(*cells)
    spawn.run(cells[0], f"%%worker_safe data\n{cells[1]}")
    assert "not in the sidecar" not in spawn.run(cells[2])
    assert script(spawn, "import data; print(data.total)") == "1.0"


def test_a_restart_says_which_names_are_gone_and_compare_needs_no_marked_cell(spawn, folder):
    spawn.run("%%worker_safe data\nsize = 2", "%%worker_safe data\nrows = np.ones(5000)")
    spawn.begin_notebook(folder)
    assert "could be compared" in spawn.run("%nbsafe compare data.py")
    assert "the same data as the notebook has: rows" in spawn.run("rows = np.ones(5000)", "%nbsafe compare data.py")
    assert "no longer has rows" in spawn.run("%%worker_safe data\nsize = 2")


def test_an_unmarked_cell_runs_under_ipythons_own_methods(spawn):
    spawn.run("%%worker_safe data\nsize = 2")
    spawn.fails("%%worker_safe data\n1 / 0")
    shell = "get_ipython()"
    assert spawn.value(f"[name for name in ('run_ast_nodes', 'run_code') if name in vars({shell})]") == []
    assert spawn.value(f"({shell}.ast_transformers, 'nbsafe' in repr(sys.stdout.write.__module__))") == ([], False)


def test_a_kept_split_reaches_a_scripts_workers_with_its_class_and_lambda(spawn):
    assert "Kept train_set, val_set in data.data (" in spawn.run("SCALE = 2", SPLIT)
    (spawn.folder / "train.py").write_text(
        "from torch.utils.data import DataLoader\nfrom data import train_set, val_set\n"
        "if __name__ == '__main__':\n    assert train_set.dataset is val_set.dataset\n"
        "    print(list(DataLoader(val_set, None, num_workers=1, multiprocessing_context='spawn')))"
    )
    assert python("train.py", folder=spawn.folder).strip() == str(spawn.value("list(val_set)"))
    assert "the same data" in spawn.run("%nbsafe compare data")
    assert (spawn.folder / "data.data" / ".gitignore").read_text().endswith("*\n")


def test_a_class_may_read_a_kept_global_and_later_cells_share_kept_values(spawn):
    spawn.run("""
        %%worker_safe data --keep vocab rows
        vocab = {word: np.random.rand() for word in "ab"}
        size = len(vocab)
        class Rows:
            def __getitem__(self, word): return vocab[word]
        rows = Rows()
        # %%
        %%worker_safe data --keep holder
        holder = [vocab, time.time()]
    """)
    source = "from data import *; print(rows['a'], size, holder[0] is vocab)"
    assert script(spawn, source) == f"{spawn.value('vocab')['a']} 2 True"


def test_older_pickles_go_and_a_failure_loses_nothing(spawn):
    cell = "%%worker_safe data --keep x\nx = {}"
    spawn.run(cell.format(1))
    first = pickles(spawn)
    spawn.run(cell.format(2))
    assert len(second := pickles(spawn)) == 1 and second != first
    assert "--keep x: this value cannot be pickled" in spawn.fails(cell.format("[3, (n for n in 'a')]"))
    assert "--keep y: the notebook has no such name" in spawn.fails("%%worker_safe data --keep y\nx = 4")
    assert pickles(spawn) == second and script(spawn, "from data import x; print(x)") == "2"


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no limit on a file's size.")
def test_a_full_disk_loses_nothing(new_kernel):
    kernel = new_kernel().prepare()
    kernel.run(
        "%%worker_safe data --keep x\nx = 1", "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, -1))"
    )
    assert "cannot be written (File too large). data.py is as it was" in kernel.fails(
        "%%worker_safe data --keep x\nx = np.ones(10**6)"
    )
    assert len(pickles(kernel)) == 1 and script(kernel, "from data import x; print(x)") == "1"


def test_a_missing_data_folder_is_named_and_a_folder_of_the_users_is_left_alone(spawn):
    spawn.run("%%worker_safe data --keep x\nx = 1\ndef f(): return 2")
    shutil.rmtree(spawn.folder / "data.data")
    source = "import data\ntry: data.x\nexcept ImportError as error: print(data.f(), error)"
    assert script(spawn, source).startswith("2 ") and "is missing. Copy its folder too" in script(spawn, source)
    (spawn.folder / "mine.data").mkdir()
    (spawn.folder / "mine.data" / "rows.csv").write_text("1")
    assert "mine.data exists and nbsafe did not write it" in spawn.fails("%%worker_safe mine --keep x\nx = 1")
    assert [path.name for path in (spawn.folder / "mine.data").iterdir()] == ["rows.csv"]


def test_compare_finds_what_stock_pickle_cannot_send(spawn):
    spawn.run("%%worker_safe data\nimport threading\nrows = [threading.Lock()]")
    assert "rows cannot be sent to a script's workers" in spawn.run("%nbsafe compare data")
