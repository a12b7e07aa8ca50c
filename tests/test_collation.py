"""Workers collate as one process does."""

import pytest

pytestmark = pytest.mark.core

GENERATED = """
    import collections, hypothesis
    from hypothesis import strategies as st
    Pair = collections.namedtuple("Pair", "left right")
    DTYPES = ["bool", "uint8", "int8", "int32", "int64", "float16", "float32", "float64", "complex64"]

    def leaves(shape, convert):
        def make(dtype, number): return convert(np.full(shape, number).astype(dtype))
        return st.builds(make, st.sampled_from(DTYPES), st.sampled_from([0, 1, 200, 2**40 + 1, 1 / 3]))

    # A strategy for forms. Each form is a strategy for samples that can share a batch.
    forms = st.recursive(
        st.builds(leaves, st.sampled_from([(), (2,), (2, 3), (0,)]), st.sampled_from([torch.as_tensor, np.asarray]))
        | st.sampled_from([st.integers(0, 9), st.floats(0, 1), st.just("text")]),
        lambda inner: st.one_of(
            st.lists(inner, min_size=1, max_size=3).map(lambda parts: st.tuples(*parts)),
            st.dictionaries(st.sampled_from("abc"), inner, min_size=1).map(st.fixed_dictionaries),
            st.builds(lambda left, right: st.builds(Pair, left, right), inner, inner),
        ),
        max_leaves=5,
    )

    def described(value):
        if isinstance(value, torch.Tensor): return value.dtype, value.shape, repr(value.tolist())
        if isinstance(value, dict): return {key: described(item) for key, item in value.items()}
        return (type(value), [described(item) for item in value]) if isinstance(value, (list, tuple)) else value

    @hypothesis.settings(max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck))
    @hypothesis.given(forms.flatmap(lambda form: st.lists(form, min_size=2, max_size=6)), st.booleans())
    def collation_agrees(samples, is_wrapped):
        options = {"batch_size": 3, "collate_fn": (lambda rows: [torch.utils.data.default_collate(rows)]) if is_wrapped else None}
        assert described(load(samples, 1, **options)) == described(load(samples, 0, **options))

    with np.errstate(all="ignore"): collation_agrees()
"""


def test_generated_samples_of_mixed_dtypes(nb):
    pytest.importorskip("hypothesis")
    assert "mixed-dtypes" in nb.run(GENERATED)


def test_mixed_dtypes_are_reported_once_a_cell(nb, snapshot):
    nb.run("""
        samples = [{"image": torch.zeros(2), "label": [np.ones(2, "uint8" if i % 4 < 3 else "float64")]} for i in range(4)]
        loader = DataLoader(samples, 4, num_workers=2)
    """)
    assert nb.run("assert [batch['label'][0].dtype for batch in loader] == [torch.float64]") == snapshot(name="message")
    assert nb.run("assert list(loader) + list(loader)").count("mixed-dtypes") == 1


def test_ragged_shapes_are_named(spawn, snapshot):
    spawn.run("samples = [(torch.zeros(1 if i == 6 else 3, 9), i) for i in range(8)]")
    assert spawn.fails("list(DataLoader(samples, 4, num_workers=2))") == snapshot


def test_a_large_batch_is_stacked_straight_into_shared_memory(nb):
    nb.run("def collate(rows): return torch.utils.data.default_collate(rows).is_shared()")
    assert nb.value("load([torch.ones(20_000)] * 2, batch_size=2, collate_fn=collate)") == [True]
