"""Each printed fix is applied, and the notebook is run again.

A fix that is code is pasted from the output. One that is words is followed here by hand, or in the rule's good
example, which test_rules.py runs. That file also pastes the fix for a GPU, and test_per_worker.py the lines that have
`per_worker` in them.
"""

import re
import textwrap

import pytest
from test_handles import HDF5, LMDB, NETCDF, RASTER, ROWS, SQLITE


def code_in(shown):
    return re.findall("`(.*?)`", shown)


CACHED = """
    class Scans(Each):
        def __getitem__(self, i): return self.loaded.setdefault(i, np.full(1000, i))
    scans = Scans(abs, 8)
    scans.loaded = {}
    train = DataLoader(scans, None, num_workers=2)
"""
SAMPLED = "chosen = [1, 2]\ntrain = DataLoader(range(9), None, sampler={}, num_workers=1)\n# %%\nchosen = [3, 4]"
# The rule, a notebook with its fault, and what holds once any of the fix's commands has run.
COMMANDS = {
    "a lost cache": ("lost-cache", CACHED, "len(list(train)) == 8"),
    "a rebound dataset": ("rebound-dataset", "rows = Each(abs, 1)\ntrain = DataLoader(rows, None, num_workers=1)\nrows = Each(abs, 2)", "list(train) == [0, 1]"),
    "a sampler's list": ("rebound-sampler", SAMPLED.format("SubsetRandomSampler(chosen)"), "sorted(train) == [3, 4]"),
    "a list as a sampler": ("rebound-sampler", SAMPLED.format("chosen"), "list(train) == [3, 4]"),
    "stale workers": ("stale-workers", "rows = [0]\ntrain = DataLoader(rows, None, num_workers=1, persistent_workers=True)\nlist(train)\nrows[0] = 1", "list(train) == [1]"),
}  # fmt: skip


@pytest.mark.parametrize("case", COMMANDS)
def test_each_command_cures_its_finding_in_a_notebook_that_never_imported_nbsafe(spawn, case):
    rule, notebook, truth = COMMANDS[case]
    shown = spawn.run("del nbsafe", notebook, "list(train); list(train);")
    assert rule in shown
    assert code_in(shown)
    for command in code_in(shown):
        spawn.begin_notebook(spawn.folder)
        spawn.run("del nbsafe", notebook, command)
        assert spawn.run(f"assert {truth}; list(train); list(train);") == ""


HOLDER = "rows = Each(lambda i: {}, 2)\n%config NbSafe.ignore = ['lambda', 'open-handle']\n"
# The library, what writes the file, the cell that opens it, and a sample.
REOPENED = {
    "file for updating": (None, ROWS, "rows.source = open('rows', 'r+b')", "os.fstat(rows.source.fileno()).st_size"),
    "file for appending": (None, ROWS, "rows.source = open('rows', mode='a+')", "rows.source.seek(0) + len(rows.source.read())"),
    "memmap": (None, ROWS, "rows.source = np.memmap('rows', 'uint8')", "rows.source[i]"),
    "array": (None, "np.save('x.npy', [4, 5])", "rows.source = np.load('x.npy', mmap_mode='r+')", "rows.source[i]"),
    "h5py": ("h5py", HDF5, "rows.source = h5py.File('data.h5', 'a')", "rows.source['group/x'][i]"),
    "netCDF4": ("netCDF4", NETCDF, "rows.source = netCDF4.Dataset('0.nc', 'a')", "rows.source['height'][2 * i]"),
    "raster": ("rasterio", RASTER, "rows.source = rasterio.open('map.tif', 'r+')", "rows.source.read().sum()"),
}  # fmt: skip


@pytest.mark.parametrize("case", REOPENED)
def test_the_printed_line_opens_a_file_for_reading_alone(spawn, case):
    library, writing, opening, sample = REOPENED[case]
    if library:
        pytest.importorskip(library)
    spawn.run(writing, HOLDER.format(sample), opening)
    (line,) = re.findall("close it and change cell 3, line 1 to `(.*?)`", spawn.fails("load(rows)"))
    assert spawn.run("getattr(rows.source, 'close', int)();", line, "agree(rows);") == ""


def test_a_line_that_creates_its_file_is_not_changed(spawn):
    spawn.run(HOLDER.format("i"), "rows.source = open('a', 'w+')")
    assert code_in(spawn.fails("load(rows)")) == []


@pytest.mark.parametrize(
    ("cell", "sample"),
    [
        (ROWS + "rows.source = open('rows'); next(rows.source)", "rows.source.seek(5 * i), rows.source.readline()"),
        (textwrap.dedent(SQLITE) + "rows.sources = {'db': connection}; connection.execute('insert into rows values (9)')", "rows.sources['db'].execute('select * from rows').fetchall()"),
    ],
    ids=["text file in a loop", "pending sqlite3"],
)  # fmt: skip
def test_the_printed_call_makes_a_handle_fit(spawn, cell, sample):
    spawn.run(HOLDER.format(f"({sample})"), cell)
    (command,) = code_in(spawn.fails("load(rows)"))
    assert spawn.run(command + ";", "agree(rows);") == ""


TAR = "import tarfile\nwith tarfile.open('t.tar', 'w') as file: file.add('.', recursive=False)\n"
# The library, a cell that leaves the refused object in `it`, words of the fix, and a cell that follows them.
IN_WORDS = {
    "generator": (None, "it = (i for i in range(2))", "Keep list(...)", "it = list(it)"),
    "csv reader": (None, "import csv; it = csv.reader(['a,b'])", "Keep list(reader)", "it = list(it)"),
    "coroutine": (None, "async def f(): return 1\nit = f()", "Await it", "it = await it"),
    "traceback": (None, "try: 1 / 0\nexcept Exception as e: it = e.__traceback__", "format_tb", "import traceback; it = traceback.format_tb(it)"),
    "iterator": (None, "it = iter(DataLoader([1]))", "Keep the loader", "it = DataLoader([1])"),
    "fork's lock": ("fcntl", "import multiprocessing as mp; it = mp.get_context('fork').Lock()", 'get_context("spawn")', "it = mp.get_context('spawn').Lock()"),
    "new file": (None, "it = open('new', 'w')", 'Close it, and if the dataset reads from it, open it with mode "r"', "it.close(); it = open('new', 'r')"),
    "new gzip": (None, "import gzip; it = gzip.open('new.gz', 'wb')", '"rb"', "it.close(); it = gzip.open('new.gz', 'rb')"),
    "new zip": (None, "import zipfile; it = zipfile.ZipFile('new.zip', 'w')", 'mode "r"', "it.close(); it = zipfile.ZipFile('new.zip', 'r')"),
    "tar stream": (None, TAR + "it = tarfile.open('t.tar', 'r|')", 'Open it with mode "r"', "it = tarfile.open('t.tar', 'r')"),
    "temporary table": (None, textwrap.dedent(SQLITE) + "it = connection; it.execute('create temp table t (a)')", "ordinary tables", "it.executescript('drop table t; create table t (a)');"),
    "lmdb write": ("lmdb", textwrap.dedent(LMDB) + "it = environment.begin(write=True)", "Call .commit()", "it.commit(); it = environment.begin()"),
    "lmdb cursor": ("lmdb", textwrap.dedent(LMDB) + "txn = environment.begin(); it = txn.cursor()", "Keep the transaction", "it = txn"),
    "pipe": ("fcntl", "ends = os.pipe(); os.close(ends[1]); it = open(ends[0], 'rb')", "into a list", "it = list(it)"),
    "replaced file": ("fcntl", ROWS + "it = open('rows'); open('new', 'w').close(); os.replace('new', 'rows')", "Open the file again", "it = open('rows')"),
}  # fmt: skip


@pytest.mark.parametrize("case", IN_WORDS)
def test_following_a_refusals_words_cures_it(spawn, case):
    library, making, words, following = IN_WORDS[case]
    if library:
        pytest.importorskip(library)
    spawn.run(HOLDER.format("type(it).__name__"), making)
    assert words in spawn.fails("load(rows)")
    assert spawn.run(following, "agree(rows);") == ""


@pytest.mark.parametrize(
    ("cell", "advice"),
    [
        ("open('a', 'w').close(); held = [*os.scandir()]", "keep only the plain values"),
        ("held = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(1, 1))", "loads its weights"),
    ],
)
def test_no_fix_names_a_call_that_nobody_made_or_loses_a_models_weights(spawn, cell, advice):
    spawn.run(cell)
    assert advice in spawn.fails("load(lambda i: repr(held))")
