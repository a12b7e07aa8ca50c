"""Arrays and tensors cross through one segment, and behave as a forked worker's would."""

import sys

import pytest
from harness import wait_until

pytestmark = pytest.mark.core


@pytest.mark.parametrize(
    "array",
    [
        "np.arange(48.0).reshape(4, 12)[::-1, ::3]",
        "np.asfortranarray(np.arange(8).reshape(4, 2))",
        "np.broadcast_to(np.arange(3), (4, 3))",
        "np.arange('2020-01', '2020-05', dtype='datetime64[M]')",
        "np.ma.masked_equal(np.arange(4), 2)",
        "np.rec.fromrecords([(i, str(i)) for i in range(4)], names='a,b')",
        "np.array(['a', None, 3, [4]], dtype=object)",
        "np.arange(4, dtype='>i4')",
        "np.empty((4, 0))",
        "torch.arange(24).reshape(6, 4).T[:, 1::2]",
        "torch.arange(4).to(torch.bfloat16)",
        "torch.eye(4, dtype=torch.complex64).conj()",
        "torch.nn.Parameter(torch.ones(4)).data",
        "torch.empty(4, 0)",
    ],
)
def test_layouts(nb, array):
    nb.run(f"data = {array}", "agree(lambda i: (repr(data[i]), data.shape, str(data.dtype), type(data).__name__))")


def test_views_stay_views_and_writes_stay_private(nb):
    nb.run("""
        base = np.zeros(8)
        tail, tensor = base[4:], torch.from_numpy(base)
        def write(i):
            before = base[4 + (i + 1) % 2]
            base[4 + i] = i + 1
            return before, tail[i], tensor[4 + i].item()
        assert load(Each(write, 2)) == load(Each(write, 2)) == [(0, 1, 1), (0, 2, 2)]
        assert not base.any() and not tensor.is_shared()
        base[0] = 9
        assert tensor[0] == 9
    """)


def test_a_running_epoch_keeps_its_data_while_another_starts(nb):
    nb.run("""
        data = np.zeros(500_000)
        loader = DataLoader(Each(lambda i: float(data[i * 9999]), 40), None, num_workers=1)
        running = iter(loader)
        data[:] = 1
        assert set(loader) == {1} and set(running) == {0}
    """)


def test_a_sample_of_a_large_tensor_comes_back_alone(spawn):
    spawn.run("data = torch.arange(1e6).reshape(-1, 4)", "rows = load(lambda i: data[i])")
    assert spawn.value("[(row[0].item(), row.untyped_storage().nbytes()) for row in rows]") == [
        (4 * i, 16) for i in range(4)
    ]


@pytest.mark.parametrize("length", [0, 6, 100_002], ids=["empty", "copied", "shared"])
def test_tensors_in_a_batch_keep_their_values_layouts_and_views(nb, length):
    nb.run(f"""
        def sample(i):
            base = torch.arange({length}.0) + i
            turned = torch.complex(base, base).conj()
            return base, base.view(-1, 2).T[1], base.bfloat16(), turned, turned.imag, torch.nn.Parameter(base[:2] * 1)
        for found, expected in zip(load(sample), load(sample, 0)):
            found[0].add_(1), expected[0].add_(1)
            assert all(torch.equal(a, b) and (type(a), a.dtype) == (type(b), b.dtype) for a, b in zip(found, expected))
            assert found[1].stride() == expected[1].stride()
    """)


def test_small_batches_that_are_kept_hold_no_descriptors(nb):
    nb.run("kept = list(DataLoader(range(40), 2, num_workers=2))")
    assert nb.value("[batch.is_shared() for batch in kept]") == [False] * 20


def test_what_is_shared_stays_shared(nb):
    nb.run("""
        import multiprocessing
        tensor, count, seen = torch.zeros(4).share_memory_(), multiprocessing.Value("i"), multiprocessing.Queue()
        def note(i):
            tensor[i] = 1
            with count.get_lock(): count.value += 1
            seen.put(i)
        load(note)
        assert tensor.sum() == 4 and count.value == 4 and sorted(seen.get(timeout=20) for _ in range(4)) == [0, 1, 2, 3]
    """)


def test_views_of_a_shared_array_stay_shared(nb):
    nb.run("""
        import multiprocessing
        array = np.ctypeslib.as_array(multiprocessing.Array("f", 8).get_obj())[::2]
        tensor = torch.from_numpy(np.frombuffer(multiprocessing.RawArray("d", 4)))
        def fill(i): array[i] = tensor[i] = i + 1
        load(fill)
    """)
    assert nb.value("[array.tolist(), tensor.tolist()]") == [[1, 2, 3, 4]] * 2


def test_views_of_a_shared_memory_block_stay_shared_and_cost_no_worker(nb):
    shown = nb.run("""
        from multiprocessing import shared_memory
        block = shared_memory.SharedMemory(create=True, size=96)
        block.unlink()
        array = np.ndarray(8, "d", block.buf)[::2]
        tensor = torch.from_numpy(np.ndarray(4, "d", block.buf, 64))
        def fill(i):
            array[i] = tensor[i] = array[i] + i
            return os.getpid()
        served_by = {pid for epoch in range(6) for pid in load(fill, 1)}
    """)
    assert shown == ""
    assert nb.value("[array.tolist(), tensor.tolist()]") == [[0, 6, 12, 18]] * 2
    assert nb.method == "fork" or nb.value("len(served_by)") < 6


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has handles in their place")
def test_a_shared_value_leaves_no_descriptor_in_a_warm_worker(spawn):
    spawn.run("""
        import multiprocessing, psutil
        count = multiprocessing.Value("i")
        def look(i): return os.getpid(), psutil.Process().num_fds() + count.value
        seen = [load(Each(look, 1), 1)[0] for epoch in range(12)]
    """)
    seen = spawn.value("seen")
    counts = [count for pid, count in seen if pid == seen[-1][0]]
    assert len(counts) > 2
    assert counts[-1] == counts[1]


def test_a_process_passes_a_shared_view_on_to_its_own_workers(spawn):
    spawn.run("""
        import multiprocessing
        array = np.frombuffer(multiprocessing.RawArray("d", 4))
        def fill(i): array[i] = i
        child = multiprocessing.Process(target=load, args=(fill, 1))
        child.start(); child.join(160)
    """)
    assert spawn.value("(child.exitcode, array.tolist())") == (0, [0, 1, 2, 3])


def test_a_shared_memory_block_from_before_nbsafe_was_loaded(new_kernel):
    kernel = new_kernel(extension=False)
    kernel.run("from multiprocessing import shared_memory\nblock = shared_memory.SharedMemory(create=True, size=4)")
    kernel.run("block.unlink()", "%load_ext nbsafe")
    kernel.prepare().run("array = np.ndarray(4, 'u1', block.buf)\ndef fill(i): array[i] = i\nload(fill, 1)")
    assert kernel.value("array.tolist()") == [0, 1, 2, 3]


def test_the_file_system_sharing_strategy(new_kernel):
    kernel = new_kernel().prepare()
    kernel.run(
        "torch.multiprocessing.set_sharing_strategy('file_system')", "next(iter(DataLoader(range(99), num_workers=2)))"
    )
    assert kernel.value("[int(t) for t in load(lambda i: torch.tensor(i))]") == [0, 1, 2, 3]


def test_a_pandas_frame(nb):
    pytest.importorskip("pandas")
    nb.run("""
        import pandas as pd
        frame = pd.DataFrame({"x": np.arange(4.0), "name": list("abcd"), "kind": pd.Categorical("uvuv"[i] for i in range(4))})
        LIMIT = 1
        agree(lambda i: (frame.iloc[i].to_dict(), len(frame.query("x > @LIMIT"))))
    """)


@pytest.mark.parametrize(
    "edit", ["frame.loc[1, 'x'] = 9", "frame.loc[1, 'name'] = 'z'", "frame['y'] = 1", "frame.head()"]
)
def test_persistent_workers_and_an_edited_frame(spawn, edit):
    pytest.importorskip("pandas")
    spawn.run("""
        import pandas as pd
        frame = pd.DataFrame({"x": np.arange(4.0), "name": list("abcd")})
        def row(i): return frame.iloc[i].to_dict()
        loader = DataLoader(Each(row), num_workers=1, persistent_workers=True)
        list(loader), row(0)
    """)
    assert ("stale-workers  global frame\n" in spawn.run(edit, "list(loader);")) == (edit != "frame.head()")


def test_persistent_workers_and_an_edited_array_of_objects(spawn):
    spawn.run("names = np.array(list('abcd'), object)\ndef name(i): return names[i]")
    spawn.run("loader = DataLoader(Each(name), num_workers=1, persistent_workers=True)")
    assert spawn.run("list(loader); list(loader);") == ""
    assert "stale-workers  global names" in spawn.run("names[1] = 'z'", "list(loader);")


@pytest.mark.parametrize(
    ("table", "edit"),
    [
        ("[(f'{i}.png', 1) for i in range(20_000)]", "table[2] = ('2.png', 1.0)"),
        ("{i: str(i) for i in range(20_000)}", "table[2] = 'new'"),
        ("[pathlib.Path(str(i)) for i in range(20_000)]", "table.reverse()"),
        ("[(i, [0] if i == 2 else 0) for i in range(20_000)]", "table[2][1].append(1)"),
        ("[{'path': str(i), 'label': 1} for i in range(20_000)]", "table[2]['label'] = True"),
        ("[{'path': str(i), 'label': 1} for i in range(20_000)]", "table[2]['class'] = table[2].pop('label')"),
        ("[{'boxes': [[i], []]} for i in range(20_000)]", "table[2]['boxes'][1].append(table[2]['boxes'][0].pop())"),
        ("[bytearray(1) if i == 2 else i for i in range(20_000)]", "table[2][0] = 1"),
    ],
)
def test_a_long_table_is_as_the_notebook_has_it_in_every_epoch(spawn, table, edit):
    spawn.run(f"""
        import pathlib
        table = {table}
        holder = {{"same": table}}
        def look(i): return table[i], len(table), holder["same"] is table, type(table)
        before = repr(agree(look))
        load(lambda i: table.clear())
        assert repr(agree(look)) == before
        {edit}
        assert repr(agree(look)) != before
    """)


def test_long_columns_of_objects_are_as_the_notebook_has_them_in_every_epoch(spawn):
    pytest.importorskip("pandas")
    spawn.run("""
        import pandas as pd
        grid = np.array([(str(i), i) for i in range(12_000)], object)[::-1].T
        pairs = np.fromiter(zip(range(12_000), range(12_000)), object)
        frame = pd.DataFrame({name: pd.Series([name + str(i) for i in range(12_000)], dtype=object) for name in "abc"})
        def look(i): return grid[:, i].tolist(), pairs[i], frame.iloc[i].tolist()
        before = repr(agree(look))
        load(lambda i: grid.fill(0))
        assert repr(agree(look)) == before
        grid[0, 1] = frame.loc[2, "b"] = "edited"
        assert repr(agree(look)).count("edited") == 2
    """)


def test_tables_that_were_rebuilt_do_not_pile_up_and_columns_all_stay(spawn):
    spawn.run("""
        def kept(i): return columns and len(sys.modules["nbsafe.transport.tables"]._built)
        %nbsafe stop
        for _ in range(4):
            columns = [[str(i) for i in range(10_000)] for _ in range(3)]
            (count,) = load(Each(kept, 1), 1)
    """)
    assert spawn.value("count") in (3, 4)


RECORDS = "table = [{'id': i, 'seen': []} for i in range(20_000)]"


def test_a_jobs_edit_of_a_record_reaches_no_later_job(spawn):
    spawn.run(
        RECORDS,
        "def edit(i): table[9999]['seen'].append(open(os.devnull)); return len(table[9999]['seen']), os.getpid()",
    )
    spawn.run("%nbsafe stop", "edits = [load(Each(edit, 1), 1)[0] for _ in range(3)]")
    assert spawn.value("edits") == [(1, spawn.value("edits[0][1]"))] * 3


def test_what_was_kept_for_a_dataset_goes_with_it(spawn):
    spawn.run("""
        from nbsafe.transport import segments, tables
        def kept(): return len(tables.keys()), segments.spare_bytes() > 1 << 26
        def built(i): return len(sys.modules["nbsafe.transport.tables"].built_keys())
        %nbsafe stop
        dataset = Each(built, 1)
        dataset.rows, dataset.array = [str(i) for i in range(20_000)], np.ones(1 << 24)
        assert load(dataset, 1) == [1]
        time.sleep(2.5)
        assert kept() == (1, True)
        del dataset
    """)
    assert wait_until(lambda: spawn.value("kept()") == (0, False), 20)
    assert spawn.value("load(Each(built, 1), 1)") == [0]


@pytest.mark.parametrize("other", ["[table[7]]", "table[7:]", "dict(enumerate(table[7:]))"])
def test_a_record_that_is_also_held_elsewhere_stays_one_object(spawn, other):
    assert spawn.run(RECORDS, f"other = {other}", "def same(i): return other[0] is table[7]") == ""
    assert spawn.value("load(same) + load(same)") == [True] * 8


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loaders_that_run_at_once_share_one_copy_of_an_array_while_it_is_unchanged(spawn):
    spawn.run("""
        data = np.zeros(8 << 20, "uint8")
        class Rows(Each):
            def __getitem__(self, i):
                address = self.function.ctypes.data
                for span, _, _, _, inode, *_ in map(str.split, open("/proc/self/maps")):
                    if address in range(*(int(end, 16) for end in span.split("-"))):
                        self.function[0] += 1
                        return inode, int(self.function[0]), int(self.function[-1])
        running = [iter(DataLoader(Rows(rows), None, num_workers=1)) for rows in (data, data[1 << 20:])]
        whole, part = map(next, running)
        data[-1] = 5
        edited = load(Rows(data), 1)[0]
        later = next(running[0])
    """)
    whole, part, edited, later = spawn.value("(whole, part, edited, later)")
    assert whole[0] == part[0] != edited[0]
    assert [list(each[1:]) for each in (whole, part, edited, later)] == [[1, 0], [1, 0], [1, 5], [2, 0]]
