"""Each rule's examples, from its page in the manual, and ordinary notebooks on which all rules are silent."""

import re
import textwrap

import pytest

from nbsafe.checks.rules import RULES


def example(rule, kind):
    return re.search(rf"{kind}[^\n]*:\n\n```python\n(.*?)```", RULES[rule].__doc__, re.DOTALL)[1]


def skip_without_its_library(rule):
    if needed := re.search(r"Bad \(needs (\w+)\)", RULES[rule].__doc__):
        pytest.importorskip(needed[1])


def shown_by(kernel, source):
    """With a second cell, before which the hook looks at what the first has built."""
    result = kernel.execute(source)
    return result.error or result.text + kernel.run("if False: loader")


@pytest.mark.core
@pytest.mark.parametrize("rule", RULES)
def test_the_bad_example_is_reported(spawn, snapshot, rule):
    if "needs a GPU" in RULES[rule].__doc__ and not spawn.value("torch.cuda.is_available()"):
        pytest.skip("needs a GPU")
    skip_without_its_library(rule)
    shown = shown_by(spawn, example(rule, "Bad") + "None")
    assert shown.count(f"\n  {rule}  ") + shown.count(f" [{rule}]") == 1
    shown = re.sub(r"took [\d.]+ s, (.*) \d+ MB", r"took N s, \1 N MB", shown)
    assert "needs a GPU" in RULES[rule].__doc__ or shown == snapshot


@pytest.mark.parametrize("rule", RULES)
def test_the_good_example_is_silent(nb, rule):
    skip_without_its_library(rule)
    assert nb.run(example(rule, "Good") + "None", "if False: loader") == ""


@pytest.mark.parametrize("rule", ["lambda", "repeated-stream", "mixed-dtypes", "stale-workers"])
def test_a_rule_can_be_turned_off(nb, rule):
    assert nb.run(f"%config NbSafe.ignore = {rule!r}", example(rule, "Bad") + "None") == ""


def test_under_fork_what_would_fail_elsewhere_is_told(fork, snapshot):
    shown = fork.run("""
        dataset = Each(lambda i: i)
        dataset.log = open("log.txt", "w")
        assert load(dataset) == [0, 1, 2, 3]
    """)
    assert shown == snapshot


def test_a_tensor_on_a_device(spawn, snapshot):
    """torch's lazy device exists on any machine, and no more than a Mac's GPU can it be shared."""
    spawn.run("""
        import torch._lazy.ts_backend
        torch._lazy.ts_backend.init()
        dataset = TensorDataset(torch.ones(2, device="lazy"), torch.zeros(2, device="lazy"))
        dataset.mean, dataset.encoder = torch.ones(2, device="lazy"), (encoder := torch.nn.Linear(2, 2).to("lazy"))
    """)
    error = spawn.fails("load(dataset)")
    assert error == snapshot
    assert spawn.run(*re.findall("`(.*?)`", error), "agree(dataset);") == ""
    assert spawn.value("encoder.weight.device.type") == "lazy"


ORDINARY = {
    "a generator used only in __init__": """
        class Data(Each):
            def __init__(self):
                self.rng = np.random.default_rng(0)
                super().__init__(self.rng.random(4).item)
        load(Data())
    """,
    "a generator that a flag switches off": """
        class Split(Each):
            def __init__(self, name): self.name, self.train, self.length, self.rng = name, False, 4, np.random.default_rng(0)
            def noise(self): return self.rng.random()
            def crop(self, i):
                if self.name in ("val", "test"): return i
                return self.rng.integers(9)
            def __getitem__(self, i):
                if self.train and self.rng.random() < 0.5: i = -i
                return self.crop(i) + (self.noise() if self.name == "train" else 0)
        load(Split("val"))
    """,
    "generators that a config switches off": """
        import enum, types
        Mode = enum.Enum("Mode", "TRAIN VAL")
        class Jitter:
            def __init__(self): self.rng = np.random.default_rng(0)
            def __call__(self, i): return i + self.rng.random()
        class Split(Each):
            def __init__(self):
                self.mode, self.name, self.options, self.steps = Mode.VAL, "val", {"noise": 0}, []
                self.config, self.jitter, self.length = types.SimpleNamespace(augment=False), Jitter(), 4
            def __getitem__(self, i):
                if self.mode is Mode.TRAIN or self.mode == Mode.TRAIN or self.name.startswith("train"): i = self.jitter(i)
                return self.jitter(i) if self.config.augment or self.options["noise"] > 0 or self.steps else i
        load(Split())
    """,
    "a generator that is seeded for each sample": """
        class Seeded(Each):
            rng = np.random.RandomState(0)
            def __getitem__(self, i): return self.rng.seed(i) or self.rng.rand()
        load(Seeded(abs))
    """,
    "persistent workers and paths that the notebook sorts": """
        import pathlib
        paths = [pathlib.Path("a", name) for name in "ba"]
        loader = DataLoader(paths, None, num_workers=1, persistent_workers=True)
        for epoch in range(2): list(loader), sorted(paths), set(paths)
    """,
    "a set of strings whose order plays no part": """
        import random
        STOP = {"a", "the"}
        def sample(i):
            words = list(STOP)
            words.sort()
            if i < 0: raise ValueError(" ".join(STOP))
            return words[0], "a" in list(STOP), "a" in STOP, sorted(list(STOP)), random.choice(list(STOP)), any([w == "a" for w in STOP])
        load(sample)
    """,
    "a generator made for each sample": "def sample(i): return np.random.default_rng(i).random()\nload(sample)",
    "a generator for shuffling": "load(range(4), shuffle=True, generator=torch.Generator().manual_seed(0))",
    "functions imported from random": "from random import random\ndef sample(i): return random()\nload(sample)",
    "a stream with one worker": "class Stream(IterableDataset):\n    def __iter__(self): return iter(range(3))\nload(Stream(), 1)",
    "a stream of random draws": """
        class Noise(IterableDataset):
            def __iter__(self):
                for _ in range(3): yield torch.randn(1)
        load(Noise())
    """,
    "a stream split by worker_init_fn": """
        class Stream(IterableDataset):
            start = 0
            def __iter__(self): return iter(range(self.start, 4, 2))
        def split(worker): get_worker_info().dataset.start = worker
        load(Stream(), worker_init_fn=split)
    """,
    "a class run again unchanged": "class Same(Each): pass\nold = Same(abs)\nclass Same(Each): pass\nload(old)",
    "a lambda that only sorts": """
        class Sorted(Each):
            def __init__(self): super().__init__(sorted([3, 1, 2, 0], key=lambda x: -x).__getitem__)
        load(Sorted())
    """,
    "no workers": "file = open('log', 'w')\nloader = DataLoader(Each(lambda i: file), collate_fn=lambda rows: 0)\nlist(loader)",
    "persistent workers and a cache": """
        class Cached(Each):
            def __getitem__(self, i):
                self.latest = i
                return i
        loader = DataLoader(Cached(abs), num_workers=2, persistent_workers=True)
        for epoch in range(3):
            loader.dataset[epoch], list(loader)
    """,
    "a list's name used for the next fold": """
        loaders = []
        for chosen in ([0, 1], [2, 3]):
            loaders.append(DataLoader(range(4), sampler=SubsetRandomSampler(chosen), num_workers=1))
        [list(each) for each in loaders]
    """,
    "addresses that are only compared, beside large numbers": """
        rows, STAMPS = [[0], [1]], {1_700_000_000_000_000: 0}
        def count(i): return len({id(row) for row in rows}) + len(STAMPS)
        load(count)
    """,
    "a logger and a path": """
        import logging, pathlib
        log, root = logging.getLogger("data"), pathlib.Path()
        def sample(i): return log.debug("at %s", root)
        load(sample)
    """,
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_notebook_gets_no_finding(nb, name):
    assert nb.run(textwrap.dedent(ORDINARY[name]).strip() + ";", "if False: loader") == ""


@pytest.mark.parametrize(("workers", "epochs", "repeated_in"), [(2, 1, "worker"), (1, 2, "epoch"), (1, 1, None)])
def test_a_streams_generator_is_reported_once_it_has_repeated(nb, workers, epochs, repeated_in):
    shown = nb.run(f"""
        %config NbSafe.ignore = "repeated-stream"
        class Noise(IterableDataset):
            rng, unused = np.random.default_rng(0), np.random.default_rng(0)
            def __iter__(self): return (self.rng.random() if self.unused else 0 for _ in range(2))
        noise = Noise()
        for epoch in range({epochs}): load(noise, {workers})
    """)
    assert re.findall(r"(\S+) \(random generator\)\n.*more than one (\w+)", shown) == [
        (".dataset.rng", repeated_in)
    ] * bool(repeated_in)


PIPELINE = """
    import random
    class Step:
        def __init__(self, *steps): self.steps, self.rng = steps, random.Random()
        def __call__(self, i): return [self.rng.random(), shared.random(), *(n for step in self.steps for n in step(i))]
    shared = random.Random(0)
"""


def test_a_librarys_generators_are_seeded(nb, module):
    module(nb, PIPELINE, installed=True)
    # Each worker's first sample has the notebook's own states.
    draw = "draws = np.ravel(load(pipeline)[2:] + load(pipeline)[2:])"
    assert (nb.run("pipeline = lib.Step(lib.Step(), lib.Step())", draw), nb.value("len(set(draws))")) == ("", 2 * 2 * 6)


@pytest.mark.parametrize(
    "use",
    [
        "return list(CLASSES).index('cat')",
        "return [name == 'cat' for name in CLASSES]",
        "names = [*CLASSES]; return names[i % 2]",
        "return ' '.join(CLASSES)",
        "for name in CLASSES: HOT.append(name == 'cat')",
    ],
)
def test_the_order_of_a_set_of_strings_is_reported(spawn, use):
    shown = spawn.run("CLASSES, HOT = {'cat', 'dog'}, []", f"def label(i):\n    {use}", "load(label);")
    assert "uncarried-state  global CLASSES (set of strings; cell 2, line 2)" in shown


@pytest.mark.parametrize("rows", ["[[i] for i in range(4)]", "[(i, 'a') for i in range(4)]", "list(np.eye(4))"])
@pytest.mark.parametrize("known", ["{id(row): 1 for row in rows}", "{id(rows[2])}"])
def test_addresses_that_stand_for_objects_are_reported(spawn, rows, known):
    shown = spawn.run(
        f"rows = {rows}\nKNOWN = {known}", "def is_known(i): return id(rows[i]) in KNOWN", "load(is_known);"
    )
    assert "uncarried-state  global KNOWN (" in shown


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("np.float32(1)", "np.float32(5)"),
        ("torch.half", "torch.float"),
        ("torch.sin", "torch.cos"),
        ("datetime.date(2020, 1, 1)", "datetime.date(2021, 1, 1)"),
        ("bytearray(1)", "bytearray(b'1')"),
    ],
)
def test_persistent_workers_and_a_value_that_is_no_builtin(spawn, before, after):
    spawn.run(f"import datetime\ndataset = Each(abs)\ndataset.option = {before}")
    spawn.run("loader = DataLoader(dataset, num_workers=1, persistent_workers=True)\nlist(loader)")
    assert spawn.run(f"dataset.option = {before}", "list(loader);") == ""
    assert "stale-workers  .dataset.option" in spawn.run(f"dataset.option = {after}", "list(loader);")


def test_check_gives_data_and_starts_nothing(new_kernel):
    kernel = new_kernel().prepare()
    kernel.run(
        "%config NbSafe.reuse_workers = False",
        "dataset = Each(lambda i: i)\ndataset.rows = [None] * 5000 + [open('log', 'w')]",
    )
    kernel.run(
        "loader = DataLoader(dataset, num_workers=2, multiprocessing_context='spawn')", "state = torch.get_rng_state()"
    )
    found = "[(f.rule, f.severity, f.path, f.place) for f in nbsafe.check({})]"
    assert kernel.value(found.format("loader")) == [
        ("refused-handle", "error", ".dataset.rows[5000]", ""),
        ("lambda", "repair", ".dataset.function", "cell 2, line 1"),
    ]
    assert kernel.value("[f.path for f in nbsafe.check(dataset)]") == ["dataset.rows[5000]", "dataset.function"]
    assert kernel.value("list(nbsafe.check(DataLoader(dataset)))") == []
    assert kernel.value("torch.equal(state, torch.get_rng_state())") is True
    assert kernel.workers() == []
    assert "not the class Each itself" in kernel.fails("nbsafe.check(Each)")


def test_one_finding_can_be_ignored_without_its_rule(spawn):
    shown = spawn.run(
        "%config NbSafe.ignore = ['lambda:.dataset.function']", "load(lambda i: i, collate_fn=lambda x: x); None"
    )
    assert (".dataset.function" in shown, ".collate_fn" in shown) == (False, True)


def test_a_fault_in_a_rule_costs_one_line_and_no_epoch(nb):
    nb.run(
        "from nbsafe.checks.rules import RULES\nrule = RULES['repeated-stream']\ncheck, rule.check = rule.check, lambda _: 1 / 0"
    )
    shown = nb.execute(
        "try: assert load(abs) == load(abs) == [0, 1, 2, 3]\nfinally: rule.check = check", allows_a_fault=True
    )
    assert (shown.error, len(shown.text.splitlines())) == ("", 1)
    assert "skipped the rule repeated-stream" in shown.text
