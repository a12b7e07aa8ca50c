"""Batches that are right with no option set, `seed_batches`, and how often things are said."""

import sys

import pytest

pytestmark = pytest.mark.core

NOISY = """
    import random
    class Noisy(Dataset):
        def __init__(self):
            self.own = [np.random.default_rng(0), np.random.RandomState(0), random.Random(0), random.Random(0)]
            self.torchs = torch.Generator().manual_seed(0)
        def __len__(self): return 6
        def __getitem__(self, i):
            drawn = [each.random() for each in (*self.own, random, np.random)]
            return torch.tensor([*drawn, torch.rand((), generator=self.torchs), torch.rand(())], dtype=torch.float64)
    def run(seed=0, kind=DataLoader, **options):
        torch.manual_seed(seed)
        loader = kind(Noisy(), shuffle=True, **{"batch_size": 2, **options})
        return [(batch.flatten().tolist(), torch.rand(()).item()) for epoch in range(2) for batch in loader]
"""


def test_no_draw_repeats_and_a_seeded_run_does(nb):
    assert nb.run(NOISY, "first = run(num_workers=2)") == ""
    assert nb.value("len({number for batch, _ in first for number in batch})") == 2 * 6 * 8
    assert nb.value("first == run(num_workers=2) != run(1, num_workers=2)")


def test_generators_are_left_to_whoever_asks_for_that(nb):
    nb.run(
        "import random\nrng = random.Random(0)\ndef draw(i): return rng.random()\nalike = [random.Random(0).random()] * 2"
    )
    assert nb.value("load(Each(draw, 2), worker_init_fn=lambda _: rng.seed(0)) == alike")
    for entry in ("copied-generator", "copied-generator:global rng"):
        nb.run(f"%config NbSafe.ignore = [{entry!r}]")
        assert nb.value("load(Each(draw, 2)) == alike")


def test_each_of_many_datasets_gets_a_seed(nb):
    nb.run(NOISY, "many = torch.utils.data.ConcatDataset([Noisy() for _ in range(150)])")
    assert nb.value("len({float(row[0]) for row in load(many, 1)})") == 900


@pytest.mark.parametrize("batch_size", [2, None])
def test_seed_batches_gives_one_run_at_any_worker_count(nb, batch_size):
    nb.run(NOISY, "%config NbSafe.seed_batches = True", f"alone = run(batch_size={batch_size})")
    assert nb.value("len({number for batch, _ in alone for number in batch})") == 2 * 6 * 8
    for options in ("num_workers=1", "num_workers=2, persistent_workers=True"):
        assert nb.value(f"run(batch_size={batch_size}, {options}) == alone"), options


@pytest.mark.ecosystem
@pytest.mark.parametrize("workers", [0, 2])
def test_a_resumed_run_gets_the_same_augmentation(nb, workers):
    nb.run(NOISY, "%config NbSafe.seed_batches = True", "from torchdata.stateful_dataloader import StatefulDataLoader")
    nb.run(f"""
        first, second = (StatefulDataLoader(Noisy(), 2, shuffle=True, num_workers={workers}) for _ in range(2))
        batches = iter(first)
        next(batches)
        second.load_state_dict(first.state_dict())
        assert [batch.tolist() for batch in batches] == [batch.tolist() for batch in second] != []
    """)


def test_a_dataset_can_start_a_pool(nb):
    nb.run("import multiprocessing\nSCALE = 3\ndef scaled(n): return n * SCALE")
    nb.run("def chunk(i):\n    with multiprocessing.Pool(1) as pool: return pool.map(scaled, [i, 10])")
    assert nb.value("load(Each(chunk, 1), 1)") == [[0, 30]]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such limit")
def test_many_batches_can_be_kept(new_kernel):
    kernel = new_kernel().prepare()
    kernel.run("torch.multiprocessing.set_sharing_strategy('file_descriptor')")
    kernel.run("import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))")
    kernel.run("kept = list(DataLoader(Each(lambda i: torch.full((50_000,), float(i)), 400), num_workers=1))")
    assert kernel.value("[int(batch[0, -1]) for batch in kept]") == list(range(400))


def test_a_sqlite_pragma_reaches_workers(nb):
    nb.run("import sqlite3\ndb = sqlite3.connect('rows.db')\ndb.execute('pragma case_sensitive_like = on')")
    assert nb.value("""agree(lambda i: db.execute("select 'a' like 'A'").fetchone()[0])""") == [0] * 4


def test_a_repair_takes_one_line_once_and_wrong_data_is_said_under_each_cell(spawn):
    cell = "loader = DataLoader(range(4), num_workers=2, collate_fn=lambda rows: rows)"
    assert (
        spawn.run(cell, "rows = list(loader)")
        == "nbsafe: taken care of in loader: lambda .collate_fn (cell 1, line 1)\n"
    )
    assert spawn.run(cell, "rows = list(loader)") == ""
    spawn.run("class Stream(IterableDataset):\n    def __iter__(self): return iter(range(2))")
    assert spawn.run("loader = DataLoader(Stream(), num_workers=2)", "# loader", "print(loader.batch_size)") == "1\n"
    for _ in range(2):
        assert spawn.run("for epoch in range(2): list(loader)").count("repeated-stream") == 1


def test_an_old_loop_variable_is_no_alarm(spawn):
    spawn.run("loaders = []\nfor part in ([1], [2]):\n    loaders.append(DataLoader(part, num_workers=1))")
    assert spawn.run("for part in ([3], [4]): pass", "rows = list(loaders[1])") == ""


def test_compare_sees_the_kernels_own_state_and_leaves_it(spawn):
    spawn.run("""
        kernel, calls = os.getpid(), 0
        class Changing(Dataset):
            def __init__(self): self.rows, self.weights, self.cache = np.ones(4), torch.ones(4), {}
            def __len__(self): return 4
            def __getitem__(self, i):
                global calls
                calls += 1
                self.rows[i] *= 2; self.weights[i] *= 2; self.cache[i] = self.last = i
                return os.getpid() == kernel
        dataset = Changing()
        result = nbsafe.compare(DataLoader(dataset, 2))
    """)
    assert spawn.value("(result.same, result.detail)") == (
        False,
        "is True at [0] without workers, and False at [0] with them",
    )
    assert spawn.value(
        "(calls, dataset.rows.tolist(), dataset.weights.tolist(), dataset.cache, len(vars(dataset)))"
    ) == (0, [1] * 4, [1] * 4, {}, 3)
