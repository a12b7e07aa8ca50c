"""Batches that are right with no option set, `seed_batches`, and how often things are said."""

import re
import sys

import pytest

pytestmark = pytest.mark.core

NOISY = """
    import random
    class Noisy(Dataset):
        def __init__(self):
            self.own = [np.random.default_rng(0), np.random.RandomState(0), random.Random(0), random.Random(1)]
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


def test_only_a_workers_first_sample_repeats_and_a_seeded_run_does(nb):
    assert nb.run(NOISY, "first = run(num_workers=2)") == ""
    # Five generator objects give the same first numbers in two workers and two epochs.
    assert nb.value("len({number for batch, _ in first for number in batch})") == 2 * 6 * 8 - 5 * 3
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
    nb.run("""
        class Part(Dataset):
            def __init__(self, seed): self.rng = np.random.default_rng(seed)
            def __len__(self): return 2
            def __getitem__(self, i): return self.rng.random()
        many = torch.utils.data.ConcatDataset(map(Part, range(150)))
        first, second = (load(many, 1, sampler=[*range(300)] * 3) for epoch in range(2))
    """)
    assert nb.value("len(set(first)), len(set(first[600:]) & set(second))") == (900, 0)


@pytest.mark.parametrize("batch_size", [2, None])
def test_seed_batches_gives_one_run_at_any_worker_count(nb, batch_size):
    nb.run(NOISY, "%config NbSafe.seed_batches = True", f"alone = run(batch_size={batch_size})")
    assert nb.value("len({number for batch, _ in alone for number in batch})") == 2 * 6 * 8
    for options in ("num_workers=1", "num_workers=2, persistent_workers=True"):
        assert nb.value(f"run(batch_size={batch_size}, {options}) == alone"), options


HIDDEN = """
    import functools
    made, spawning = nbsafe.per_worker(np.random.default_rng, 1), np.random.default_rng(2)
    @functools.cache
    def cached(): return np.random.default_rng(0)
    cached()
    def draw(i):
        from {module} import noise
        return [made.random(), spawning.spawn(1)[0].random(), cached().random(), noise()]
    del lib
"""


def test_generators_that_a_walk_does_not_meet(nb, module):
    helper = module(nb, "import random\nrng = random.Random(0)\ndef noise(): return rng.random()", installed=False)
    nb.run(HIDDEN.format(module=helper.stem))
    assert nb.value("len({number for epoch in range(2) for row in load(draw) for number in row})") == 4 * (1 + 4)


def test_seed_batches_reaches_a_generator_that_is_made_on_first_use(spawn):
    spawn.run("""
        %config NbSafe.seed_batches = True
        class Lazy(Dataset):
            rng = None
            def __len__(self): return 4
            def __getitem__(self, i):
                self.rng = self.rng or np.random.default_rng()
                return self.rng.random()
        def run(workers): return torch.manual_seed(0) and [float(x) for x in DataLoader(Lazy(), num_workers=workers)]
    """)
    assert spawn.value("run(0) == run(2)")


def test_the_fix_for_a_stream_keeps_its_shares_apart(spawn):
    cell = """
        class Shares(torch.utils.data.IterableDataset):
            rng = np.random.default_rng(0)
            def __iter__(self):
                {}
                yield from rng.permutation(20)[torch.utils.data.get_worker_info().id::2].tolist()
        loader = DataLoader(Shares(), None, num_workers=2)
        epochs = [list(loader), list(loader)]
    """
    fix = re.search(r"rng = np.*\)", spawn.run(cell.format("rng = self.rng")))[0]
    assert spawn.run(cell.format(fix)) == ""
    assert spawn.value("epochs[0] != epochs[1] and sorted(epochs[0]) == sorted(epochs[1]) == list(range(20))")


@pytest.mark.parametrize(
    ("made", "addition"),
    [("[]", "if i not in bad: bad.append(i); print(len(bad))"), ("__import__('collections').defaultdict(list)", "bad[0].append(i)")],
)  # fmt: skip
def test_other_ways_to_collect_bad_files(spawn, made, addition):
    assert "Manager().list()" in spawn.run(
        f"bad = {made}\ndef sample(i):\n    {addition}\n    return i", "rows = load(sample)"
    )


def test_two_lists_that_one_batch_adds_to(spawn):
    shown = spawn.run(
        "bad, odd = [], []\ndef sample(i): bad.append(i); odd.append(i)", "rows = load(Each(sample, 1), 1)"
    )
    assert "global bad" in shown and "global odd" in shown


def test_what_a_module_prints_on_import_is_shown_once(spawn, module):
    module(spawn, "print('on import')\ndef sample(i): return print('on use') or i", installed=False)
    shown = spawn.run("rows = load(lib.sample)")
    assert "on use" in shown and "on import" not in shown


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
        == "nbsafe: in loader, each worker gets a copy of the lambda .collate_fn (cell 1, line 1). Nothing to do. [lambda]\n"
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


@pytest.mark.parametrize(
    ("held", "edit", "check"),
    [
        ("pass", "self.opened = i", "vars(dataset) == {}"),
        (
            "self.image = Image.new('L', (1, 1))",
            "self.image.putpixel((0, 0), 9)",
            "dataset.image.tobytes() == bytes(1)",
        ),
    ],
)
def test_compare_leaves_no_new_attribute_and_no_painted_image(spawn, held, edit, check):
    spawn.run(f"""
        from PIL import Image
        class Changing(Dataset):
            def __init__(self): {held}
            def __len__(self): return 1
            def __getitem__(self, i): {edit}; return i
        result = nbsafe.compare(DataLoader(dataset := Changing(), num_workers=1))
    """)
    assert spawn.value(check)


PAIRED = """
    import functools
    class Part(Dataset):
        def __init__(self, start, stop):
            self.span, self.splitter = slice(start, stop), np.random.RandomState(42)
            self.for_image, self.for_mask, self.only_read = (np.random.default_rng(seed) for seed in (0, 0, 1))
        @functools.cached_property
        def rows(self): return self.splitter.permutation(20)[self.span].tolist()
        def __len__(self): return self.span.stop - self.span.start
        def __getitem__(self, i):
            return self.rows[i], self.for_image.random(), self.for_mask.random(), self.only_read.bit_generator.state["state"]["state"]
"""


@pytest.mark.parametrize("seed_batches", [False, True])
def test_pairs_stay_equal_and_a_split_that_is_drawn_on_first_use_is_one_split(nb, seed_batches):
    nb.run(PAIRED, f"%config NbSafe.seed_batches = {seed_batches}", "train, val = Part(0, 15), Part(15, 20)")
    rows, images, masks, states = zip(*nb.value("load(train) + load(val)"), strict=True)
    assert sorted(rows) == list(range(20))
    assert images == masks and len(set(images[:15])) >= 14
    assert set(states) == {nb.value("train.only_read.bit_generator.state['state']['state']")}


def test_a_generators_own_seed_decides_and_its_holder_counts_the_epochs(nb):
    nb.run(PAIRED, """
        from torch.utils.data import Subset
        def epoch(part): return [row[1] for rows in load(Subset(Subset(part, range(8)), range(8)), batch_size=4) for row in rows]
        one, other = Part(0, 8), Part(0, 8)
        first, second, again = epoch(one), epoch(one), epoch(other)
    """)  # fmt: skip
    assert nb.value("first == again, len({*first, *second})") == (True, 13)


IN_PLACE = """
    class Scaled(Dataset):
        def __init__(self): self.rows, self.rng = np.full((8, 1), 8.0), np.random.default_rng(0)
        def __len__(self): return 8
        def __getitem__(self, i):
            row = self.rows[i]
            row /= 2
            return row.item(), self.rng.random()
"""


@pytest.mark.parametrize("workers", [0, 2])
def test_seed_batches_does_not_load_a_sample_again_that_loading_has_changed(spawn, workers):
    shown = spawn.run(IN_PLACE, "%config NbSafe.seed_batches = True", f"rows = load(Scaled(), {workers})")
    values, draws = zip(*spawn.value("rows"), strict=True)
    assert values == (4.0,) * 8 and len(set(draws)) >= 7
    assert shown.count("changes its data in place") == 1


def test_compare_finds_no_difference_in_a_dataset_that_changes_its_samples_in_place(spawn):
    assert spawn.run(IN_PLACE, "result = nbsafe.compare(DataLoader(Scaled(), 2, num_workers=2))") == ""
    assert spawn.value("result.field") is None


@pytest.mark.parametrize("tool", ["compare", "scan"])
def test_tools_leave_a_managers_objects_alone(nb, tool):
    nb.run(f"""
        import multiprocessing
        with multiprocessing.get_context("spawn").Manager() as manager:
            seen, by_index, nested = manager.list([9]), manager.dict(first=0), manager.dict(inner=manager.list())
            def note(i):
                seen.append(i)
                nested["last"] = i
                nested["inner"].append(i)
                assert nested["inner"][-1] == i
                by_index[i] = by_index["first"] = i + 2
                by_index["record"] = dict(y=1)
                return by_index[i] + seen[0] + by_index["record"].pop("y") + by_index["record"].pop("y")
            result = nbsafe.{tool}(DataLoader(Each(note), num_workers=2))
            found = list(seen), dict(by_index)
    """)
    assert nb.value("found") == ([9], {"first": 0})
    assert nb.value("result.same" if tool == "compare" else "not result.problems")


@pytest.mark.parametrize("tool", ["compare", "scan"])
def test_tools_leave_a_shared_cache_and_its_flags_as_they_were(nb, tool):
    nb.run(f"""
        import multiprocessing
        rows, is_filled = torch.zeros(4).share_memory_(), multiprocessing.get_context("spawn").Array("b", 4)
        def cached(i):
            if not is_filled[i]: rows[i], is_filled[i] = i + 1, 1
            return rows[i].item()
        nbsafe.{tool}(DataLoader(Each(cached), num_workers=2))
    """)
    assert nb.value("rows.tolist(), is_filled[:]") == ([0] * 4, [0] * 4)
    nb.run("is_filled = multiprocessing.RawArray('b', 4)")
    assert "beside other shared memory" in nb.fails(f"nbsafe.{tool}(DataLoader(Each(cached), num_workers=2))")


def test_seed_batches_takes_no_index_from_an_iterator_and_no_lazy_record_for_an_edit(spawn):
    shown = spawn.run("""
        %config NbSafe.seed_batches = True
        import functools
        class Record:
            size = functools.cached_property(lambda self: 1)
        class Lazy(Dataset):
            def __init__(self): self.records, self.rng = [Record() for _ in range(4)], np.random.default_rng(0)
            def __len__(self): return 4
            def __getitem__(self, i): return i * self.records[i].size, self.rng.random()
        def run(workers): return torch.manual_seed(0) and load(Lazy(), workers)
        first = next(iter(DataLoader(Lazy(), batch_sampler=[iter([0, 1, 2])])))[0].tolist()
    """)
    assert spawn.value("run(0) == run(2), first") == (True, [0, 1, 2]) and not shown


@pytest.mark.parametrize(
    ("made", "looked_up"),
    [
        ("{}", "vocab.setdefault(i, len(vocab))"),
        ("collections.defaultdict(lambda: len(vocab))", "vocab[i]"),
        ("collections.defaultdict(); vocab.default_factory = vocab.__len__", "vocab[i]"),
    ],
)
def test_a_vocabulary_that_grows_in_workers_is_told_until_it_is_filled(nb, made, looked_up):
    nb.run(f"import collections\nvocab = {made}\ndef sample(i): return {looked_up}")
    assert "one word gets several numbers" in nb.run("load(sample)")
    assert "several numbers" not in nb.run("load(sample, 0)", "agree(sample)", "print(nbsafe.check(Each(sample)))")


@pytest.mark.parametrize(
    ("lines", "is_told"),
    [
        ("self.n += 1; yield self.n", True),
        ("self.n += 1; yield 0", False),
        ("self.n += get_worker_info().id; yield self.n", False),
        ("self.n = 0; self.n += 1; yield self.n", False),
    ],
)
def test_a_stream_that_counts_its_epochs_is_told(nb, lines, is_told):
    nb.run(f"class Stream(torch.utils.data.IterableDataset):\n    n = 0\n    def __iter__(self): {lines}")
    assert ("every epoch begins with the same number" in nb.run("load(Stream(), 1)")) is is_told
