"""Workers start early, and on Linux are forked from one clean process."""

import os
import sys

import pytest
from harness import USES_TEMPLATE, wait_until

LINUX = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a template")
POOL = "from nbsafe.workers.pool import pool"
ROUTES = pytest.mark.parametrize("forks", [pytest.param(True, marks=LINUX), False], ids=["forked", "spawned"])


@ROUTES
def test_a_process_imports_alongside_the_kernel_and_serves_the_first_epoch(new_kernel, module, forks):
    kernel = new_kernel()
    kernel.run(f"%config NbSafe.fork_warm_workers = {forks}")
    assert kernel.children() == []
    kernel.run("import torch")
    early = {process.pid for process in kernel.templates() + kernel.workers()}
    assert len(kernel.templates()) == forks
    module(kernel.prepare(), "import os\nos.environ['LD_LIBRARY_PATH'] = 'set by an import'", installed=True)
    kernel.run("os.environ.update(PYTHONHASHSEED='42', CUDA_VISIBLE_DEVICES='0')")
    assert kernel.value(f"load(lambda i: os.getppid() if {forks} else os.getpid(), 1)[0]") in early

    # A dataset's library is imported as soon as the dataset exists.
    module(kernel, "import os\nopen(f'imported {os.getpid()}', 'w').close()\ndef item(i): return i", installed=True)
    kernel.run("dataset = Each(lib.item)")
    assert wait_until(lambda: len(list(kernel.folder.glob("imported *"))) > 1)

    kernel.run("%config NbSafe.idle_seconds = 0.5")
    assert wait_until(lambda: not kernel.templates() + kernel.workers())


def test_under_fork_nothing_starts_early(fork):
    fork.run("%nbsafe stop", "%reload_ext nbsafe", "dataset = Each(abs)")
    assert fork.templates() + fork.workers() == []


@ROUTES
def test_the_stop_button_ends_no_process_that_is_still_importing(new_kernel, module, forks):
    kernel = new_kernel()
    kernel.run(f"%config NbSafe.fork_warm_workers = {forks}")
    source = """
        import os, sys
        if "ipykernel" not in sys.modules:
            open(f"importing {os.getpid()}", "w").close()
            while not os.path.exists("go on"): pass
        def item(i): return i
    """
    module(kernel.prepare(), source, installed=True)
    for _ in range(2):
        request = kernel.send("print('now'); load(lib.item, 1)")
        assert wait_until(lambda: list(kernel.folder.glob("importing *")))
        assert "KeyboardInterrupt" in kernel.collect(request, on_text=kernel.interrupt_on("now", 0.5)).error
    importers = set(kernel.folder.glob("importing *"))
    (kernel.folder / "go on").touch()
    kernel.run(POOL)
    assert kernel.value("(load(lib.item, 1), pool.retired_count)") == ([0, 1, 2, 3], 0)
    assert set(kernel.folder.glob("importing *")) == importers


@LINUX
@pytest.mark.parametrize(
    "pressure",
    ["%config NbSafe.idle_seconds = 0", "from nbsafe.workers import memory; memory._RESERVE = 1 << 60"],
    ids=["no idle time", "no free memory"],
)
def test_a_worker_that_an_epoch_waits_for_is_not_ended_as_idle(new_kernel, module, pressure):
    kernel = new_kernel().prepare()
    source = """
        import os, sys, time
        if "ipykernel" not in sys.modules:
            open(f"importing {os.getpid()}", "w").close()
            time.sleep(1.5)
        def item(i): return i
    """
    module(kernel, source, installed=True)
    kernel.run(pressure, "%nbsafe stop")
    assert kernel.value("load(lib.item, 1)") == [0, 1, 2, 3]
    assert wait_until(lambda: not kernel.templates() + kernel.workers())


@pytest.mark.skipif(not USES_TEMPLATE, reason="the shared kernel has no template")
def test_generators_that_an_import_made_are_as_in_new_interpreters(spawn, module):
    source = """
        import os, random, numpy
        IMPORTER = os.getpid()
        _draws = [each.random for each in (random.Random(), numpy.random.default_rng(), numpy.random.RandomState())]
        _seeded = [each.random for each in (random.Random(1), numpy.random.default_rng(1 << 120))]
        def item(i): return IMPORTER != os.getpid(), [draw() for draw in _draws], [draw() for draw in _seeded]
    """
    module(spawn, source, installed=True)
    spawn.run("%nbsafe stop")
    (was_forked, ours, seeded), (_, theirs, also_seeded) = spawn.value("load(Each(lib.item, 2))")
    assert was_forked
    assert len({*ours, *theirs}) == 6
    assert seeded == also_seeded


UNSAFE = {
    "a thread": """
        import queue, threading
        asked, answers = queue.Queue(), queue.Queue()
        def serve():
            while True: answers.put(asked.get())
        threading.Thread(target=serve, daemon=True).start()
        def item(i): asked.put(i); return answers.get(timeout=5) == i
    """,
    "a thread of compiled code": """
        import ctypes, os
        libc = ctypes.CDLL(None)
        libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.pause, None)
        _importer = os.getpid()
        def item(i): return _importer == os.getpid()
    """,
    "an open file": """
        import os
        _file = os.open(__file__, os.O_RDONLY)
        def item(i): return os.lseek(_file, 1, os.SEEK_CUR) == 1
    """,
}


@LINUX
@pytest.mark.parametrize("what", UNSAFE)
def test_a_library_that_is_unsafe_to_fork_is_imported_by_each_worker(new_kernel, module, what):
    kernel = new_kernel(template=True).prepare()
    module(kernel, UNSAFE[what], installed=True)
    assert kernel.value("load(Each(lib.item, 2))") == [True, True]
    assert wait_until(lambda: len(kernel.templates()) == 1)


@LINUX
def test_workers_outlive_no_template(spawn):
    spawn.run("%config NbSafe.fork_warm_workers = True")
    spawn.run("""
        def item(i): return i
        load(item)
    """)
    workers = spawn.workers()
    for template in spawn.templates():
        template.kill()
    assert wait_until(lambda: not set(workers) & set(spawn.workers()))
    assert spawn.value("load(item)") == [0, 1, 2, 3]


def test_an_optimizer_makes_workers_import_no_compiler(new_kernel):
    kernel = new_kernel().prepare()
    kernel.run("torch.optim.SGD([torch.ones(1)])", "heavy = {'torch._dynamo', 'torch.distributed.tensor'}")
    assert kernel.value("bool(heavy & sys.modules.keys())")
    assert kernel.value("load(lambda i: sorted(heavy & sys.modules.keys()))") == [[]] * 4


def test_a_validation_loader_inside_an_epoch_finds_its_workers_started(spawn):
    spawn.run("%config NbSafe.fork_warm_workers = False", "%nbsafe stop", POOL)
    spawn.run("train, valid = (DataLoader(Each(lambda i: os.getpid()), None, num_workers=1) for _ in range(2))")
    started = {worker.pid for worker in spawn.workers()}
    assert spawn.value("{pid for first in train for pid in (first, *valid)}") <= started


@pytest.mark.skipif(sys.platform == "win32", reason="Wine reports no process as idle")
@pytest.mark.parametrize("fault", ["time.sleep(600)", "os._exit(print('no licence', flush=True) or 3)"])
def test_a_worker_that_never_finishes_starting_is_replaced(new_kernel, folder, fault):
    (site := folder / "site").mkdir()
    (site / "sitecustomize.py").write_text(
        f"import os, sys, time\nfor name in os.listdir({str(site)!r}):\n"
        f"    if name.startswith('fail') and 'lifeline' in sys.argv[-1]: os.remove(os.path.join({str(site)!r}, name)); {fault}"
    )
    path = os.pathsep.join([str(site), *filter(None, [os.environ.get("PYTHONPATH")])])
    kernel = new_kernel(environment={"PYTHONPATH": path}, template=False).prepare()
    kernel.run("%nbsafe stop", "open('site/fail', 'w').close()")
    assert kernel.value("load(abs, 1)") == [0, 1, 2, 3]
    assert not (site / "fail").exists()
    if "licence" in fault:
        kernel.run("%nbsafe stop", "for n in range(9): open(f'site/fail{n}', 'w').close()")
        assert "no licence" in kernel.fails("load(abs, 1)")


def test_a_hash_seed_for_each_fold_keeps_the_workers(spawn):
    spawn.run(f"""
        {POOL}
        def fold(seed):
            os.environ["PYTHONHASHSEED"] = str(seed)
            return load(lambda i: os.environ["PYTHONHASHSEED"], 1)[0], pool.retired_count
        (_, before), later = fold(1), [fold(2), fold(3)]
        del os.environ["PYTHONHASHSEED"]
        assert later == [("2", before), ("3", before)], later
    """)


def test_a_loader_that_is_never_run_starts_no_more_workers_than_there_are_cores(spawn):
    spawn.run("%nbsafe stop", POOL, f"loader = DataLoader(range(4), num_workers={os.cpu_count() + 3})")
    assert 0 < spawn.value("len(pool.idle)") <= os.cpu_count()


def test_a_long_wait_for_new_workers_says_what_they_import(spawn, module):
    source = "import sys, time\nif 'ipykernel' not in sys.modules: time.sleep(4.5)\ndef item(i): return i"
    name = module(spawn, source, installed=True).stem
    (notice,) = spawn.execute("got = load(lib.item, 1)").html
    assert "waiting for new workers" in notice and name in notice
    assert spawn.execute("got = load(lib.item, 1)").html == []
