"""Processes other than a loader's workers."""

import socket
import sys

import pytest
from harness import python

POSIX = pytest.mark.skipif(sys.platform == "win32", reason="gloo on loopback is set up for POSIX here")
GLOO = "os.environ['GLOO_SOCKET_IFNAME'] = 'lo0' if sys.platform == 'darwin' else 'lo'"


@pytest.mark.core
def test_process_pool_and_executor(nb):
    shown = nb.run("""
        import dataclasses, multiprocessing
        from concurrent.futures import ProcessPoolExecutor
        @dataclasses.dataclass
        class Result:
            value: int
        POWER = 2
        def power(x): return Result(x ** POWER)
        class Child(multiprocessing.Process):
            def run(self):
                print("hello from the child")
                replies.put(power(3))
        replies = multiprocessing.Queue()
        # %%
        child = Child(); child.start()
        assert replies.get(timeout=80) == Result(9)
        child.join(60)
        with multiprocessing.Pool(1) as pool: assert pool.map_async(power, [2, 3]).get(80) == [Result(4), Result(9)]
        with ProcessPoolExecutor(1) as executor: assert executor.submit(power, 4).result(80) == Result(16)
    """)
    assert "hello from the child" in shown


@pytest.mark.core
def test_a_living_pool_gets_new_code_and_globals_and_keeps_what_its_initializer_set(spawn):
    spawn.run("""
        import multiprocessing
        SCALE, table = 1, None
        def start(value):
            global table
            table = value
        def look(i): return table[i] * SCALE
        pool = multiprocessing.Pool(1, start, ([5, 6],))
        assert pool.map_async(look, [0, 1]).get(80) == [5, 6]
        # %%
        SCALE = 10
        assert pool.map_async(look, [0]).get(80) == [50] and pool.map_async(lambda x: -x, [1]).get(80) == [-1]
        pool.terminate(); pool.join()
    """)


@pytest.mark.parametrize("pool", ["multiprocessing.Pool(1, start)", "ProcessPoolExecutor(1, initializer=start)"])
def test_what_an_initializer_did_outlasts_the_notebooks_later_edits(nb, pool):
    nb.run(f"""
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor
        model, STATE, SCALE = None, {{}}, 1
        class CFG: reader, size = None, 1
        def start():
            global model
            model = STATE["model"] = CFG.reader = "the worker's"
        def look(i): return model, STATE.get("model"), CFG.reader, CFG.size, SCALE
        with {pool} as pool:
            list(pool.map(look, [0]))
            model = STATE["note"] = "the notebook's"
            CFG.size = SCALE = 2
            (seen,) = pool.map(look, [0])
    """)
    untouched = 1 if nb.method == "fork" else 2
    assert nb.value("seen") == ("the worker's", "the worker's", "the worker's", untouched, untouched)


def test_a_frame_that_an_initializer_only_read_is_kept_up_to_date(spawn):
    pytest.importorskip("pandas")
    spawn.run("""
        import multiprocessing, pandas
        frame = pandas.DataFrame({"size": [1, 2], "name": ["a", "b"]})
        def first(i): return int(frame.loc[0]["size"])
        with multiprocessing.Pool(1, first, [0]) as pool:
            before = pool.map_async(first, [0]).get(80)
            frame = frame.assign(size=7)
            assert (before, pool.map_async(first, [0]).get(80)) == ([1], [7])
    """)


def test_a_wrapper_with_getattr_goes_to_a_pool_and_comes_back_in_a_batch(nb):
    nb.run("""
        import multiprocessing
        class Wrapper:
            def __init__(self, inner): self.inner = inner
            def __getattr__(self, name): return getattr(self.inner, name)
        def real(wrapper): return wrapper.real
        with multiprocessing.Pool(1) as pool: assert pool.map_async(real, [Wrapper(3)]).get(80) == [3]
        assert [wrapper.real for wrapper in load(lambda i: Wrapper(i))] == [0, 1, 2, 3]
    """)


def test_a_pool_gets_what_a_cell_did_to_a_library(spawn, module):
    module(spawn, "def label(i): return i\ndef read(i): return label(i)", installed=True)
    spawn.run("import multiprocessing\nlib.label = lambda i: -i")
    spawn.run("with multiprocessing.Pool(1) as pool: assert pool.map_async(lib.read, [1]).get(80) == [-1]")


def test_a_socket_can_still_be_handed_to_a_process(spawn):
    spawn.run("""
        import multiprocessing, socket
        near, far = socket.socketpair()
        near.settimeout(60)
        child = multiprocessing.Process(target=lambda line: line.send(b"!"), args=(far,)); child.start()
        assert near.recv(1) == b"!"
        child.join(60)
    """)


def test_what_cannot_reach_another_process_is_named(spawn, snapshot):
    spawn.run("import multiprocessing\nstream = (i for i in range(3))\ndef take(i): return next(stream)")
    assert spawn.fails("multiprocessing.Process(target=take, args=(0,), name='Reader').start()") == snapshot(
        name="start"
    )
    assert spawn.fails("with multiprocessing.Pool(1) as pool: pool.map_async(take, [0]).get(60)") == snapshot(
        name="task"
    )


def test_a_pool_whose_workers_cannot_load_does_not_hang(spawn):
    spawn.run("import multiprocessing\nclass Fragile:\n    def __reduce__(self): return divmod, (1, 0)")
    assert "ZeroDivisionError" in spawn.fails(
        "with multiprocessing.Pool(1, id, (Fragile(),)) as pool: pool.map_async(abs, [0]).get(60)"
    )


def test_loky_goes_on_working_with_current_globals(spawn):
    pytest.importorskip("loky")
    spawn.run("import loky; SCALE = 3", "%%worker_safe\ndef scaled(x): return x * SCALE", "SCALE = 10")
    spawn.run("with loky.ProcessPoolExecutor(1) as executor: assert executor.submit(scaled, 1).result(80) == 10")


RANK = """
    def rank_main(rank, /, **rendezvous):
        dist.init_process_group("gloo", **rendezvous)
        sampler = torch.utils.data.DistributedSampler(Squares())
        total = sum(DataLoader(Squares(), None, sampler=sampler, num_workers=1, multiprocessing_context="spawn"))
        dist.all_reduce(total)
        with open(f"total{rank}", "w") as file: file.write(str(total.item()))
        dist.destroy_process_group()

    class Squares(Dataset):
        def __len__(self): return COUNT
        def __getitem__(self, i): return torch.tensor(i * i)
"""


@POSIX
def test_ranks_started_from_a_cell_have_workers_of_their_own(spawn):
    spawn.run(f"import pathlib, torch.distributed as dist; COUNT = 4; {GLOO}", RANK, """
        address = pathlib.Path(os.environ["IPYTHONDIR"], "rendezvous").as_uri()
        torch.multiprocessing.spawn(lambda rank: rank_main(rank, init_method=address, rank=rank, world_size=2), nprocs=2)
    """)  # fmt: skip
    assert [(spawn.folder / f"total{rank}").read_text() for rank in range(2)] == ["14", "14"]


@POSIX
def test_a_named_sidecar_runs_under_torchrun(spawn):
    spawn.run("import torch.distributed as dist; COUNT = 4", "    %%worker_safe training" + RANK)
    script = (
        f"import os, sys, training\nif __name__ == '__main__':\n    {GLOO}\n    training.rank_main(os.environ['RANK'])"
    )
    (spawn.folder / "train.py").write_text(script)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    python(
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
        "train.py",
        folder=spawn.folder,
    )
    assert [(spawn.folder / f"total{rank}").read_text() for rank in range(2)] == ["14", "14"]


def test_a_helper_that_keeps_a_manager_reaches_a_process(spawn, module):
    module(spawn, "manager = None\ndef note(shared): shared['seen'] = True", installed=False)
    spawn.run("""
        import multiprocessing
        with multiprocessing.Manager() as lib.manager:
            child = multiprocessing.Process(target=lib.note, args=(shared := lib.manager.dict(),))
            child.start(); child.join(60)
            assert dict(shared) == {"seen": True}
    """)


def test_a_tensor_is_shared_with_a_process_that_would_start_without_nbsafe(spawn, module):
    module(spawn, "def fill(tensors):\n    for tensor in tensors: tensor.fill_(1)", installed=False)
    spawn.run("""
        import multiprocessing
        def filled_by(target):
            tensors = [torch.zeros(1) for _ in range(100)]
            child = multiprocessing.Process(target=target, args=(tensors,))
            child.start(); child.join(80)
            return child.exitcode, int(sum(tensors))
    """)
    assert spawn.value("[filled_by(lib.fill), filled_by(lambda given: lib.fill(given))]") == [(0, 100), (0, 0)]


def test_a_pool_returns_a_cells_lambda_and_refuses_a_modules_as_it_does_without_nbsafe(spawn, module):
    module(spawn, "def make(): return lambda: 1", installed=False)
    spawn.run("import multiprocessing\npool = multiprocessing.Pool(1)\ndef make(): return lambda: 2")
    assert spawn.value("pool.apply_async(make).get(80)()") == 2
    assert spawn.fails("with pool: pool.apply_async(lib.make).get(80)").startswith("MaybeEncodingError")


def test_a_pools_workers_share_the_notebooks_locks_and_shared_memory(nb):
    nb.run("""
        import multiprocessing
        lock, count, replies = multiprocessing.Lock(), multiprocessing.Value("i"), multiprocessing.Queue()
        filled = np.frombuffer(multiprocessing.RawArray("d", 3))
        def take(queue):
            global replies
            replies = queue
        def fill(i):
            with lock: count.value += 1
            filled[i] = i + 1
            replies.put(i)
        with multiprocessing.Pool(1, take, [replies]) as pool:
            pool.map_async(fill, range(3)).get(80)
            answers = [replies.get(timeout=20) for _ in range(3)]
    """)
    assert nb.value("(count.value, filled.tolist(), answers)") == (3, [1, 2, 3], [0, 1, 2])


def test_processes_that_start_one_after_another_each_get_their_own_arguments(spawn):
    spawn.run("""
        import multiprocessing
        def answer(results, number): results.put(number)
        results = multiprocessing.Queue()
        children = [multiprocessing.Process(target=answer, args=(results, number)) for number in range(3)]
        for child in children: child.start()
        assert sorted(results.get(timeout=60) for _ in children) == [0, 1, 2]
        for child in children: child.join(60)
    """)


def test_a_process_that_a_worker_forks_can_be_terminated_at_once(fork):
    fork.run("""
        import multiprocessing, signal
        def start_and_end(_):
            child = multiprocessing.Process(target=time.sleep, args=(5,))
            child.start(), child.terminate(), child.join(10)
            return child.exitcode
        assert set(DataLoader(Each(start_and_end, 20), None, num_workers=2)) == {-signal.SIGTERM}
    """)
