"""Generated notebooks give the same batches under spawn as without workers. NBSAFE_NOTEBOOKS sets how many."""

import collections
import os
import random

import pytest

NOTEBOOKS = int(os.environ.get("NBSAFE_NOTEBOOKS", "10"))
DEFINITIONS = {
    "helper": [
        "def helper(i): return i * SCALE + {n}",
        "def helper(i): return TABLE[i % 2] + {n}",
        "def helper(i, shift=SCALE): return i + shift + {n}",
        "def helper(i, table=TABLE): return table[0] + {n}",
        "helper = lambda i: i - {n}",
        "def build():\n    def down(i): return down(i - 1) + TABLE[0] if i else {n}\n    return down\nhelper = build()",
        "if SCALE > 2:\n    def helper(i): return {n}\nelse:\n    def helper(i): return -{n}",
    ],
    "Base": [
        "class Base(Dataset):\n    offset = {n}\n    def __len__(self): return 2\n    def get(self, i): return helper(i) + self.offset",
        "class Base(Dataset):\n    offset = SCALE\n    def __len__(self): return 2\n    def get(self, i): return self.offset + {n}",
        "class Base(Dataset):\n    offset, seen = 0, [{n}]\n    def __len__(self): return 2\n    def get(self, i): return self.seen[-1] + self.offset",
    ],
    "Data": [
        "class Data(Base):\n    def __getitem__(self, i): return self.get(i) + {n}, isinstance(self, Base), {where}",
        "class Data(Base):\n    def __getitem__(self, i): return super().get(i) * OPTIONS['factor'], type(self) is Data, {where}",
        "class Data(Base):\n    def __init__(self): self.table, self.step = TABLE, helper\n"
        "    def __getitem__(self, i): return self.step(self.table[1]), self.table is TABLE, {where}",
    ],
}
CHANGES = [
    "SCALE = {n}",
    "SCALE = int(np.int64({n}))",
    "SCALE += 1",
    "SCALE = float(SCALE)",
    "TABLE = [{n}, 2]",
    "TABLE[0] = {n}",
    "TABLE.reverse()",
    "OPTIONS['factor'] = {n}",
    "OPTIONS = dict(factor={n})",
    "Base.offset = {n}",
    "Data.offset = {n}",
    "Base.get = lambda self, i: {n}",
    "getattr(Base, 'seen', []).append({n})",
    "dataset.offset = {n}",
    "helper.__defaults__ = helper.__defaults__ and (type(helper.__defaults__[0])([{n}]) if type(helper.__defaults__[0]) is list else {n},)",
    "def wrap(inner): return lambda i: inner(i) + {n}\nhelper = wrap(helper)",
]
WHERE = "sys._getframe().f_globals['__name__']"
ITERATE = """
    with_workers, without = (list(DataLoader(dataset, None, num_workers=n)) for n in (1, 0))
    assert repr([s[:2] for s in with_workers]) == repr([s[:2] for s in without]), (with_workers, without)
    with_workers[0][2] == "__main__"
"""


def notebook(rng):
    def definitions(*names):
        texts = [rng.choice(DEFINITIONS[name]).format(n=rng.randrange(3), where=WHERE) for name in names]
        return rng.choice(["", "%%worker_safe\n", "%%worker_safe\n", "%%worker_safe named\n"]) + "\n".join(texts)

    yield "SCALE, TABLE, OPTIONS = 2, [1, 2], {'factor': 3}"
    yield from [definitions(*DEFINITIONS)] if rng.random() < 0.3 else [definitions(name) for name in DEFINITIONS]
    yield "dataset = Data()"
    for _ in range(12):
        yield ITERATE
        for _ in range(rng.randint(1, 2)):
            if rng.random() < 0.5:
                yield rng.choice(CHANGES).format(n=rng.randrange(9))
            else:
                names = list(DEFINITIONS)
                yield definitions(*names[(start := rng.randrange(3)) : rng.randint(start + 1, 3)])
                if rng.random() < 0.7:
                    yield "dataset = Data()"


@pytest.mark.timeout(3600)
def test_generated_notebooks(spawn, tmp_path):
    routes = collections.Counter()
    for seed in range(NOTEBOOKS):
        (folder := tmp_path / str(seed)).mkdir()
        spawn.begin_notebook(folder)
        cells = []
        for cell in notebook(random.Random(seed)):
            cells.append(cell)
            result = spawn.execute(cell)
            assert not result.error, f"notebook {seed}: {result.error}\n" + "\n# %%\n".join(
                c for c in cells if c is not ITERATE
            )
            if cell is ITERATE:
                routes["by value" if result.value == "True" else "sidecar"] += 1
    print(dict(routes))
    assert min(routes["by value"], routes["sidecar"]) >= NOTEBOOKS // 5
