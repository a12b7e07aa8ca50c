"""`@nbsafe.cache`."""

import copy
import dataclasses
import multiprocessing
import os
import pathlib
import pickle
import random
import sys
import time

import numpy as np
import pytest
import torch
from harness import DEADLINE, python

import nbsafe

pytestmark = pytest.mark.core
PHOTOS = """
    import copy, nbsafe, uuid
    os.mkdir("calls")
    def calls(): return len(os.listdir("calls"))
    class Pixel:
        def __init__(self, value): self.value = value
    class Photos(Dataset):
        def __init__(self, first): self.first = first
        def __len__(self): return 8
        @nbsafe.cache
        def load(self, i):
            open(f"calls/{uuid.uuid4()}", "w").close()
            return Pixel(self.first + i)
        def __getitem__(self, i): return self.load(i).value
    class Others(Photos): pass
    def epoch(photos, **options): return sorted(DataLoader(photos, None, shuffle=True, num_workers=2, **options))
"""


def test_a_method_is_shared_by_workers_and_epochs_and_a_copy_is_another_dataset(nb):
    nb.run(PHOTOS, "train = Others(0)", "assert epoch(train) == epoch(train) == list(train[i] for i in range(8))")
    assert nb.value("calls(), tuple(train.load.cache_info()[:4])") == (8, (16, 8, None, 8))
    nb.run("val = copy.copy(train); val.first = 100", "assert epoch(val) == epoch(val) == list(range(100, 108))")
    assert nb.value("calls()") == 16
    assert nb.run("Photos.load.cache_clear(); epoch(train); epoch(train);") == "" and nb.value("calls()") == 24


def test_a_marked_cell_and_a_script_with_stock_workers(spawn):
    marked = "\n".join(line[4:] for line in PHOTOS.split("\n") if "mkdir" not in line)
    (spawn.folder / "calls").mkdir()
    spawn.run(
        f"%%worker_safe data{marked}", "photos = Photos(0); assert epoch(photos) == epoch(photos) and calls() == 8"
    )
    (spawn.folder / "train.py").write_text(
        "from data import *\nif __name__ == '__main__':\n    photos = Photos(5)\n"
        "    print([epoch(photos, multiprocessing_context='spawn')[0] for _ in range(2)], photos[0], calls())"
    )
    assert python("train.py", folder=spawn.folder).strip() == "[5, 5] 5 16"


def test_arguments_are_told_apart_by_value():
    seen = []
    echo = nbsafe.cache(lambda *args, **options: seen.append(args) or len(seen))
    different = [1, "1", b"1", 1.5, None, (1,), [1], {1}, {1: 1}, pathlib.Path("1"), np.ones(1), np.ones(1, "f4")]
    different += [torch.ones(1), torch.zeros(1), ("list", 1), random.Random(), random.Random()]
    assert [echo(each) for each in different * 2] == [*range(1, len(different) + 1)] * 2
    assert echo(np.int64(1)) == 1 and echo(a=1, b=2) == echo(b=2, a=1) != echo(a=2, b=1)
    with pytest.raises(TypeError, match="cannot tell one object from another"):
        echo(object())


def test_each_caller_gets_a_copy_and_an_error_is_not_kept():
    source, failures = np.zeros(3), [OSError("once")]

    @nbsafe.cache
    def load(index):
        """Its own words."""
        if failures:
            raise failures.pop()
        return source

    with pytest.raises(OSError, match="once"):
        load(0)
    for _ in range(2):
        load(0)[0] = 7
    assert (load(0)[0], source[0], load.__doc__, load.cache_info().currsize) == (0, 0, "Its own words.", 1)
    with pytest.raises(TypeError, match="cannot be pickled"):
        nbsafe.cache(lambda: (n for n in "a"))()
    assert pickle.loads(pickle.dumps(copy.deepcopy(nbsafe.cache(abs))))(-2) == 2


def test_a_full_cache_keeps_what_it_has_and_says_so_once(capsys):
    load = nbsafe.cache(max_gb=0.03)(lambda index: np.full(1_000_000, index, "u1"))
    assert [int(load(index)[0]) for index in [*range(40)] * 2] == [*range(40)] * 2
    assert load.cache_info()[:4] == (29, 51, None, 29) and capsys.readouterr().err.count("is full") == 1
    load.cache_clear()
    assert load(39)[0] == 39 and load.cache_info()[:4] == (0, 1, None, 1)


def test_the_default_limit_and_bad_limits():
    import psutil

    assert 0 < nbsafe.cache(abs).cache_info().max_gb * 1e9 < psutil.virtual_memory().available / 3
    with pytest.raises(TypeError, match="max_gb=4"):
        nbsafe.cache(4)
    with pytest.raises(ValueError, match="above 0"):
        nbsafe.cache(max_gb=0)


@pytest.mark.skipif(sys.platform == "win32", reason="It forks.")
def test_a_process_that_is_killed_as_it_writes_leaves_no_bad_entry_and_no_lock():
    load, rng = nbsafe.cache(max_gb=1)(lambda index: bytes([index % 251]) * 300_000), random.Random(0)
    for first in range(0, 30_000, 1000):
        writer = multiprocessing.get_context("fork").Process(target=lambda at=first: [*map(load, range(at, at + 1000))])
        before = load.cache_info().currsize
        writer.start()
        deadline = time.monotonic() + DEADLINE
        while load.cache_info().currsize == before and time.monotonic() < deadline:
            time.sleep(0.001)
        time.sleep(rng.random() * 0.003)
        os.kill(writer.pid, 9)
        writer.join(DEADLINE)
        hits = load.cache_info().hits
        assert all(load(index) == bytes([index % 251]) * 300_000 for index in range(first, first + 40))
        assert load.cache_info().hits > hits


def test_a_miss_leaves_no_copy_of_its_result_for_the_collector():
    import gc
    import tracemalloc

    large = nbsafe.cache(lambda i: bytes(1 << 20))
    gc.disable()
    tracemalloc.start()
    try:
        for i in range(20):
            large(i)
        assert tracemalloc.get_traced_memory()[0] < 5 << 20
    finally:
        tracemalloc.stop()
        gc.enable()


def test_an_attribute_of_a_dataclass_that_is_no_field_counts():
    @dataclasses.dataclass
    class Config:
        name: str = "a"
        size = 2

    size_of, larger = nbsafe.cache(lambda config: config.size), Config()
    larger.size = 9
    assert (size_of(Config()), size_of(larger)) == (2, 9)
