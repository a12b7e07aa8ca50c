"""Warm workers serve one job after another, and that must not show."""

import sys

import pytest
from harness import wait_until

pytestmark = pytest.mark.core
PIDS = "set(load(lambda i: os.getpid()))"

LIBRARY = """
    import functools, os
    CACHE, HOOKS, calls, _mode = {}, [], 0, "fast"
    FLAVOUR = os.environ.get("LIB_FLAVOUR")
    class Reader:
        def label(self): return 1
    def set_mode(mode):
        global _mode
        _mode = mode
    _table = None
    def table(path):
        global _table
        if _table is None: _table = open(path).read()
        return _table
    def _counter():
        n = 0
        def tick():
            nonlocal n
            return (n := n + 1)
        return tick
    tick = _counter()
    def count():
        global calls
        calls += 1
        return calls
    @functools.lru_cache
    def read(path):
        with open(path) as file: return file.read()
"""
# Each returns the same in a new process every time, and something else if the job before it shows.
LEAKS = {
    "a helper's cache": "return lib.CACHE.setdefault('key', time.time()) > START",
    "a global that is filled on first use": "return lib.table('now.txt') == str(START)",
    "a closure": "return lib.tick()",
    "a counter": "return lib.count()",
    "a patch that wraps": "label = lib.Reader.label; lib.Reader.label = lambda self: label(self) + 1; return lib.Reader().label()",
    "a setter": "mode = lib._mode; lib.set_mode('exact'); return mode",
    "a list of hooks": "lib.HOOKS.append(1); return len(lib.HOOKS)",
    "a cached file": "return lib.read('now.txt') == str(START)",
    "the environment": "found = os.environ.get('LEFT'); os.environ['LEFT'] = '1'; return found",
    "the folder": "found = os.getcwd(); os.chdir('..'); return found",
    "the path": "sys.path.append('left'); return sys.path.count('left')",
    "torch's dtype": "found = torch.get_default_dtype(); torch.set_default_dtype(torch.float64); return str(found)",
    "autocast": "found = torch.is_autocast_enabled('cpu'); torch.set_autocast_enabled('cpu', True); return found",
    "denormals": "found = sys.float_info.min / 2; torch.set_flush_denormal(True); return found",
    "a library's attribute": "found = hasattr(np, 'left'); np.__dict__['le' + 'ft'] = 1; return found",
    "a builtin": "import builtins; found = hasattr(builtins, 'left'); builtins.left = 1; return found",
    "a notebook global": "SEEN.append(1); return len(SEEN)",
    "a log handler": "import logging; log = logging.getLogger('job'); log.addHandler(logging.NullHandler()); return len(log.handlers)",
}


@pytest.mark.parametrize("installed", [True, False], ids=["installed", "own"])
@pytest.mark.parametrize("leak", LEAKS)
def test_a_job_leaves_nothing_for_the_next(spawn, module, leak, installed):
    if not installed and "lib." not in LEAKS[leak]:
        pytest.skip("the module plays no part")
    module(spawn, LIBRARY, installed=installed)
    spawn.run(f"SEEN = []\ndef leak(): {LEAKS[leak]}\ndef job(i): return leak(), os.getpid()", """
        results = []
        for _ in range(3):
            START = time.time()
            with open("now.txt", "w") as file: file.write(str(START))
            results += load(Each(job, 1), 1)
    """)  # fmt: skip
    first, *later = spawn.value("results")
    # The pid is a part of each result, since a new process would pass with no undoing at all.
    assert later == [first, first]


def test_a_mode_of_torch_that_a_job_leaves_on_reaches_no_other(spawn):
    spawn.run("def job(i): found = torch.ones(1).is_meta; torch.set_default_device('meta'); return found")
    assert spawn.value("load(Each(job, 1), 1) + load(Each(job, 1), 1)") == [False, False]


def test_a_job_does_not_begin_as_the_worker_that_the_last_one_was(spawn):
    spawn.run("""
        class Early(Each):
            def __setstate__(self, state): vars(self).update(state, seen=get_worker_info())
            def __getitem__(self, i): return self.seen, get_worker_info().num_workers
    """)
    assert spawn.value("[set(load(Early(abs), workers)) for workers in (2, 1, 2)]") == [{(None, n)} for n in (2, 1, 2)]


def test_the_same_processes_serve_every_loader(new_kernel):
    kernel = new_kernel().prepare()
    kernel.run("%nbsafe stop", "loader = DataLoader(range(2), num_workers=2)")
    assert wait_until(lambda: len(kernel.workers()) == 2)
    warm = {worker.pid for worker in kernel.workers()}
    kernel.run("loader = DataLoader(range(3), num_workers=2)", "del loader")
    assert len(kernel.workers()) == 2, "a loader that replaces another needs no workers of its own"
    assert kernel.value(PIDS) == warm == kernel.value(PIDS)
    assert kernel.value("__import__('multiprocessing').active_children()") == []
    assert kernel.value("len(set(load(lambda i: __import__('multiprocessing').current_process().name)))") == 2
    listed = kernel.run("%nbsafe workers")
    assert all(str(pid) in listed for pid in warm)
    kernel.manager.interrupt_kernel()
    assert kernel.value(PIDS) == warm

    assert "stopped 2 idle workers" in kernel.run("%nbsafe stop")
    assert kernel.workers() == []
    assert "%nbsafe stop" in kernel.run("%nbsafe workers")

    kernel.run("%config NbSafe.reuse_workers = False")
    assert not kernel.value(PIDS) & kernel.value(PIDS)
    assert kernel.workers() == []

    kernel.run("%config NbSafe.reuse_workers = True", "%config NbSafe.idle_seconds = 1", PIDS)
    assert wait_until(lambda: not kernel.workers())


@pytest.mark.parametrize(
    ("job", "reason"),
    [
        ("threading.Thread(target=time.sleep, args=(99,), name='sleeper', daemon=True).start()", "the thread sleeper"),
        ("os.open('left.txt', os.O_CREAT | os.O_RDWR)", "left.txt open"),
        ("subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(20)']).pid", "left the process"),
    ],
)
def test_a_worker_is_retired_with_its_reason(spawn, job, reason):
    spawn.run(
        f"import subprocess, threading\ndef job(i):\n    {job}\n    return os.getpid()",
        "(pid,) = load(Each(job, 1), 1)",
    )
    assert (pid := spawn.value("pid")) not in spawn.value(PIDS)
    assert reason in next(line for line in spawn.run("%nbsafe workers").splitlines() if str(pid) in line)


def test_a_variable_that_a_library_read_at_import(spawn, module):
    module(spawn, LIBRARY, installed=True)
    assert spawn.value("load(lambda i: lib.FLAVOUR)") == [None] * 4
    spawn.run("import importlib; os.environ['LIB_FLAVOUR'] = 'new'; importlib.reload(lib)")
    assert spawn.value("load(lambda i: lib.FLAVOUR)") == ["new"] * 4
    spawn.run("del os.environ['LIB_FLAVOUR']")


def test_a_variable_that_a_library_read_as_only_workers_imported_it(spawn, module):
    name = module(spawn, LIBRARY, installed=True).stem
    spawn.run(f"del lib, sys.modules[{name!r}]", f"def flavour(i): return __import__({name!r}).FLAVOUR")
    assert spawn.value("load(flavour)") == [None] * 4
    spawn.run("os.environ['LIB_FLAVOUR'] = 'new'")
    assert spawn.value("load(flavour)") == ["new"] * 4
    spawn.run("del os.environ['LIB_FLAVOUR']")


def test_a_library_that_a_job_imports_loses_the_kernels_settings_and_costs_no_worker(spawn, module):
    settings = module(spawn, "OPTIONS = {'width': 1}", installed=True).stem
    spawn.run("lib.OPTIONS['width'] = 2; settings = lib")
    module(spawn, f"def width(i): return __import__({settings!r}).OPTIONS['width']", installed=True)
    spawn.run("from nbsafe.workers.pool import pool\nload(abs); before = pool.retired_count")
    assert spawn.value("(load(lib.width) + load(lib.width), pool.retired_count - before)") == ([2] * 8, 0)


def test_waiting_workers_import_the_libraries_that_a_helper_needs_in_the_notebooks_folder(spawn, module):
    source = "import os, sys\nFOLDER, IN_A_JOB = os.getcwd(), hasattr(sys.modules['__main__'], 'display')"
    library = module(spawn, source, installed=True).stem
    module(
        spawn, f"import {library} as it\ndef seen(i): return it.FOLDER == it.os.getcwd(), it.IN_A_JOB", installed=False
    )
    assert spawn.value("load(lib.seen)") == [(True, False)] * 4


def test_a_variable_that_no_import_read_costs_no_worker_that_is_still_starting(spawn, module):
    spawn.run(
        "%nbsafe stop",
        "from nbsafe.workers.pool import pool; DataLoader([], num_workers=2); before = pool.retired_count",
    )
    spawn.run("os.environ['LIB_FLAVOUR'] = 'late'")
    module(spawn, LIBRARY, installed=True)
    assert spawn.value("(load(lambda i: lib.FLAVOUR), pool.retired_count - before)") == (["late"] * 4, 0)
    spawn.run("del os.environ['LIB_FLAVOUR']")


@pytest.mark.skipif(sys.platform != "linux", reason="uses eventfd")
def test_event_descriptors_cost_a_worker_only_if_they_pile_up(spawn):
    spawn.run(
        "%nbsafe stop",
        "def job(i): return os.eventfd(0) and os.getpid()",
        "pids = [load(Each(job, 1), 1)[0] for _ in range(27)]",
    )
    first, second = spawn.value("[pids.count(pid) for pid in dict.fromkeys(pids)]")
    assert first > 20 > second


def test_an_idle_worker_holds_no_file(spawn):
    pytest.importorskip("h5py")
    spawn.run("""
        import h5py, shutil
        os.mkdir("data")
        class Lazy(Dataset):
            file = None
            def __len__(self): return 4
            def __getitem__(self, i):
                self.file = self.file or h5py.File("data/a.h5")
                return int(self.file["x"][i])
        for value in (1, 2):
            with h5py.File("data/a.h5", "w") as file: file["x"] = [value] * 4
            next(iter(DataLoader(Lazy(), num_workers=2)))
            assert load(Lazy()) == [value] * 4
        shutil.rmtree("data")
    """)


def test_a_forked_child_forgets_the_pool(fork):
    fork.run("""
        import multiprocessing
        warm = set(load(lambda i: os.getpid(), multiprocessing_context="spawn"))
        child = multiprocessing.Process(target=lambda: sys.exit(len(sys.modules["nbsafe.workers.pool"].pool.idle)))
        child.start(); child.join(60)
        assert child.exitcode == 0 and set(load(lambda i: os.getpid(), multiprocessing_context="spawn")) == warm
    """)


def test_waiting_workers_are_capped_by_free_memory(new_kernel):
    kernel = new_kernel().prepare()
    kernel.run("import nbsafe.workers.memory as memory\nmemory._RESERVE = memory.available() - (700 << 20)")
    kernel.run("loader = DataLoader(range(9), num_workers=8)")
    assert 0 < kernel.value("len(sys.modules['nbsafe.workers.pool'].pool.idle)") < 8


def test_a_library_that_was_purged_and_imported_again(spawn, module):
    file = module(spawn, "def item(i): return 'old'", installed=True)
    spawn.run("load(lib.item); load(lib.item)")
    file.write_text("def item(i): return 'upgraded'")
    spawn.run(f"del sys.modules[lib.__name__]\nimport {file.stem} as lib")
    assert spawn.value("load(lib.item)") == ["upgraded"] * 4


def test_a_clone_beside_the_notebook_is_used_and_not_the_installed_copy(spawn, folder):
    for home, answer in (folder / "site-packages", "installed"), (folder, "clone"):
        (package := home / f"twice_{spawn.process.pid}").mkdir(parents=True)
        (package / "__init__.py").write_text(f"def item(i): return {answer!r}")
        for number in range(60):
            (package / f"part_{number}.py").touch()
    spawn.run(f"sys.path[:] = ['', *sys.path, os.path.abspath('site-packages')]\nimport {package.name} as lib")
    assert spawn.value("load(lib.item)") == ["clone"] * 4


def test_what_a_part_of_a_library_does_to_another_on_import_stays_for_later_jobs(spawn):
    (home := spawn.folder / "site-packages/twice_patching").mkdir(parents=True)
    (home / "__init__.py").touch()
    (home / "core.py").write_text("import torch\ntorch.Tensor.twice_as_much = lambda self: 2 * int(self)")
    spawn.run(f"""
        sys.path.append({str(home.parent)!r})
        def item(i):
            __import__("twice_" + "patching.core"[:99])
            return torch.tensor(i).twice_as_much()
    """)
    assert spawn.value("[load(item, 1) for _ in range(2)]") == [[0, 2, 4, 6]] * 2
