"""An epoch goes on after a worker's death, with every batch once and in order."""

import os
import sys

import pytest
from harness import METHODS, wait_until
from test_faults import Watched

pytestmark = pytest.mark.own_kernel
# Wine and the route without a template take seconds for each new worker.
MOMENTS = int(os.environ.get("NBSAFE_KILLS", 3 if sys.platform == "win32" else 25))
FRAMES = """
    import pathlib, psutil, random, threading
    ORDERS = pathlib.Path("orders").absolute()
    ORDERS.mkdir(exist_ok=True)
    def order(*names):
        for number, name in enumerate(names): (ORDERS / f"{name}.{number}").touch()
    def reach(stage):
        for file in ORDERS.glob(f"{stage}.*") if torch.multiprocessing.parent_process() else ():
            try: file.unlink()
            except OSError: continue
            psutil.Process().kill(); time.sleep(60)
    class Sample:
        def __init__(self, values): self.values = values
        def __getstate__(self): return reach("returning") or vars(self)
    class Frames(Dataset):
        def __init__(self): self.first, self.table, self.paths = 0, [0], [f"clip_{i}.wav" for i in range(24)]
        def __setstate__(self, state): reach("loading"); vars(self).update(state)
        def __len__(self): return 24
        def __getitem__(self, i):
            reach(f"sample{i}")
            # Some batches go through shared memory, and some in the message itself.
            return torch.full((100_000 if i // 2 % 2 else 5000,), self.first + self.table[0] + i), torch.rand(())
    def collate(samples):
        reach("collating")
        return Sample([samples[0][0], samples[-1][0], samples[0][1]])
    def make(**options):
        return DataLoader(Frames(), 2, num_workers=2, collate_fn=collate, worker_init_fn=lambda _: reach("init"), **options)
    def epoch(loader): return [int(part[-1]) for batch in loader for part in batch.values[:2]]
    WHOLE = list(range(24))
"""


@pytest.fixture(scope="module", params=METHODS)
def watched(request, tmp_path_factory):
    watched = Watched(request.param, tmp_path_factory.mktemp("recovery"))
    watched.kernel.run("%config NbSafe.fork_warm_workers = True", FRAMES)
    if sys.platform == "linux":  # Otherwise torch keeps a socket for every worker that there has ever been.
        watched.kernel.run("torch.multiprocessing.set_sharing_strategy('file_descriptor')")
    yield watched
    assert watched.kernel.stop() == []


@pytest.fixture
def kernel(watched):
    yield watched.kernel
    watched.kernel.run("%config NbSafe.max_worker_deaths = 3", "%config NbSafe.seed_batches = False", "batches = None")
    watched.assert_nothing_is_left()


@pytest.mark.parametrize("persistent", [False, True])
def test_a_kill_at_each_stage(kernel, persistent):
    stages = ["init", "sample0", "sample13", "sample23", "collating", "returning"] + ["loading"] * (
        kernel.method != "fork"
    )
    for stage in stages:
        make = f"order('{stage}'); loader = make(persistent_workers={persistent})"
        shown = kernel.run(make, "assert epoch(loader) == WHOLE == epoch(loader)")
        assert shown.count("New workers go on") == 1, (stage, shown)
        assert ("on sample 13 (clip_13.wav), when it had" in shown) == (stage == "sample13"), shown


def test_kills_at_random_moments(kernel):
    """NBSAFE_KILLS sets how many."""
    kernel.run("rng = random.Random(0); loaders = make(), make(persistent_workers=True); epoch(loaders[1])")
    kernel.run("loaders[1]._iterator = None", "%nbsafe stop")
    count = kernel.process.num_handles if sys.platform == "win32" else kernel.process.num_fds
    before, replaced = count(), 0
    for _ in range(MOMENTS):
        replaced += "New workers go on" in kernel.run("""
            batches = iter(rng.choice(loaders)); got = epoch([next(batches) for _ in range(rng.randrange(6))])
            victim = psutil.Process(rng.choice(batches._workers).pid)
            timer = threading.Timer(rng.random() * 0.01, lambda: victim.is_running() and victim.kill()); timer.start()
            got += epoch(batches); timer.join()
            assert got == WHOLE, got
        """)
    kernel.run("del loaders, victim, batches; __import__('gc').collect()", "%nbsafe stop")
    print(f"{replaced} of {MOMENTS} kills hit an epoch")
    assert replaced >= MOMENTS // 3 and (sys.platform == "win32" or wait_until(lambda: count() <= before, 5))


def test_a_persistent_worker_that_dies_between_epochs(kernel):
    kernel.run(
        "loader = make(persistent_workers=True); epoch(loader); psutil.Process(loader._iterator._workers[1].pid).kill()"
    )
    assert "New workers go on" in kernel.run("assert epoch(loader) == WHOLE == epoch(loader)")


def test_new_workers_get_the_dataset_as_the_epoch_began(kernel):
    kernel.run("""
        loader = make(); batches = iter(loader); got = epoch([next(batches)])
        loader.dataset.first, loader.dataset.table[0] = 100, 1000; order("sample20")
        assert got + epoch(batches) == WHOLE and not list(ORDERS.iterdir())
    """)


@pytest.mark.parametrize("is_seeded", [False, True])
def test_new_workers_repeat_no_draw_and_a_seeded_run_is_the_same(kernel, is_seeded):
    kernel.run(f"%config NbSafe.seed_batches = {is_seeded}", """
        def draws(): torch.manual_seed(0); return [float(batch.values[2]) for batch in make(shuffle=True)]
        healthy = draws(); order("sample5"); hurt = draws()
    """)  # fmt: skip
    assert kernel.value("len(set(hurt)), hurt == healthy") == (12, is_seeded)


def test_when_it_raises(kernel):
    error = kernel.fails("order('sample7', 'sample7'); epoch(make())")
    assert "It died on sample 7 (clip_7.wav). It is the second time" in error
    error = kernel.fails("order('sample0', 'sample7', 'sample14', 'sample23'); epoch(make(prefetch_factor=1))")
    assert "That makes 4 dead workers" in error
    result = kernel.execute("%config NbSafe.max_worker_deaths = 0\norder('sample3'); epoch(batches := iter(make()))")
    assert "on sample 3" in result.error and "New workers" not in result.text
    assert "has ended, because a worker failed" in kernel.fails("next(batches)")
    kernel.run("%config NbSafe.max_worker_deaths = 3")
    stream = "class Stream(torch.utils.data.IterableDataset):\n    def __iter__(self): yield reach('stream') or 0"
    result = kernel.execute(f"{stream}\norder('stream'); list(DataLoader(Stream(), num_workers=1))")
    assert result.error.startswith("NbSafeError") and "New workers" not in result.text
