"""Descriptors, threads and memory stay flat. NBSAFE_EPOCHS=1000 runs the whole day."""

import os
import sys

import pytest

EPOCHS = int(os.environ.get("NBSAFE_EPOCHS", "100"))
EDIT = """
    %%worker_safe
    class Day(Dataset):
        def __init__(self): self.data = np.arange(200_000.0)
        def __len__(self): return 16
        def __getitem__(self, i): return torch.tensor(self.data[i] + {0}{1}), torch.ones(20_000)
"""
FIVE_EPOCHS = """
    loader = DataLoader(Day(), 2, num_workers=2)
    for _ in range(5):
        epoch += 1
        if epoch % 3 == 0: assert next(iter(loader))[0][0] == {0}
        else: assert torch.cat([small for small, large in loader]).tolist() == [i + {0} for i in range(16)]
"""


def usage(kernel):
    kernel.run("__import__('gc').collect()")
    processes = [kernel.process, *sorted(kernel.workers(), key=lambda worker: worker.pid)]
    return {p.pid: (p.num_fds(), p.num_threads(), p.memory_info().rss / 1e6) for p in processes}


@pytest.mark.skipif(sys.platform == "win32", reason="counts descriptors")
@pytest.mark.timeout(1800)
def test_a_long_day(new_kernel):
    kernel = new_kernel().prepare()
    kernel.run("epoch, zero = 0, np.zeros(())")
    warm_up = 4
    for edit in range(warm_up + EPOCHS // 5):
        if edit == warm_up:
            morning = usage(kernel)
        # Every other edit uses a computed value, so that both routes of the transport are taken.
        kernel.run(EDIT.format(edit, " + zero" * (edit % 2)), FIVE_EPOCHS.format(edit))
    evening = usage(kernel)
    print(f"descriptors, threads and MB by process: {list(morning.values())} -> {list(evening.values())}")
    assert evening.keys() == morning.keys()
    for pid, (descriptors, threads, megabytes) in evening.items():
        assert descriptors <= morning[pid][0]
        assert threads <= morning[pid][1]
        # IPython keeps every cell's source and syntax tree, and so does nbsafe.
        assert megabytes < morning[pid][2] + 10 + EPOCHS / 100
