"""`nbsafe.compare` and `nbsafe.tune`."""

import pytest

STATE = """
    import random
    def state():
        return repr((random.getstate(), np.random.get_state(), torch.get_rng_state().tolist(), own.bit_generator.state,
                     loader.generator.get_state().tolist(), loader.sampler.epochs, vars(loader)))
    class Counting(torch.utils.data.RandomSampler):
        epochs = 0
        def __iter__(self):
            self.epochs += 1
            return super().__iter__()
    own = np.random.default_rng(0)
    dataset = Each(lambda i: (torch.rand(1), np.random.rand(), random.random(), own.random()), 16)
    loader = DataLoader(dataset, 2, sampler=Counting(dataset), num_workers=2, generator=torch.Generator(), persistent_workers=True)
    list(loader)
    before = state()
"""


@pytest.mark.parametrize(
    ("sample", "field", "random_fields"),
    [
        ("{'x': torch.tensor([i, float('nan')]), 'name': str(i)}", None, ()),
        ("(torch.rand(2), np.random.rand(), i)", None, ("batch[0]", "batch[1]")),
        ("{'noise': np.random.default_rng().random(), 'i': i}", None, ("batch['noise']",)),
        ("{'x': torch.rand(1), 'y': i + (get_worker_info() is not None and i == 5)}", "batch['y']", ("batch['x']",)),
        ("torch.rand(1) * (2 if get_worker_info() else 1)", "batch", ("batch",)),
        (
            "torch.tensor(np.random.default_rng().random(), dtype=torch.half if get_worker_info() else None)",
            "batch",
            ("batch",),
        ),
        ("SEEN.append(i) or len(SEEN)", "batch", ()),
    ],
)
def test_compare_tells_randomness_from_a_difference(nb, sample, field, random_fields):
    nb.run(f"SEEN = []\nresult = nbsafe.compare(DataLoader(Each(lambda i: {sample}, 12), 2, num_workers=2))")
    assert nb.value("(bool(result), result.field, result.random_fields)") == (field is None, field, random_fields)


@pytest.mark.parametrize(
    ("sample", "field"),
    [
        ("torch.nested.nested_tensor([torch.ones(1), torch.ones(2) * odd()])", "batch[1]"),
        ("torch.empty(1, device='meta'), odd()", "batch[1]"),
        ("np.ma.masked_array([1], mask=odd())", "batch.mask"),
        ("vars(boxes := torch.ones(1).as_subclass(Boxes)).update(format=odd()) or boxes", "batch.format"),
    ],
)
def test_compare_looks_into_unusual_samples(spawn, sample, field):
    spawn.run(f"""
        class Boxes(torch.Tensor): pass
        def odd(): return get_worker_info() is not None
        def sample(i): return {sample}
        result = nbsafe.compare(DataLoader(Each(sample), None, num_workers=1, collate_fn=_unchanged))
    """)
    assert spawn.value("result.field") == field


def test_an_empty_loader_cannot_be_tuned(spawn):
    assert "gives no batch" in spawn.fails("nbsafe.tune(DataLoader(range(3), 4, drop_last=True))")


def test_what_compare_says(spawn, snapshot):
    spawn.run("""
        def sample(i): return {"image": torch.rand(2), "label": i if get_worker_info() is None or i < 3 else 0}
        class Stream(IterableDataset):
            def __iter__(self): return iter(range(9))
        train_loader, stream = DataLoader(Each(sample, 8), 2), DataLoader(Stream(), 2)
    """)
    assert spawn.run("%nbsafe compare train_loader --batches 1") == snapshot(name="same")
    assert spawn.run("%nbsafe compare train_loader") == snapshot(name="different")
    assert spawn.execute("%nbsafe compare stream").value == snapshot(name="stream")
    assert "at least 1" in spawn.fails("nbsafe.compare(train_loader, batches=0)")


@pytest.mark.parametrize(
    "call", ["assert nbsafe.compare(loader)", "assert nbsafe.tune(loader, 4, [0, 1]).measurements"]
)
def test_the_loader_and_the_random_state_are_left_as_they_were(nb, call):
    nb.run(STATE, call, "assert state() == before")


def test_tune_recommends_workers_for_samples_that_wait(spawn):
    spawn.run("load(abs, 4)", "def slow(i): return time.sleep(0.05) or i", "loader = DataLoader(Each(slow, 999))")
    result = spawn.execute("tuning = nbsafe.tune(loader, seconds=6, workers=[0, 4]); tuning")
    assert "use num_workers=4 for loader" in result.value
    assert any("measuring" in html for html in result.html)
    assert spawn.value("[(m.workers, m.memory_bytes > 0) for m in tuning.measurements]") == [(0, False), (4, True)]


def test_tune_goes_on_where_only_workers_are_set_up(spawn):
    spawn.run("def set_up(_): globals().update(table=[0] * 4)\ndef row(i): return table[i]")
    result = spawn.execute("nbsafe.tune(DataLoader(Each(row, 4), worker_init_fn=set_up), 1, [0, 1])")
    assert "use num_workers=1" in result.value and "It needs workers" in result.value


def test_tune_recommends_none_where_workers_only_cost(spawn):
    spawn.run("def sample(i): return time.sleep(0.02) if get_worker_info() else None", "load(abs)")
    assert spawn.value("nbsafe.tune(DataLoader(Each(sample), None), seconds=2, workers=[0, 1]).recommended") == 0


def test_tune_can_be_interrupted(spawn):
    spawn.run(STATE)
    spawn.run("print('go', flush=True); tuning = nbsafe.tune(loader, seconds=600)", on_text=spawn.interrupt_on("go", 1))
    assert "Interrupted" in spawn.value("repr(tuning)")
    spawn.run("assert state() == before")


def test_tune_keeps_to_its_budget_when_workers_hang(spawn):
    spawn.run("def sample(i): return time.sleep(999) if get_worker_info() else i")
    assert "time ran out before num_workers=1" in spawn.run(
        "nbsafe.tune(DataLoader(Each(sample)), seconds=2, workers=[0, 1])"
    )
    assert "seconds must be" in spawn.fails("nbsafe.tune(DataLoader([]), seconds=0)")
