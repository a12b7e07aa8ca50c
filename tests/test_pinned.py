"""Loaders with `pin_memory=True`. torch's thread for that runs here without a GPU, and copies in place of pinning."""

import sys
import textwrap

import pytest
from harness import METHODS, Kernel

pytestmark = pytest.mark.own_kernel
WITHOUT_A_GPU = """
    import threading
    torch.accelerator.is_available = lambda: True
    torch.accelerator.current_accelerator = lambda *args, **options: torch.device("cuda")
    torch.accelerator.current_device_index = lambda: 0
    torch.accelerator.set_device_index = lambda index: None
    pinners, delay = set(), 0
    def pin(tensor):
        pinners.add(threading.current_thread())
        time.sleep(delay)
        return tensor.clone()
    torch.Tensor.pin_memory = pin
"""


@pytest.fixture(scope="module", params=METHODS)
def kernel(request, tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("pinned"), request.param, extension=False).prepare()
    # Before nbsafe is loaded, and where it does not look, these are no changes for workers to be given.
    kernel.silently(f"exec({textwrap.dedent(WITHOUT_A_GPU)!r}, fake := dict(globals(), __name__='comm'))")
    kernel.silently("%load_ext nbsafe")
    kernel.run(
        "def pinned(function, **options): return DataLoader(Each(function, 8), None, num_workers=2, pin_memory=True, **options)"
    )
    yield kernel
    assert kernel.stop() == []


@pytest.fixture(autouse=True)
def threads_have_run_and_ended(kernel):
    kernel.silently("fake['pinners'].clear(); fake['delay'] = 0")
    yield
    kernel.silently("sys.last_traceback = sys.last_value = sys.last_exc = loader = None; __import__('gc').collect()")
    assert kernel.value("{thread.is_alive() for thread in fake['pinners']}") == {False}
    assert kernel.value("__import__('multiprocessing').active_children()") == []


@pytest.mark.parametrize("persistent", [False, True])
def test_whole_and_abandoned_epochs(kernel, persistent):
    shown = kernel.run(f"""
        loader = pinned(lambda i: print("loading") or torch.full((1 << 16,), i), persistent_workers={persistent})
        assert int(next(iter(loader))[0]) == 0
        assert [int(batch[-1]) for _ in range(2) for batch in loader] == [*range(8)] * 2
    """)
    assert shown.count("loading") >= 16


def test_an_error_names_its_sample(kernel):
    error = kernel.fails("list(pinned(lambda i: torch.tensor(1 // (i - 5))))")
    assert error.startswith("ZeroDivisionError") and "sample 5" in error


def test_the_stop_button(kernel):
    cell = "for batch in pinned(lambda i: torch.tensor(time.sleep(600 * (i > 0)) or i)): print('batch')"
    assert "KeyboardInterrupt" in kernel.fails(cell, on_text=kernel.interrupt_on("batch", 0.3))


@pytest.mark.skipif(sys.platform != "linux", reason="only there does a batch's memory come from the living worker")
def test_a_killed_worker_is_named_though_it_takes_the_thread_along(kernel):
    error = kernel.fails("""
        torch.multiprocessing.set_sharing_strategy("file_descriptor")
        fake["delay"] = 0.5
        def sample(i):
            if i == 4: time.sleep(0.2); os.kill(os.getpid(), 9)
            return torch.full((1 << 16,), i)
        for batch in pinned(sample, prefetch_factor=4): time.sleep(2)
    """)
    assert "was killed (SIGKILL)" in error


@pytest.mark.parametrize("persistent", [False, True])
def test_an_epoch_goes_on_after_a_death_and_its_batches_are_pinned(kernel, persistent):
    shown = kernel.run(f"""
        def sample(i):
            if i == 5 and os.path.exists("kill"): os.remove("kill"); __import__("psutil").Process().kill(); time.sleep(60)
            return torch.full((1 << 16,), i)
        open("kill", "w").close()
        loader = pinned(sample, persistent_workers={persistent})
        assert [int(batch[-1]) for _ in range(2) for batch in loader] == [*range(8)] * 2
    """)
    assert shown.count("New workers go on") == 1
    assert kernel.value("len(fake['pinners'])") == (2 if persistent else 3)
