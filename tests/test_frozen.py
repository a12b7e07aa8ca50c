"""`nbsafe.frozen`."""

import collections.abc
import copy
import gc
import pathlib
import pickle
import re
import sys

import numpy as np
import psutil
import pytest
import torch
from harness import python
from hypothesis import given, settings
from hypothesis import strategies as st

import nbsafe

pytestmark = pytest.mark.core
KEYS = st.recursive(st.integers() | st.text() | st.binary() | st.booleans(), lambda inner: st.tuples(inner, inner))
ITEMS = st.recursive(KEYS | st.none(), lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=8)
LONG = "x" * 70_000  # It makes the data large enough to be shared.


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(ITEMS), st.dictionaries(KEYS | st.none(), ITEMS), st.booleans())
def test_it_reads_as_the_original(rows, table, is_large):
    rows += [LONG] * is_large
    sequence, mapping = nbsafe.frozen(iter(rows)), nbsafe.frozen(table)
    assert isinstance(sequence, collections.abc.Sequence) and isinstance(mapping, collections.abc.Mapping)
    assert [sequence[index] for index in range(-len(rows), len(rows))] == rows * 2 and sequence[1::2] == rows[1::2]
    assert list(mapping.items()) == list(table.items()) and "no such key" not in mapping
    for make in (copy.deepcopy, lambda data: pickle.loads(pickle.dumps(data))):
        assert (type(make(sequence)), make(sequence), type(make(mapping)), make(mapping)) == (list, rows, dict, table)
    with pytest.raises(IndexError):
        sequence[len(rows)]


def test_keys_and_indices_of_other_types():
    table = nbsafe.frozen({1: "a", "b": "b", (2, "c"): "c"})
    assert [table[key] for key in (np.int64(1), 1.0, np.str_("b"), (np.int8(2), "c"))] == ["a", "a", "b", "c"]
    assert nbsafe.frozen({pathlib.Path("a"): 1})[pathlib.Path("a")] == 1
    assert [nbsafe.frozen(range(9))[index] for index in (np.int64(3), torch.tensor(4))] == [3, 4]


def test_each_access_is_a_copy_and_a_row_does_not_bring_its_whole_tensor():
    whole = torch.arange(200_000.0).reshape(1000, 200)
    rows = nbsafe.frozen({"x": row, "half": row.bfloat16(), "array": row.numpy()} for row in whole)
    for part in rows[3].values():
        part += 1
    assert torch.equal(rows[3]["x"], whole[3]) and torch.equal(rows[3]["half"], whole[3].bfloat16())
    assert float(re.search(r"([\d.]+) MB", repr(rows))[1]) < 3
    with pytest.raises(TypeError, match="is frozen"):
        rows[0] = 1


@pytest.mark.parametrize(
    "array",
    [np.arange(90_000).reshape(300, 300).T[::2], np.zeros((0, 3)), np.array(5), np.array(["a", "bc"]),
     np.zeros(20_000, "i4,f8"), np.arange(20_000).astype("datetime64[s]")],
    ids=lambda array: f"{array.dtype} {array.shape}",
)  # fmt: skip
def test_an_array_is_a_real_read_only_array(array):
    frozen = nbsafe.frozen(array)
    assert type(frozen) is np.ndarray and not frozen.flags.writeable and frozen.dtype == array.dtype
    assert np.array_equal(frozen, array) and np.array_equal(pickle.loads(pickle.dumps(frozen)), array)


@pytest.mark.parametrize(
    ("data", "advice"),
    [(torch.ones(2), "share_memory_"), ("text", "not a str"), (3, "not a int"), (np.array([{}]), "tolist"),
     (np.ma.array([1]), "its .mask"), ([1, (n for n in "a")], "cannot pack item 1")],
)  # fmt: skip
def test_what_it_cannot_take(data, advice):
    with pytest.raises(TypeError, match=advice):
        nbsafe.frozen(data)


def test_a_frame_is_refused_with_what_to_pass():
    with pytest.raises(TypeError, match="to_dict"):
        nbsafe.frozen(pytest.importorskip("pandas").DataFrame({"a": [1]}))


@pytest.mark.skipif(sys.platform == "win32", reason="It counts descriptors.")
def test_del_frees_it_without_the_collector():
    gc.collect()
    before = psutil.Process().num_fds()
    held = nbsafe.frozen([LONG]), nbsafe.frozen(np.ones(50_000))[5:]
    assert psutil.Process().num_fds() > before
    del held
    assert psutil.Process().num_fds() == before


def test_workers_read_the_notebooks_own_memory_and_classes(nb):
    nb.run("""
        import dataclasses, nbsafe
        @dataclasses.dataclass
        class Row:
            n: int
            def twice(self): return 2 * self.n
        rows, pixels = nbsafe.frozen(Row(n) for n in range(9000)), nbsafe.frozen(np.arange(3_000_000))
        names = nbsafe.frozen({f"name {n}": Row(n) for n in range(9000)})
        tail = pixels[100:]
    """)
    jobs = "sum(segment.size for segment in sys.modules['nbsafe.transport.segments']._spares)"
    nb.run("%nbsafe stop")
    shown = nb.run("got = agree(lambda i: [rows[i].twice(), names[f'name {i}'].n, int(tail[i]), tail.flags.writeable])")
    assert "heavy" not in shown and nb.value("got[3]") == [6, 3, 103, False] and nb.value(jobs) < 3_000_000
    nb.run("assert type(list(DataLoader(rows, None, sampler=[1], num_workers=1))[0]) is Row")
    assert nb.value("len(nbsafe.check(DataLoader(rows, num_workers=1)))") == 0


def test_a_script_with_stock_workers_imports_it_from_a_sidecar(spawn):
    spawn.run("""
        %%worker_safe data
        import nbsafe
        class Row:
            def __init__(self, n): self.n = n
        rows = nbsafe.frozen(Row(n) for n in range(9000))
        def collate(row): return row.n
    """)
    (spawn.folder / "train.py").write_text(
        "import data, torch\nif __name__ == '__main__':\n    print(list(torch.utils.data.DataLoader(data.rows, None, "
        "sampler=[8999], collate_fn=data.collate, num_workers=1, multiprocessing_context='spawn')))"
    )
    assert python("train.py", folder=spawn.folder).strip() == "[8999]"
    assert "the same data" in spawn.run("%nbsafe compare data")


def test_long_packing_shows_progress(spawn):
    result = spawn.execute("import nbsafe\nrows = nbsafe.frozen(time.sleep(0.1) for _ in range(45))")
    assert "packed " in "".join(result.html)


def test_a_heavy_list_is_named_once_and_the_line_mends_it(spawn):
    spawn.run("""
        class Reviews(Dataset):
            def __init__(self): self.rows = [{"text": f"review {i}" * 250} for i in range(80_000)]
            def __len__(self): return 2
            def __getitem__(self, i): return len(self.rows[i]["text"])
        loader = DataLoader(Reviews(), None, num_workers=1)
    """)
    shown = spawn.run("list(loader); list(loader);")
    assert shown.count("heavy-dataset") == 1 and re.search(r"took [\d.]+ s, and each worker holds .* 2\d\d MB", shown)
    spawn.run(re.search("`(.*frozen.*?)`", shown)[1], "sys.modules['nbsafe.base.reporting'].reporter.forget()")
    assert spawn.run("assert list(loader) == [2000, 2000]") == ""


def test_a_table_that_was_dropped_while_its_dataset_was_packed_is_still_known(spawn):
    spawn.run("""
        tables = sys.modules["nbsafe.transport.tables"]
        class Slow:
            def __reduce__(self): return tables.forget(only_unused=True) or (int, ())
        class Files(Each):
            pass
        files = Files(abs); files.paths, files.rest = [str(i) for i in range(20_000)], Slow()
        list(DataLoader(files, num_workers=1))
    """)
    assert spawn.value("any(len(table.items) == 20_000 for table in tables._sent)")


def test_an_array_keeps_its_class_or_is_refused():
    assert nbsafe.frozen(np.rec.array([(1, 2.0)], names="a,b")).b.tolist() == [2.0]
    assert nbsafe.frozen(np.ones((2, 3)).view(np.matrix))[0].shape == (1, 3)
    (with_a_unit := np.ones(2).view(type("Lengths", (np.ndarray,), {}))).unit = "m"
    with pytest.raises(TypeError, match="not a Lengths"):
        nbsafe.frozen(with_a_unit)
