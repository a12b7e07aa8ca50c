"""`nbsafe.update`."""

import pytest

pytestmark = pytest.mark.core
BATCHES = "[torch.as_tensor(batch).tolist() for batch in loader]"


@pytest.mark.parametrize(
    ("made_with", "changes", "expected"),
    [
        ("batch_size=2", "dataset=range(10, 13)", [[10, 11], [12]]),
        ("batch_size=2", "batch_size=3, drop_last=True", [[0, 1, 2]]),
        ("batch_size=2", "batch_size=None", [0, 1, 2, 3]),
        ("batch_size=None", "batch_size=4", [[0, 1, 2, 3]]),
        ("batch_size=2, shuffle=True", "sampler=[3, 1]", [[3, 1]]),
        ("batch_size=2, shuffle=True", "shuffle=False", [[0, 1], [2, 3]]),
        ("batch_size=2, shuffle=True", "batch_sampler=[[3], [0, 1]]", [[3], [0, 1]]),
        ("shuffle=True", "dataset=[7, 7]", [[7], [7]]),
        ("sampler=[1, 2]", "dataset=range(10, 20)", [[11], [12]]),
        ("batch_sampler=[[2, 1]]", "dataset=range(10, 20)", [[12, 11]]),
        ("batch_sampler=[[2, 1]]", "batch_sampler=None, batch_size=4", [[0, 1, 2, 3]]),
        ("batch_sampler=torch.utils.data.BatchSampler([3, 2, 1], 1, False)", "batch_size=2", [[3, 2], [1]]),
        ("batch_size=4, persistent_workers=True", "num_workers=0, collate_fn=sum", [6]),
        ("batch_size=4, persistent_workers=True", "dataset=range(5)", [[0, 1, 2, 3], [4]]),
    ],
)
def test_changes(nb, made_with, changes, expected):
    nb.run(
        f"loader = DataLoader(range(4), num_workers=2, {made_with})",
        "list(loader)",
        f"nbsafe.update(loader, {changes})",
    )
    assert nb.value(f"(len(loader), {BATCHES})") == (len(expected), expected)


def test_a_new_dataset_is_still_shuffled(spawn):
    spawn.run("loader = DataLoader(range(2), 50, shuffle=True)", "nbsafe.update(loader, dataset=range(50))")
    (batch,) = spawn.value(BATCHES)
    assert sorted(batch) == list(range(50)) != batch


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ("dataset=range(9), batch_size=0", "batch_size"),
        ("sampler=[0], shuffle=True", "mutually exclusive"),
        ("batch_sampler=[[0]], batch_size=3", "mutually exclusive"),
        ("dataset=range(9), workers=3", "no argument 'workers'"),
    ],
)
def test_a_bad_change_changes_nothing(spawn, changes, cause):
    spawn.run("loader = DataLoader(range(4), 2, num_workers=1)", "before = dict(vars(loader))")
    assert cause in spawn.fails(f"nbsafe.update(loader, {changes})")
    spawn.run("assert vars(loader) == before")


@pytest.mark.parametrize("persistent", [False, True])
def test_a_running_epoch_is_left_alone(nb, persistent):
    nb.run(
        f"loader = DataLoader(range(9), None, num_workers=2, persistent_workers={persistent})", "running = iter(loader)"
    )
    nb.run("next(running)", "nbsafe.update(loader, dataset=[5])")
    assert nb.value("(list(loader), list(running))") == ([5], list(range(1, 9)))


def test_with_no_arguments_it_refreshes_persistent_workers(nb):
    nb.run("SCALE = 1", "loader = DataLoader(Each(lambda i: SCALE, 1), None, num_workers=1, persistent_workers=True)")
    nb.run("list(loader)", "SCALE = 2")
    assert "global SCALE" in nb.run("assert list(loader) == [1]")
    assert nb.run("nbsafe.update(loader)", "assert list(loader) == [2] == list(loader)") == ""
    assert "needs a DataLoader, not list" in nb.fails("nbsafe.update([])")
