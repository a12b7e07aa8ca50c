"""What works without nbsafe works with it, as quickly and as quietly."""

import signal
import sys

import pytest
from harness import runs, wait_until

POOL = "from nbsafe.workers.pool import pool"


@pytest.mark.core
def test_an_iterator_that_is_unused_or_dropped_costs_no_worker(spawn):
    spawn.run(POOL, """
        from tqdm.auto import tqdm
        %nbsafe stop
        def pid(i): return os.getpid()
        loader = DataLoader(Each(pid, 40), None, num_workers=2)
        first, retired = set(loader), pool.retired_count
        unused = [iter(loader) for _ in range(3)]
        next(iter(loader))
        later = {pid for epoch in range(3) for pid in tqdm(loader)}
    """)  # fmt: skip
    assert spawn.value("(later == first, pool.retired_count - retired)") == (True, 0)
    assert len(spawn.workers()) == 2


def test_a_librarys_idle_thread_costs_no_worker(spawn, module):
    source = """
        import concurrent.futures, os
        _threads = None
        def item(i):
            global _threads
            _threads = _threads or concurrent.futures.ThreadPoolExecutor(1)
            return _threads.submit(os.getpid).result()
    """
    module(spawn, source, installed=True)
    assert spawn.value("len({load(lib.item, 1)[0] for _ in range(3)})") == 1


def test_workers_that_are_retired_epoch_after_epoch_are_explained_once(spawn):
    spawn.run("def leak(i): return os.open('left.txt', os.O_CREAT | os.O_RDWR)\nload(abs); None")
    shown = spawn.run("for _ in range(5): load(Each(leak, 1), 1)")
    assert shown.count("waits for new workers") == 1
    assert "left.txt" in shown


def test_under_fork_output_is_complete_and_logs_are_made_in_the_worker(fork):
    shown = fork.run("""
        import logging
        class Noting(logging.Handler):
            def emit(self, record):
                with open("log.txt", "a") as file: print(os.getpid(), file=file)
        log = logging.Logger("own")
        log.addHandler(Noting())
        def sample(i): print("line\\n" * 400, end=""); log.error("x"); return os.getpid()
        assert set(load(sample)) == set(map(int, open("log.txt")))
    """)
    assert shown.count("line\n") == 1600


def test_under_fork_a_stream_on_one_unbuffered_file_gives_each_record_once(fork):
    fork.run("""
        with open("rows", "wb") as file: file.write(bytes(range(200)))
        class Stream(IterableDataset):
            file = open("rows", "rb", buffering=0)
            def __iter__(self):
                while record := self.file.read(1): yield record[0]
        assert sorted(load(Stream())) == list(range(200))
    """)


def test_an_endless_random_stream_is_not_told_that_it_repeats(nb):
    shown = nb.run("""
        class Noise(IterableDataset):
            def __iter__(self):
                while True: yield torch.rand(2)
        assert len({float(x[0]) for x, _ in zip(DataLoader(Noise(), None, num_workers=2), range(8))}) == 8
    """)
    assert shown == ""


@pytest.mark.core
def test_the_stop_button_lets_a_worker_clean_up_and_reaches_its_programs(nb):
    nb.run("""
        import psutil, subprocess
        def slow(i):
            try:
                program = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
                with open("half written", "w") as file: file.write(str(program.pid))
                print("now", flush=True)
                for _ in range(600): time.sleep(0.1)
            finally:
                os.rename("half written", "cleaned up")
    """)
    request = nb.send("load(Each(slow, 1), 1)")
    assert wait_until((nb.folder / "half written").exists)
    assert wait_until(lambda: (nb.folder / "half written").read_text())
    (program,) = [child for child in nb.children() if child.pid == int((nb.folder / "half written").read_text())]
    nb.manager.interrupt_kernel()
    assert "KeyboardInterrupt" in nb.collect(request).error
    assert (nb.folder / "cleaned up").exists()
    assert wait_until(lambda: not runs(program), 20)


@pytest.mark.parametrize("call", ["check(loader)", "compare(loader)", "tune(loader, seconds=4, workers=[0, 1])"])
def test_the_tools_leave_the_users_data_as_it_was(nb, call):
    nb.run(f"""
        class Scaling(Each):
            rows, cache = np.ones((8, 2)), {{}}
            def __getitem__(self, i):
                self.rows[i] *= 2
                return self.cache.setdefault(i, self.rows[i])
        loader = DataLoader(Scaling(abs, 8), 2, num_workers=1)
        nbsafe.{call}
        assert (Scaling.rows == 1).all() and not Scaling.cache
    """)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_under_fork_a_mapped_tensor_is_not_read(fork):
    fork.run("""
        import psutil, warnings
        np.zeros(64 << 20, "uint8").tofile("big")
        with warnings.catch_warnings(action="ignore"): tensor = torch.from_numpy(np.memmap("big", mode="r"))
        def sample(i): return int(tensor[i])
        loader = DataLoader(Each(sample), num_workers=1, persistent_workers=True)
        list(loader), list(loader)
        (resident,) = [each.rss for each in psutil.Process().memory_maps() if each.path.endswith("/big")]
        del loader
    """)
    assert fork.value("resident") < 16 << 20


@pytest.mark.skipif(sys.platform == "win32", reason="there the stop button never reaches more than the kernel")
def test_an_interrupt_that_reaches_only_the_kernel_lets_a_worker_clean_up(nb):
    nb.run("""
        def slow(i):
            try:
                open("begun", "w").close()
                time.sleep(60)
            finally:
                open("cleaned up", "w").close()
    """)
    request = nb.send("load(Each(slow, 1), 1)")
    assert wait_until((nb.folder / "begun").exists)
    nb.process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in nb.collect(request).error
    assert (nb.folder / "cleaned up").exists()


SCRATCH = """
    import os, shutil
    class Scratch:
        def __init__(self, folder): self.folder = folder; os.makedirs(folder, exist_ok=True)
        def __del__(self): shutil.rmtree(self.folder)
        def __len__(self): return 2
        def __getitem__(self, i): return os.path.exists(self.folder), os.path.exists(Scratch(f"own{i}").folder)
"""


@pytest.mark.parametrize("home", ["a cell", "a module", "a library"])
def test_a_workers_copy_deletes_nothing_as_it_goes(spawn, module, home):
    if home != "a cell":
        module(spawn, SCRATCH, installed=home == "a library")
    spawn.run("Scratch = lib.Scratch" if home != "a cell" else SCRATCH, "kept = Scratch('kept')")
    assert spawn.value("[load(kept, 1) for epoch in range(3)]") == [[(True, False)] * 2] * 3
    spawn.run("del kept")


def test_nor_does_it_if_the_job_fails_to_load(spawn):
    spawn.run(SCRATCH, "class Broken:\n    def __reduce__(self): return int, ('x',)", "kept = Scratch('kept')")
    assert "ValueError" in spawn.fails("load(kept, 1, worker_init_fn=__import__('functools').partial(print, Broken()))")
    spawn.run("%nbsafe stop")
    assert (spawn.folder / "kept").exists()
    spawn.run("del kept")


LAZY_WRITER = """
    class Logged:
        file = None
        def __len__(self): return 2
        def __getitem__(self, i):
            if {owner}.file is None: {owner}.file = open("log", "w")
            print(i, file=self.file, flush=True)
"""


@pytest.mark.parametrize("owner", ["self", "Logged"])
def test_a_file_that_is_opened_on_first_use_is_not_emptied(spawn, module, owner):
    module(spawn, LAZY_WRITER.format(owner=owner), installed=False)
    spawn.run("dataset = lib.Logged(); dataset[7]")
    assert "open for writing" in spawn.fails("load(dataset)")
    assert (spawn.folder / "log").read_text() == "7\n"


def test_an_object_that_would_reopen_its_file_to_write_is_refused(spawn, module):
    module(
        spawn, "class Store:\n    def __setstate__(self, state): open('kept', state['_mode']).close()", installed=True
    )
    spawn.run("(dataset := Each(abs)).store = lib.Store(); dataset.store._mode = 'w'")
    assert "open for writing" in spawn.fails("load(dataset)")
    assert not (spawn.folder / "kept").exists()


def test_logging_that_is_set_up_once_keeps_its_file(spawn):
    spawn.run("""
        import logging
        def log(text):
            logger = logging.getLogger("once")
            if not logger.handlers: logger.addHandler(logging.FileHandler("log", "w"))
            logger.warning(text)
        log("before")
        load(Each(log, 2), 1)
        logging.getLogger("once").handlers.pop().close()
    """)
    assert (spawn.folder / "log").read_text().split() == ["before", "0", "1"]


@pytest.mark.core
def test_a_killed_worker_is_replaced(spawn):
    shown = spawn.run("""
        def load_or_die(i):
            if i == 5 and not os.path.exists("killed"):
                open("killed", "w").close(); __import__("psutil").Process().kill(); time.sleep(60)
            return i
        assert list(DataLoader(Each(load_or_die, 8), None, num_workers=1)) == list(range(8))
    """)
    assert "on sample 5" in shown and "New workers go on" in shown


def test_a_sample_that_comes_back_does_not_delete_the_originals_file(nb):
    nb.run("""
        import gc
        class Clip:
            def __init__(self, name): self.path = os.path.abspath(name); open(name, "w").close()
            def __del__(self): os.remove(self.path)
        clips = [Clip(f"{i}.wav") for i in range(4)]
        count = len(load(clips)); gc.collect()
    """)
    assert len(list(nb.folder.glob("*.wav"))) == nb.value("count") == 4
    nb.run("del clips; gc.collect()")
    assert not list(nb.folder.glob("*.wav"))


def test_a_finalizer_that_a_dataset_registers_on_first_use_does_not_run_in_a_worker(nb):
    nb.run("""
        import shutil, weakref
        os.mkdir("scratch")
        class Tidy(Each):
            cleaner = None
            def __getitem__(self, i):
                self.cleaner = self.cleaner or weakref.finalize(self, shutil.rmtree, os.path.abspath("scratch"), True)
                return i
        for epoch in range(2): load(Tidy(None))
    """)
    assert (nb.folder / "scratch").exists()


@pytest.mark.parametrize("kind", ["NamedTemporaryFile", "TemporaryFile"])
def test_the_fix_for_a_temporary_file_is_not_to_close_it(spawn, kind):
    spawn.run(f"import tempfile; file = tempfile.{kind}()")
    message = spawn.fails("load(lambda i: file.name)")
    assert "Closing it would delete it" in message and "Close it" not in message
    spawn.run("file.close()")


def test_an_object_with_a_finalizer_comes_back_as_its_reducer_says(spawn):
    spawn.run("""
        class Rows:
            def __reduce__(self): return list, ([1],)
            def __del__(self): pass
    """)
    assert spawn.value("load(lambda i: Rows())") == [[1]] * 4
