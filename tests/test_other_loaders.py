"""Whatever torch's iterator accepts: look-alike loaders and DataPipes. And a fault of nbsafe's own."""

import pytest

pytestmark = pytest.mark.core
PIPES = "from torch.utils.data.datapipes.iter import IterableWrapper"


@pytest.mark.parametrize("persistent", [False, True])
def test_an_object_that_only_looks_like_a_loader(nb, persistent):
    nb.run(f"""
        import types
        from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter
        real = DataLoader(Each(lambda i: 10 * i), None, num_workers=2, persistent_workers={persistent})
        alike = types.SimpleNamespace(**{{name: getattr(real, name) for name in dir(real) if name[:2] != "__"}})
        assert list(batches := _MultiProcessingDataLoaderIter(alike)) == [0, 10, 20, 30]
        if {persistent}:
            batches._reset(alike)
            assert list(batches) == [0, 10, 20, 30]
        del batches
    """)


def test_datapipes_bring_the_notebooks_code(nb):
    shown = nb.run(f"""
        {PIPES}
        from torch.utils.data.datapipes.map import SequenceWrapper
        FACTOR = 3
        def scale(n): return FACTOR * n
        assert load(IterableWrapper(range(4)).sharding_filter().map(scale).map(lambda n: n + 1)) == [1, 4, 7, 10]
        assert load(SequenceWrapper(range(3)).map(scale)) == [0, 3, 6]
    """)
    assert "repeated-stream" not in shown


@pytest.mark.parametrize("pipe", ["IterableWrapper(range(2)).map(abs)", "Own().batch(1)"])
def test_an_unsharded_datapipe_is_told(nb, pipe):
    nb.run(PIPES, "class Own(torch.utils.data.IterDataPipe):\n    def __iter__(self): yield from range(2)")
    assert "sharding_filter" in nb.run(f"assert len(load({pipe})) == 4")
    assert "repeated-stream" not in nb.run(f"assert len(load({pipe}.sharding_filter())) == 2")


@pytest.mark.parametrize(
    "step",
    [
        "checks.subject:Subject.of",
        "loader.launching:_observer_for",
        "loader.queues:prepare_for_sending",
        "workers.pool:Pool.start_missing",
    ],
)
def test_a_fault_of_nbsafes_own_leaves_the_loader_to_torch(nb, step):
    if nb.method == "fork" and "pool" in step:
        pytest.skip("forked workers need no pool")
    module, _, name = step.partition(":")
    result = nb.execute(
        f"""
        from unittest import mock
        loader = DataLoader(range(4), 2, num_workers=1)
        with mock.patch("nbsafe.{module}.{name}", side_effect=KeyError("planted")):
            assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]
        """,
        allows_a_fault=True,
    )
    assert not result.error
    (line,) = result.text.splitlines()
    assert "without nbsafe" in line and "planted" in line
    assert nb.value("__import__('multiprocessing').active_children()") == []
