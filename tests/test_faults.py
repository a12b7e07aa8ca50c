"""Each fault ends in time, in a result or a clear error. The next epoch works, and nothing is left behind."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import METHODS, Kernel, wait_until

pytestmark = pytest.mark.own_kernel
LINUX = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's limits and mounts")
STAGES = ["pickling", "loading", "worker_init_fn", "fetching", "collating", "returning"]
KILLED = "exited with code" if sys.platform == "win32" else "was killed"
FAULTS = {"raise": "injected", "exit": "exited with code 7", "kill": KILLED, "hang": "KeyboardInterrupt"}

FAULTY = """
    import pathlib, psutil
    # A file says where to fail. A changed environment variable would cost new workers, and each takes seconds.
    ORDER = pathlib.Path("order").absolute()
    ORDER.write_text("")
    def reach(stage):
        where, _, fault = ORDER.read_text().partition(" ")
        if stage != where: return
        if fault == "raise": raise ValueError("injected")
        if fault == "exit": os._exit(7)
        if fault == "kill": psutil.Process().kill()
        print("hanging", flush=True)
        while True: time.sleep(0.05)
    class Sample:
        def __init__(self, i): self.value, self.shared = torch.tensor(i), torch.ones(40_000 * (i % 2))
        def __getstate__(self): return reach("returning") or vars(self)
    class Faulty(Dataset):
        def __init__(self): self.bulk = np.zeros(100_000)
        def __getstate__(self): return reach("pickling") or vars(self)
        def __setstate__(self, state): reach("loading"); vars(self).update(state)
        def __len__(self): return 6
        def __getitem__(self, i): return reach("fetching") or Sample(i)
    def collate(sample): return reach("collating") or sample
    def init(worker): reach("worker_init_fn")
    loader = DataLoader(Faulty(), None, num_workers=2, collate_fn=collate, worker_init_fn=init, persistent_workers=PERSISTENT)
    def epoch(): return [int(sample.value) for sample in loader]
"""


class Watched:
    """A kernel with a temporary folder of its own, so that what it leaves there can be seen."""

    def __init__(self, method, root):
        self.temporary = root / "t"
        self.temporary.mkdir()
        self.kernel = Kernel(root, method, environment=dict.fromkeys(["TMPDIR", "TEMP", "TMP"], str(self.temporary)))
        self.kernel.prepare()
        self._files = self.files()

    def files(self):
        return {path.name for path in self.temporary.iterdir() if not path.name.startswith(("ipykernel", "torch"))}

    def assert_nothing_is_left(self):
        # The last traceback may hold an iterator, so another error takes its place.
        self.kernel.fails("loader = None; 1 / 0")
        self.kernel.run("__import__('gc').collect()", "%nbsafe stop")
        helpers = ("resource_tracker", "forkserver")
        assert [c for c in self.kernel.children() if not any(name in " ".join(c.cmdline()) for name in helpers)] == []
        # Wine can leave the console host of a worker that was ended as it started, and with it that worker's
        # journal. A fault in nbsafe would leave one for every worker.
        allowed, seconds = (2, 10) if "WINEPREFIX" in os.environ else (0, 0)
        assert wait_until(lambda: len(self.files() - self._files) <= allowed, seconds), self.files()
        if sys.platform == "linux":
            assert "memfd:nbsafe" not in Path(f"/proc/{self.kernel.process.pid}/maps").read_text()
            assert [
                f for f in Path(f"/proc/{self.kernel.process.pid}/fd").iterdir() if "nbsafe" in str(f.resolve().name)
            ] == []


@pytest.fixture(scope="module", params=[method for method in METHODS if method != "forkserver"])
def watched(request, tmp_path_factory):
    watched = Watched(request.param, tmp_path_factory.mktemp("f"))
    yield watched
    try:
        watched.assert_nothing_is_left()
    finally:
        assert watched.kernel.stop() == []


def assert_next_epoch_works(kernel):
    kernel.run("ORDER.write_text(''); nbsafe.update(loader)")
    assert kernel.value("epoch()") == list(range(6))


# Pickling happens in the kernel, which a kill there would simply end. An exit differs from a kill only in its message.
@pytest.mark.parametrize(
    ("stage", "fault"),
    [(s, f) for s in STAGES for f in FAULTS if (s, f) != ("pickling", "kill") and (f != "exit" or s == "fetching")],
)
def test_a_fault_at_each_stage(watched, stage, fault):
    kernel = watched.kernel
    if kernel.method == "fork" and stage in ("pickling", "loading"):
        pytest.skip("fork has no such stage")
    kernel.run(f"PERSISTENT = {stage == 'fetching'}", FAULTY, f"ORDER.write_text('{stage} {fault}')")
    assert FAULTS[fault] in kernel.fails("epoch()", on_text=kernel.interrupt_on("hanging"))
    assert_next_epoch_works(kernel)


@pytest.mark.parametrize("fault", ["terminate", "kill", "suspend"])
def test_a_fault_while_idle(watched, fault):
    kernel = watched.kernel
    if kernel.method == "fork":
        pytest.skip("forked workers are never idle")
    kernel.run("PERSISTENT = False", FAULTY, "epoch()", "from nbsafe.workers.pool import pool")
    assert wait_until(lambda: not kernel.value("pool.is_warming_up()"))
    for worker in kernel.workers():
        getattr(worker, fault)()
    assert wait_until(lambda: fault == "suspend" or not kernel.workers())
    assert_next_epoch_works(kernel)


def test_a_worker_killed_in_the_middle_of_sending_a_batch(watched):
    watched.kernel.run("""
        import psutil
        batches = iter(DataLoader(Each(lambda i: bytes([i]) * 5_000_000, 8), None, num_workers=2))
        next(batches); time.sleep(1)
        for worker in batches._workers: psutil.Process(worker.pid).kill()
    """)
    shown = watched.kernel.run("assert list(batches) == [bytes([i]) * 5_000_000 for i in range(1, 8)]")
    assert "was killed (SIGKILL)" in shown


def test_a_timeout_ends_a_hang(watched):
    watched.kernel.run("load(abs)")
    assert "timed out" in watched.kernel.fails("load(lambda i: time.sleep(99), 1, timeout=1)")
    assert watched.kernel.value("load(abs)") == [0, 1, 2, 3]


@pytest.mark.core
@pytest.mark.parametrize("persistent", [False, True])
def test_the_stop_button_at_any_moment(watched, persistent):
    kernel = watched.kernel
    kernel.run(f"PERSISTENT = {persistent}", FAULTY, "%nbsafe stop")
    for delay in (0.5, *(0.0037 * step for step in range(4 if sys.platform == "win32" else 12))):
        result = kernel.execute(
            "print('go', flush=True)\nwhile True: epoch()", on_text=kernel.interrupt_on("go", delay)
        )
        assert result.error.startswith("KeyboardInterrupt")
        assert kernel.value("epoch()") == list(range(6))


@pytest.mark.core
def test_the_stop_button_while_an_abandoned_epoch_ends(watched):
    watched.kernel.run("load(abs)")
    result = watched.kernel.execute(
        """
        for _ in DataLoader(Each(lambda i: i and time.sleep(1) or i), num_workers=1):
            time.sleep(0.1)
            print("leaving", flush=True)
            break
        time.sleep(30)
        """,
        on_text=watched.kernel.interrupt_on("leaving", 0.2),
    )
    assert result.error.startswith("KeyboardInterrupt")
    assert watched.kernel.value("load(abs)") == [0, 1, 2, 3]


@pytest.mark.core
def test_the_stop_button_while_a_queues_lock_is_held(watched):
    watched.kernel.run("""
        class Pressed:
            def __iter__(self):
                yield from range(4)
                batches._index_queues[0]._notempty.acquire()
                raise KeyboardInterrupt
        batches = iter(DataLoader(range(9), None, sampler=Pressed(), num_workers=2))
    """)
    assert watched.kernel.fails("list(batches)").startswith("KeyboardInterrupt")
    assert watched.kernel.value("load(abs)") == [0, 1, 2, 3]


@pytest.mark.core
def test_loaders_iterated_from_two_threads(watched):
    watched.kernel.run("""
        from concurrent.futures import ThreadPoolExecutor
        def epochs(sign): return [load(lambda i: sign * i, 1) for _ in range(10)]
        with ThreadPoolExecutor() as threads: results = list(threads.map(epochs, [1, -1]))
    """)
    assert watched.kernel.value("results") == [[[0, 1, 2, 3]] * 10, [[0, -1, -2, -3]] * 10]


@pytest.mark.core
def test_unloading_in_the_middle_of_an_epoch(watched):
    kernel = watched.kernel
    kernel.run("batches = iter(DataLoader(Each(lambda i: torch.tensor(i), 20), None, num_workers=2)); next(batches)")
    pids = kernel.value("[worker.pid for worker in batches._workers]")
    kernel.run("%unload_ext nbsafe", "rest = list(batches); del batches")
    left = [child for child in kernel.children() if child.pid in pids]
    kernel.run("%load_ext nbsafe", "agree(lambda i: i)", "assert rest == list(range(1, 20))")
    assert left == []


def test_sidecars_deleted_under_a_live_kernel(watched):
    kernel = watched.kernel
    kernel.run("%%worker_safe\nclass Base:\n    def get(self, i): return i", "agree(Base().get)")
    shutil.rmtree(kernel.folder / "__nbsafe__")
    kernel.run("agree(Base().get)", "%%worker_safe\nclass Child(Base): pass", "agree(Child().get)")
    assert len(list(kernel.folder.glob("__nbsafe__/*.py"))) == 2


@LINUX
def test_a_low_limit_on_descriptors(watched):
    kernel = watched.kernel
    kernel.run("import resource\nlimits = resource.getrlimit(resource.RLIMIT_NOFILE)\nload(abs)")
    errors = []
    for spare in (-5, 0, 3, 7, 12, 18, 40):
        result = kernel.execute(f"""
            __import__("gc").collect()  # What earlier tests left would free descriptors half way.
            # The limit is on a descriptor's number, so the gaps that earlier tests left below it are filled.
            top, fillers = max(map(int, os.listdir("/proc/self/fd"))), [open(os.devnull)]
            while fillers[-1].fileno() < top: fillers.append(open(os.devnull))
            resource.setrlimit(resource.RLIMIT_NOFILE, (fillers[-1].fileno() + 1 + {spare}, limits[1]))
            try: load(Each(lambda i: torch.ones(40_000), 200))
            finally: resource.setrlimit(resource.RLIMIT_NOFILE, limits); [file.close() for file in fillers]
        """)
        errors += filter(None, [result.error])
        assert kernel.value("load(abs)") == [0, 1, 2, 3]
    assert errors and all("open files" in error for error in errors), errors


@pytest.mark.core
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("ending", ["killed", "restarted"])
def test_a_kernel_that_ends_in_the_middle_of_an_epoch(tmp_path_factory, method, ending):
    watched = Watched(method, tmp_path_factory.mktemp("k"))
    kernel = watched.kernel
    kernel.run("""
        load(abs, 3)
        batches = iter(DataLoader(Each(lambda i: torch.ones(40_000) if i < 2 else time.sleep(999)), num_workers=2))
        next(batches), next(batches)
    """)
    children = kernel.children()
    if ending == "restarted":
        kernel.manager.shutdown_kernel()
        assert wait_until(lambda: not any(child.is_running() and child.status() != "zombie" for child in children), 30)
    assert kernel.stop() == []
    assert wait_until(lambda: not watched.files(), 10), watched.files()


def _with_mount(path, size):
    """A launcher that gives the kernel a small file system of its own at `path`."""
    launcher = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        f'mount -t tmpfs -o size={size} none "$0" && cd "$PWD" && exec "$@"',
        str(path),
    ]
    with contextlib.suppress(OSError):
        if subprocess.run([*launcher, "true"], capture_output=True, timeout=30).returncode == 0:
            return launcher
    pytest.skip("this machine gives no private mounts")


@LINUX
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_small_dev_shm(new_kernel, method):
    kernel = new_kernel(method, launcher=_with_mount("/dev/shm", "4m")).prepare()
    kernel.run("data = np.ones(20_000_000)", "assert load(lambda i: data[i]) == [1] * 4")
    kernel.run("batches = list(DataLoader(Each(lambda i: torch.full((2_000_000,), i)), 2, num_workers=2))")
    assert kernel.value("[batch[:, -1].tolist() for batch in batches]") == [[0, 1], [2, 3]]
    assert kernel.value("load(abs)") == [0, 1, 2, 3]


@LINUX
def test_a_full_disk(new_kernel, folder):
    places = {"TMPDIR": str(folder), "XDG_DATA_HOME": str(folder / "home")}
    kernel = new_kernel(launcher=_with_mount(folder, "64k"), environment=places).prepare()
    kernel.run(
        "import contextlib\nwith contextlib.suppress(OSError), open('filler', 'wb') as file: file.write(bytes(99_999))"
    )
    for name in ("", "tools"):
        error = kernel.fails(f"%%worker_safe {name}\ndef f(i): return i")
        assert "No space left" in error
        assert "\n" not in error
    assert kernel.value("[name for _, _, names in os.walk('.') for name in names]") == ["filler"]
    assert kernel.value("[int(t) for t in load(lambda i: print(i) or torch.tensor(i))]") == [0, 1, 2, 3]


@LINUX
def test_other_users_can_neither_read_a_payload_nor_plant_code(watched):
    kernel = watched.kernel
    kernel.run("path = set(sys.path)", "%%worker_safe\ndef sample(i): return torch.ones(40_000), sys.path")
    kernel.run("batches = iter(DataLoader(Each(sample, 99), None, num_workers=2)); _, in_worker = next(batches)")
    assert set(kernel.value("list({*sys.path, *in_worker} - path)")) <= {str(kernel.folder)}
    for path in watched.temporary.rglob("*"):
        assert path.parent != watched.temporary or path.name not in watched.files() or path.stat().st_mode & 0o077 == 0
    assert watched.files()
    if kernel.method != "fork":
        assert [c for worker in kernel.workers() for c in worker.net_connections("inet")] == []
    assert not [name for name in os.listdir("/dev/shm") if "nbsafe" in name]
    kernel.run("del batches")
