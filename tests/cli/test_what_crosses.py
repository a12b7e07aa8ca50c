"""In each case, a line that ends in `#! rule` must be reported under that rule, and no other line may be."""

import re
import textwrap

import pytest

CASES = {
    "dataset, collate_fn and worker_init_fn": """
        class Rows(Dataset): ...  #! notebook-definition
        def pad(rows): ...  #! notebook-definition
        def unused(): ...
        ---
        DataLoader(Rows(), num_workers=1, collate_fn=pad,
                   worker_init_fn=lambda i: i)  #! lambda
    """,
    "a transform set on a Hugging Face dataset": """
        from datasets import load_dataset
        rows = load_dataset("mnist", split="train")
        rows.set_transform(lambda batch: batch)  #! lambda
        DataLoader(rows, num_workers=2)
    """,
    "positional arguments": "DataLoader([], 1, False, None, None, 2, lambda b: b)  #! lambda",
    "aliases": """
        import torch.utils.data as tud
        from torch.utils.data import DataLoader as DL
        Make = functools.partial(DL, num_workers=2)
        tud.DataLoader([], num_workers=2, collate_fn=lambda b: b)  #! lambda
        torch.utils.data.DataLoader([], num_workers=2, collate_fn=lambda b: b)  #! lambda
        Make([], collate_fn=lambda b: b)  #! lambda
    """,
    "subclasses of DataLoader stay in the kernel": """
        class Plain(DataLoader): ...
        class Fast(Plain):
            def __init__(self, *args, **kwargs):
                super().__init__(*args, num_workers=4, **kwargs)
        class Old(DataLoader):
            def __init__(self, data):
                DataLoader.__init__(self, data, num_workers=1, collate_fn=lambda b: b)  #! lambda
        Plain([], num_workers=2, collate_fn=lambda b: b)  #! lambda
        Fast([], collate_fn=lambda b: b)  #! lambda
        Old([])
    """,
    "keyword dicts": """
        options = dict(batch_size=2)
        options.update({"collate_fn": lambda b: b})  #! lambda
        cuda = {"num_workers": 1} if torch.cuda.is_available() else {}
        DataLoader([], **{**options, **cuda})
    """,
    "the transfer learning tutorial": """
        steps = {
            "train": T.Compose([T.ToTensor(), T.Lambda(lambda x: x)]),  #! lambda
            "val": T.Compose([lambda x: x]),  #! lambda
            "other": T.Compose([lambda x: x]),
        }
        sets = {x: datasets.ImageFolder(x, steps[x]) for x in ["train", "val"]}
        loaders = {x: DataLoader(sets[x], num_workers=4) for x in sets}
    """,
    "splits, subsets and sums": """
        class A(Dataset): ...  #! notebook-definition
        class B(Dataset): ...  #! notebook-definition
        train, val = random_split(A(), [0.5, 0.5])
        DataLoader(Subset(train, [0]) + B(), num_workers=os.cpu_count() // 2)
    """,
    "a transform set or added later": """
        steps = []
        if os.path.exists("x"):
            steps.append(lambda x: x)  #! lambda
        data = datasets.MNIST(".", transform=lambda x: x)
        loader = DataLoader(data, num_workers=2)
        loader.dataset.transform = T.Compose(steps)
        next(iter(loader))
    """,
    "partial": """
        def pad(rows, how): ...  #! notebook-definition
        DataLoader([], num_workers=2, collate_fn=functools.partial(
            pad, how=lambda x: x))  #! lambda
    """,
    "functions": """
        def make(data, workers=0):
            def local(rows): ...  #! notebook-definition
            return DataLoader(data, num_workers=workers, collate_fn=local)
        def objective(trial):
            return DataLoader([], num_workers=2, collate_fn=lambda b: b)  #! lambda
        ---
        make([lambda: 0])
        make([], workers=2)
    """,
    "Lightning": """
        import lightning as L
        class Rows(Dataset): ...  #! notebook-definition
        class Data(L.LightningDataModule):
            def __init__(self, workers=0):
                self.save_hyperparameters()
            def setup(self, stage):
                if stage == "fit":
                    self.rows = Rows()
            def train_dataloader(self):
                return DataLoader(self.rows, num_workers=self.hparams.workers)
        class NeverMade(L.LightningModule):
            def val_dataloader(self):
                return DataLoader([], num_workers=2, collate_fn=lambda b: b)  #! lambda
        L.Trainer().fit(model, datamodule=Data(3))
    """,
    "a bound method brings its object": """
        class Task:  #! notebook-definition
            def pad(self, rows): ...
            def loader(self):
                return DataLoader([], num_workers=2, collate_fn=self.pad)
        Task().loader()
    """,
    "handles on self": """
        import collections, lmdb, netCDF4, pathlib, tarfile
        class Rows(Dataset):  #! notebook-definition
            def __init__(self, path, mode="a"):
                self.text = open(path)  #! open-handle
                self.log = open(path, mode)  #! refused-handle
                self.x = h5py.File(path, "r")["group"]["x"]  #! open-handle
                self.out = h5py.File(path, mode="r+")  #! refused-handle
                self.ssh = netCDF4.Dataset(path).variables["ssh"]  #! open-handle
                self.txn = lmdb.open(path).begin()  #! open-handle
                self.tar = tarfile.open(path, "r:xz")  #! open-handle
                self.raw = (pathlib.Path(path) / "x").open()  #! open-handle
                self.counts = collections.defaultdict(lambda: 0)  #! lambda
        DataLoader(Rows("x"), num_workers=2)
    """,
    "handles that are not kept": """
        import json, numpy as np
        class Rows(Dataset):  #! notebook-definition
            def __init__(self, path):
                with open(path) as file:
                    self.lines = file.readlines()
                self.labels = json.load(open(path))
                self.words = [line.strip() for line in open(path)]
                store = h5py.File(path)
                self.x, self.y, self.n = store["x"][:], np.array(store["y"]), store["x"].shape
                self.z, self.one = store["z"][()], store["z"][0]
                self.gone = open(path)
                del self.gone
                self.lazy = None
            def __getitem__(self, i):
                if self.lazy is None:
                    self.lazy = h5py.File("x")
        list(DataLoader(Rows("x"), num_workers=2))
    """,
    "a lazy handle that the kernel opened": """
        class Rows(Dataset):  #! notebook-definition
            file = None
            def __getitem__(self, i):
                if self.file is None:
                    self.file = h5py.File("x")  #! open-handle
        rows = Rows()
        rows[0]
        DataLoader(rows, num_workers=2)
    """,
    "a handle that __getstate__ may drop": """
        class Rows(Dataset):  #! notebook-definition
            def __init__(self):
                self.file = open("x")
            def __getstate__(self):
                return {}
        DataLoader(Rows(), num_workers=2)
    """,
    "global handles": """
        log = open("seen", "w")  #! refused-handle
        setup_log = open("setup", "w")
        file = open("other", "w")
        class Rows(Dataset):  #! notebook-definition
            def __init__(self):
                setup_log.write("made")
            def note(self):
                log.write("read")
            def __getitem__(self, i):
                with open("x") as file:
                    self.note()
        DataLoader(Rows(), num_workers=2)
    """,
    "a loader used inside with": """
        with h5py.File("x") as file:  #! open-handle
            list(DataLoader(file["x"], num_workers=2))
    """,
    "lambdas that stay in the kernel": """
        class Order(torch.utils.data.Sampler):
            def __init__(self, key):
                self.key = key
        files = sorted(os.listdir("."), key=lambda name: name)
        files.sort(key=lambda name: name)
        DataLoader(files, num_workers=2, sampler=Order(lambda i: i))
        DataLoader(list(map(lambda x: x, files)), num_workers=2, batch_sampler=Order(lambda i: i))
        DataLoader(table.map(lambda row: row).filter(lambda row: row), num_workers=2)
        DataLoader(datasets.ImageFolder(".", is_valid_file=lambda name: True), num_workers=2)
    """,
    "a name that is bound again": """
        class Rows(Dataset): ...
        ---
        %%writefile rows.py
        class Rows(Dataset): ...
        DataLoader(Rows(), num_workers=2)
        ---
        from rows import Rows
        DataLoader(Rows(), num_workers=2)
    """,
    "another DataLoader": """
        class DataLoader:
            def __init__(self, data, num_workers): ...
        DataLoader(lambda: 0, num_workers=2)
    """,
    "code for another platform": """
        def train():
            list(DataLoader([], num_workers=2, collate_fn=lambda b: b))
        if sys.platform.startswith("linux"):
            train()
    """,
    "magics keep line numbers": """
        %%capture

        !pip install a \\
            b
        %matplotlib inline
        files = !ls
        DataLoader?
        %time DataLoader([], num_workers=2, collate_fn=lambda b: b)  #! lambda
        ---
        #@title Colab form
        %%time
        await thing()
        DataLoader([], num_workers=2, collate_fn=lambda b: b)  #! lambda
    """,
}


@pytest.mark.parametrize("name", CASES)
def test_case(found, name):
    cells = textwrap.dedent(CASES[name]).strip().split("\n---\n")
    expected = [
        f"{mark[1]} {cell}:{number}"
        for cell, source in enumerate(cells, 2)
        for number, line in enumerate(source.split("\n"), 1)
        if (mark := re.search(r"#! (\S+)$", line))
    ]
    assert found(*cells) == expected


def loader_with(options):
    return f"list(DataLoader([], collate_fn=lambda b: b, {options}))"


WORKER_COUNTS = [
    ("n = {}", "num_workers=n"),
    ("class CFG:\n    workers = {}", "num_workers=CFG.workers"),
    ("class CFG:\n    workers = 7\nCFG.workers = {}", "num_workers=CFG().workers"),
    ("cfg = {{'data': {{'workers': {}}}}}", "num_workers=cfg['data']['workers']"),
    ("cfg = {{}}", "num_workers=cfg.get('workers', {})"),
    ("from types import SimpleNamespace\ncfg = SimpleNamespace(n={})", "num_workers=cfg.n"),
    ("from dataclasses import dataclass\n@dataclass\nclass C:\n    n: int = 5", "num_workers=C(n={}).n"),
    (
        "import argparse\np = argparse.ArgumentParser()\np.add_argument('--n', default={})",
        "num_workers=p.parse_args([]).n",
    ),
    ("options = {{'num_workers': 9}}\noptions['num_workers'] = {}", "**options"),
    ("", "num_workers=min({}, os.cpu_count())"),
    ("", "num_workers=4 if sys.platform == 'linux' else {}"),
    ("", "num_workers={} if os.name == 'nt' else 0"),
    ("", "num_workers=0 if os.name == 'nt' else {}"),
    ("import platform", "num_workers=0 if platform.system() in ('Windows', 'Linux') else {}"),
    ("if torch.cuda.is_available():\n    n = {}\nelse:\n    n = 0", "num_workers=n"),
    ("", "num_workers=int(os.environ.get('N', '{}'))"),
]


@pytest.mark.parametrize(("setup", "options"), WORKER_COUNTS)
def test_the_worker_count_is_followed(found, setup, options):
    assert found(setup.format(0), loader_with(options.format(0))) == []
    assert found(setup.format(2), loader_with(options.format(2))) == ["lambda 3:1"]


@pytest.mark.parametrize(
    ("setup", "options"),
    [
        ("", "batch_size=2"),
        ("import multiprocessing as mp", "num_workers=4 if mp.get_start_method() == 'fork' else 0"),
        ("from config import WORKERS", "num_workers=WORKERS"),
        ("", "num_workers=2, multiprocessing_context='fork'"),
        ("import multiprocessing as mp", "num_workers=2, multiprocessing_context=mp.get_context('fork')"),
        ("torch.multiprocessing.set_start_method('fork', force=True)", "num_workers=2"),
    ],
)
def test_a_loader_that_is_not_known_to_spawn_is_silent(found, setup, options):
    assert found(setup, loader_with(options)) == []
