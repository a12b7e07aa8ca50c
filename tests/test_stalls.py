"""No wait is silent, and a pool raises where it would hang."""

import os

import pytest

pytestmark = pytest.mark.core


def test_a_stuck_worker_is_shown_once_and_the_epoch_goes_on(nb):
    shown = nb.run("%config NbSafe.stall_seconds = 1", """
        def wait_for_the_server(): time.sleep(3)
        def sample(i): wait_for_the_server(); return i
        assert load(Each(sample, 2), 1) == [0, 1]
    """)  # fmt: skip
    assert shown.count("is doing nothing") == 1
    assert "in wait_for_the_server" in shown


@pytest.mark.skipif("WINEPREFIX" in os.environ, reason="Wine gives the caller's CPU time for every other process.")
def test_a_slow_worker_that_is_busy_is_no_alarm(nb):
    shown = nb.run("%config NbSafe.stall_seconds = 1.5", """
        def sample(i):
            end = time.monotonic() + 2.5
            while time.monotonic() < end: pass
        assert load(Each(sample, 1), 1) == [None]
    """)  # fmt: skip
    assert shown == ""


@pytest.mark.parametrize(
    ("task", "words"),
    [("os._exit(3)", "exited with code 3"), ("raise Picky('scan 7', 2)", "scan 7")],
    ids=["a death", "an error that cannot be rebuilt"],
)
def test_a_pool_raises_instead_of_hanging(nb, task, words):
    nb.run(f"""
        import multiprocessing
        class Picky(Exception):
            def __init__(self, name, code): super().__init__(name)
        def task(i): {task}
    """)
    assert words in nb.fails("with multiprocessing.Pool(1) as pool: pool.map(task, [1])")


def test_forked_pool_workers_do_not_read_each_others_records(fork):
    fork.run("""
        import multiprocessing
        running = iter(DataLoader(range(2), num_workers=1))
        with open("rows", "wb") as file: file.write(bytes(range(200)))
        file = open("rows", "rb", buffering=0)
        def read(i): file.seek(i); time.sleep(0.001); return file.read(1)[0]
        with multiprocessing.Pool(3) as pool: assert pool.map(read, range(200), 1) == list(range(200))
    """)


def test_a_crash_is_explained_though_standard_error_was_redirected(nb):
    nb.run(
        "import ctypes, faulthandler\ndef crash(i): os.dup2(os.open(os.devnull, os.O_WRONLY), 2); faulthandler._sigsegv()"
    )
    error = nb.fails("load(crash, 1)")
    assert "in crash" in error
    assert "another program" not in error
