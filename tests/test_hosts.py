"""Where people really work: beside Colab's finders, under a debugger or nohup, and with the limits of macOS."""

import os
import signal
import sys

import pytest
from harness import wait_until

POSIX = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")
LINUX = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def test_a_finder_that_asks_all_the_others(tmp_path, monkeypatch):
    from nbsafe.base.patching import Patches

    class AsksTheOthers:
        def find_spec(self, name, path=None, target=None):
            others = [each for each in sys.meta_path if each is not self]
            return next(filter(None, (each.find_spec(name, path, target) for each in others)), None)

    (tmp_path / "asked_for.py").write_text("VALUE = 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", [AsksTheOthers(), *sys.meta_path])
    patches, seen = Patches(), []
    patches.when_imported("asked_for", seen.append)
    assert [module.VALUE for module in (__import__("asked_for"), *seen)] == [1, 1]


@POSIX
def test_batches_outlive_the_worker_that_shared_them(new_kernel):
    kernel = new_kernel(template=False).prepare()
    kernel.run("""
        import threading
        def leaves_a_thread(i): return threading.Thread(target=time.sleep, args=(60,), daemon=True).start() or torch.ones(1 << 16)
        batches = load(leaves_a_thread, 1)
    """)
    assert "thread" in kernel.run("%nbsafe workers")
    kernel.run("assert sum(batch.sum() for batch in batches) == 1 << 18", "del batches")


def test_an_epoch_that_a_cell_left_by_an_error_gives_its_workers_back(nb):
    nb.run("""
        def train():
            for batch in DataLoader(Each(lambda i: 1 / 0, 9), num_workers=2): pass
    """)
    nb.fails("train()")
    assert nb.value("__import__('multiprocessing').active_children()") == []
    nb.run("counted = enumerate(DataLoader(Each(lambda i: 1 // i), None, num_workers=2))")
    nb.fails("next(counted)")
    assert nb.value("list(counted)") == [(0, 1), (1, 0), (2, 0)]


def test_collecting_a_failed_epoch_closes_no_descriptor_twice(spawn):
    spawn.run("""
        import gc, threading
        strays, hook, threading.excepthook = [], threading.excepthook, lambda failure: strays.append(failure.exc_value)
        for _ in range(10):
            cycle = [iter(DataLoader(Each(lambda i: 1 / 0, 1), num_workers=2))]
            try: next(cycle[0])
            except ZeroDivisionError: cycle.append(cycle)
            del cycle
            gc.collect()
        time.sleep(0.2)
        threading.excepthook = hook
        assert not strays, strays
    """)


@LINUX
def test_a_hang_up_that_the_kernel_ignores_ends_no_worker(new_kernel):
    kernel = new_kernel(launcher=["nohup"]).prepare()
    request = kernel.send("for i in DataLoader(Each(lambda i: time.sleep(1) or i, 5), num_workers=1): print('batch')")
    result = kernel.collect(request, on_text=lambda _: os.killpg(kernel.process.pid, signal.SIGHUP))
    assert (result.error, result.text.count("batch")) == ("", 5)


@POSIX
def test_a_raised_limit_of_open_files_reaches_warm_workers(spawn):
    spawn.run("""
        import resource
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        def limit(i): return os.sysconf("SC_OPEN_MAX")
        try:
            for wanted in 300, 900:
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                assert load(limit) == [wanted] * 4
        finally: resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    """)


@LINUX
def test_a_drivers_socket_retires_no_worker(spawn):
    spawn.run("""
        import socket
        def ask_driver(i):
            if not hasattr(torch.cuda, "_driver"):
                (listener := socket.socket(socket.AF_UNIX)).bind(f"\\0driver-{os.getpid()}")
                torch.cuda._driver = listener.detach(), os.pipe()
            return os.getpid()
        %nbsafe stop
    """)
    assert spawn.value("len({pid for _ in range(3) for pid in load(ask_driver, 1)})") == 1


def test_lines_that_go_to_a_file_are_all_kept(nb):
    nb.run("""
        import contextlib
        %config NbSafe.max_output_lines = 3
        with open("log", "a") as file, contextlib.redirect_stdout(file):
            load(Each(lambda i: print(i, flush=True), 50))
    """)
    assert sorted(map(int, (nb.folder / "log").read_text().split())) == list(range(50))


def test_a_warning_of_torchs_names_the_line_that_it_names_without_nbsafe(nb):
    nb.run("""
        import warnings
        class Short(IterableDataset):
            def __len__(self): return 1
            def __iter__(self): return iter(range(2))
        loader = DataLoader(Short(), pin_memory=not torch.cuda.is_available())
        with warnings.catch_warnings(record=True, action="always") as caught:
            len(loader), list(loader)
    """)
    files = nb.value("[warning.filename for warning in caught]")
    assert files
    assert not [
        file for file in files if "nbsafe" in os.path.basename(os.path.dirname(os.path.dirname(file))) + file[:8]
    ]


def test_a_live_progress_bar_is_no_state(spawn, module):
    pytest.importorskip("tqdm")
    module(spawn, "from tqdm import tqdm\nlatest = None\ndef item(i): return i, len(tqdm._instances)", installed=True)
    shown = spawn.run(
        "lib.latest = lib.tqdm(DataLoader(Each(lib.item), None, num_workers=2))", "got = list(lib.latest)"
    )
    assert spawn.value("got") == [[i, 0] for i in range(4)]
    assert "nbsafe" not in shown
    assert "Traceback" not in shown


def test_a_snapshot_keeps_no_model_alive(spawn, module):
    module(spawn, "loaded = {}\ndef item(i): return len(loaded)", installed=True)
    spawn.run("""
        import gc, weakref
        alive = weakref.ref(lib.loaded.setdefault("large", torch.nn.Linear(2, 2)))
        agree(lib.item)
        lib.loaded.clear(); gc.collect()
        assert alive() is None
    """)


def test_a_torch_that_renames_its_worker_loop(new_kernel):
    kernel = new_kernel(extension=False).prepare()
    kernel.run("""
        loop = torch.utils.data._utils.worker._worker_loop
        loop.__code__ = loop.__code__.replace(co_name="_process_worker_loop")
        %load_ext nbsafe
        load(abs, 1)
    """)
    assert wait_until(kernel.workers, 5)


def test_cells_that_ran_in_colab_before_nbsafe_was_loaded():
    import linecache
    import types

    from nbsafe.notebook import cells

    file, history = "/tmp/ipython-input-1234567.py", types.SimpleNamespace(input_hist_parsed=["", "x = 1"])
    linecache.cache[file] = 6, None, ["x = 1\n"], file
    try:
        found = list(cells._earlier_cells(types.SimpleNamespace(compile=None, history_manager=history)))
    finally:
        del linecache.cache[file]
    assert (1, file) in [(cell.number, cell.filename) for cell in found]


@POSIX
def test_a_notebook_that_handles_the_stop_button_itself_keeps_its_epoch(nb):
    cell = """
        import signal
        presses, got = [], []
        before = signal.signal(signal.SIGINT, lambda *_: presses.append(1))
        try:
            for i in DataLoader(Each(lambda i: time.sleep(0.2) or i, 10), None, num_workers=2): got.append(print("batch") or i)
        finally: signal.signal(signal.SIGINT, before)
    """
    nb.run(cell, on_text=nb.interrupt_on("batch"))
    assert nb.value("presses, got") == ([1], list(range(10)))


def test_an_epoch_ends_though_its_queues_lock_is_held(nb):
    nb.run("""
        batches = iter(DataLoader(Each(abs, 99), num_workers=1))
        next(batches)
        batches._index_queues[0]._notempty.acquire()
        del batches
    """)
    assert nb.value("__import__('multiprocessing').active_children()") == []


@POSIX
def test_torchs_manager_of_shared_memory_does_not_hold_the_trackers_pipe(new_kernel):
    kernel = new_kernel(template=False).prepare()
    kernel.run("batches = load(lambda i: torch.ones(1 << 16), 1)", "%nbsafe stop")
    kernel.run("""
        import threading, multiprocessing.resource_tracker
        (as_at_exit := threading.Thread(target=multiprocessing.resource_tracker._resource_tracker._stop, daemon=True)).start()
        as_at_exit.join(20)
        assert not as_at_exit.is_alive()
    """)


def test_functions_that_a_library_looked_up_on_demand_are_no_loss(spawn, module):
    source = """
        import threading
        class Library:
            def __getattr__(self, name):
                if name[0] == "_": raise AttributeError(name)
                vars(self)[name] = found = (i for i in range(9)).__next__
                return found
        native = Library()
        def item(i): return native.count() * 0
    """
    module(spawn, source, installed=True)
    assert spawn.run("lib.item(0);", "assert load(lib.item) == [0] * 4") == ""
