"""Real libraries, each against its result with no workers. None of them may cost a worker its place."""

import importlib.util
import shutil
from pathlib import Path

import pytest
from harness import Kernel

pytestmark = pytest.mark.ecosystem

DIGITS = """
    import torchvision, sklearn.datasets
    from PIL import Image
    digits = sklearn.datasets.load_digits()
    for number, (image, label) in enumerate(zip(digits.images[:400], digits.target)):
        os.makedirs(f"digits/{label}", exist_ok=True)
        Image.fromarray((image * 15).astype("uint8")).save(f"digits/{label}/{number}.png")
"""
TOKENIZER = """
    import tokenizers, transformers
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate("[PAD] a b c".split())}, "[PAD]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
    TEXTS = ["a b", "c", "b b c a", "a"] * 2
    tokenizer(TEXTS)
"""
# Each defines `run(workers)`.
NOTEBOOKS = {
    "torchvision ImageFolder": DIGITS + """
    def run(workers):
        torch.manual_seed(0)
        data = torchvision.datasets.ImageFolder("digits", torchvision.transforms.ToTensor(), target_transform=lambda y: 9 - y)
        model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 10))
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
        for epoch in range(2):
            for images, labels in DataLoader(data, 32, shuffle=True, num_workers=workers):
                optimizer.zero_grad()
                (loss := torch.nn.functional.cross_entropy(model(images), labels)).backward()
                optimizer.step()
                losses.append(loss.item())
        assert losses[-1] < losses[0]
        return losses
    """,
    "torchvision v2": """
    from torchvision import tv_tensors
    from torchvision.transforms import v2
    class Note(tv_tensors.TVTensor): pass
    @v2.functional.register_kernel("horizontal_flip", Note)
    def flip_note(note): return -note
    class Brighten(v2.Transform):
        def transform(self, part, params): return part + 1
    steps = v2.Compose([v2.RandomHorizontalFlip(1), Brighten(), v2.Lambda(lambda x: x * 2)])
    images = tv_tensors.Image(torch.arange(48.0).reshape(4, 3, 2, 2))
    def sample(i): return steps(tv_tensors.Image(images[i]), torch.tensor([i]).as_subclass(Note))
    def run(workers): return [(type(a), type(b), a.tolist(), b.tolist()) for a, b in load(sample, workers)]
    """,
    "lightning": """
    import lightning
    class Model(lightning.LightningModule):
        def __init__(self, workers):
            super().__init__()
            self.layer, self.workers = torch.nn.Linear(1, 1), workers
        def training_step(self, x, _): return (self.layer(x) - x).pow(2).mean()
        def validation_step(self, x, _): self.log("loss", self.training_step(x, 0))
        def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.01)
        def train_dataloader(self): return DataLoader(Each(lambda i: torch.tensor([i / 2]), 8), 2, True, num_workers=self.workers)
        def val_dataloader(self): return DataLoader(Each(lambda i: torch.ones(1)), 2, num_workers=self.workers)
    def run(workers):
        lightning.seed_everything(0, workers=True)
        trainer = lightning.Trainer(max_epochs=2, logger=False, enable_checkpointing=False, enable_progress_bar=False)
        trainer.fit(model := Model(workers))
        return model.layer.weight.item()
    """,
    "transformers Trainer": TOKENIZER + """
    config = transformers.BertConfig(vocab_size=4, hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4)
    def run(workers):
        transformers.set_seed(0)
        options = transformers.TrainingArguments("out", num_train_epochs=2, per_device_train_batch_size=2, report_to=[],
                                                 dataloader_num_workers=workers, save_strategy="no", disable_tqdm=True, use_cpu=True)
        data = Each(lambda i: {**tokenizer(TEXTS[i]), "labels": i % 2}, 8)
        model = transformers.BertForSequenceClassification(config)
        return transformers.Trainer(model, options, transformers.DataCollatorWithPadding(tokenizer), data).train().training_loss
    """,
    "datasets": """
    import datasets
    SHIFT = 3
    table = datasets.Dataset.from_dict({"x": list(range(8))})
    table.save_to_disk("table")
    def run(workers):
        shifted = datasets.load_from_disk("table").with_transform(lambda rows: {"x": [x + SHIFT for x in rows["x"]]})
        stream = table.to_iterable_dataset(2).map(lambda row: {"x": row["x"] * SHIFT})
        return [load(shifted, workers), sorted(row["x"] for row in load(stream, workers))]
    """,
    "accelerate": """
    import accelerate
    def run(workers):
        loader = accelerate.Accelerator(cpu=True).prepare(DataLoader(Each(lambda i: i * i, 8), 2, num_workers=workers))
        before = [batch.tolist() for batch in loader]
        nbsafe.update(loader, dataset=range(3))
        return before, [batch.tolist() for batch in loader], len(loader)
    """,
    "monai": """
    import monai
    class Shift(monai.transforms.MapTransform):
        def __call__(self, item): return {**item, "image": item["image"] + 1}
    steps = monai.transforms.Compose([monai.transforms.ToTensord("image"), Shift("image"), monai.transforms.Lambdad("image", lambda x: x * 2),
                                      monai.transforms.RandFlipd("image", prob=1)])
    data = monai.data.CacheDataset([{"image": np.arange(4.0).reshape(1, 2, 2) + i} for i in range(4)], steps, progress=False)
    def run(workers): return [(type(b["image"]), b["image"].tolist()) for b in monai.data.DataLoader(data, batch_size=2, num_workers=workers)]
    """,
    "torchdata": """
    from torchdata.stateful_dataloader import StatefulDataLoader
    def run(workers):
        def make(): return StatefulDataLoader(Each(lambda i: -i, 8), 2, num_workers=workers)
        first, second = make(), make()
        batches = iter(first)
        next(batches)
        second.load_state_dict(first.state_dict())
        rest = [batch.tolist() for batch in second]
        nbsafe.update(second, batch_size=8)
        return rest, [batch.tolist() for batch in second]
    """,
    "tqdm in a worker": """
    from tqdm import tqdm
    def sample(i): return sum(tqdm(range(i), disable=True))
    def run(workers): return load(sample, workers)
    """,
    "xarray and pandas": """
    import pandas as pd, xarray as xr
    xr.Dataset({"heat": (("t", "x"), np.arange(8.0).reshape(4, 2))}).to_netcdf("heat.nc")
    heat, frame = xr.open_dataset("heat.nc"), pd.DataFrame({"label": list("abcd")})
    @pd.api.extensions.register_dataframe_accessor("loud")
    class Loud:
        def __init__(self, frame): self.frame = frame
        def at(self, i): return self.frame.label[i].upper()
    def run(workers): return load(lambda i: (heat.heat[i].values.tolist(), frame.loud.at(i)), workers)
    """,
    "pydantic": """
    import pydantic
    class Size(pydantic.BaseModel):
        side: int = 2
    class Config(pydantic.BaseModel):
        size: Size = Size()
        label: int
        @pydantic.field_validator("label")
        @classmethod
        def positive(cls, value): return abs(value)
        @pydantic.model_validator(mode="after")
        def grow(self): return self
    default = Config(label=-9)
    def run(workers): return load(lambda i: (Config(label=str(-i)), default.model_dump()), workers)
    """,
    "numba": """
    import numba
    STEP = 2
    @numba.njit
    def inner(x): return x * STEP
    @numba.njit("f8(f8[:])")
    def total(values): return inner(values.sum())
    def run(workers): return load(lambda i: total(np.ones(i)), workers)
    """,
}  # fmt: skip
RETIRED = "[r.reason for r in sys.modules['nbsafe.workers.pool'].pool.retired]"


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("ecosystem"), environment={"HF_HOME": str(tmp_path_factory.mktemp("hf"))})
    yield kernel
    assert kernel.stop() == []


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_notebook(kernel, folder, name):
    kernel.begin_notebook(folder)
    kernel.run(NOTEBOOKS[name], "expected = run(0)")
    shown = kernel.run("found = run(2)\nassert found == expected, (found, expected)", seconds=240)
    assert "nbsafe" not in shown or "warning" not in shown.partition("nbsafe")[2].splitlines()[0], shown
    retired = kernel.value(RETIRED)
    kernel.run("assert run(2) == expected")
    assert kernel.value(RETIRED) == retired
    print(retired)


def test_datasets_map_in_processes_with_todays_globals(kernel, folder):
    kernel.begin_notebook(folder)
    kernel.run("""
        import datasets, multiprocess
        multiprocess.set_start_method("spawn", force=True)
        datasets.Dataset.from_dict({"x": [1, 2]}).save_to_disk("table")
        SCALE = 2
        # %%
        %%worker_safe
        def scaled(row): return {"x": row["x"] * SCALE}
        # %%
        def mapped(**options): return list(datasets.load_from_disk("table").map(scaled, **options)["x"])
        assert mapped(num_proc=2) == mapped() == [2, 4]
        SCALE = 10
        assert mapped() == [10, 20]
    """)


def test_joblib_goes_on_working_with_todays_globals(kernel, folder):
    kernel.begin_notebook(folder)
    kernel.run("import joblib; SCALE = 2", "%%worker_safe\ndef scaled(x): return x * SCALE", "SCALE = 10")
    assert kernel.value("joblib.Parallel(2)(joblib.delayed(scaled)(x) for x in (1, 2))") == [10, 20]
    kernel.run("joblib.externals.loky.get_reusable_executor().shutdown()")


BESIDE = {
    "einops": "def item(i): return einops.rearrange(torch.arange(6) + i, '(a b) -> b a', a=2)",
    "toolz": "def item(i): return toolz.pipe(range(i), toolz.curry(map, toolz.memoize(abs)), list)",
    "yaml": "def item(i): return yaml.safe_load(f'a: [{i}, x]'), yaml.dump(i)",
    "yacs.config": "(cfg := yacs.config.CfgNode({'A': {'B': 3}})).freeze()\ndef item(i): return cfg.clone().dump(), cfg.is_frozen()",
    "jinja2": "page = jinja2.Template('{% for x in r %}{{x|upper}}{{y|default(1)}}{% endfor %}')\ndef item(i): return page.render(r=['a', i])",
    "lark": """parser = lark.Lark('start: /a/+', parser="lalr")\ndef item(i): return parser.parse('a' * (i + 1)).pretty()""",
}


def test_real_packages_beside_the_notebook_go_by_value(new_kernel, folder):
    for name in BESIDE:
        home = Path(importlib.util.find_spec(name.partition(".")[0]).origin).parent
        shutil.copytree(home, folder / home.name, ignore=shutil.ignore_patterns("*.so", "*.pyd", "cyaml.py"))
    kernel = new_kernel().prepare()
    kernel.run("sys.path.insert(0, os.getcwd())")
    for name, cell in BESIDE.items():
        shown = kernel.run(f"import {name}", cell, f"assert nbsafe.base.modules.is_own({name!r})", "rows = agree(item)")
        assert "warning" not in shown and "workers import" not in shown, name


FASTAI = {
    "vision_learner": DIGITS
    + """
    from fastai.vision.all import *
    def label_of(path): return path.parent.name
    def tiny(pretrained=False, **options): return nn.Sequential(ConvLayer(3, 8), nn.AdaptiveAvgPool2d(1))
    def learner(**options):
        block = DataBlock((ImageBlock, CategoryBlock), get_items=get_image_files, get_y=label_of, splitter=RandomSplitter(seed=0), item_tfms=Resize(8, "squish"))
        return vision_learner(block.dataloaders("digits", bs=32, **options), tiny, pretrained=False, ps=0.0)
    """,
    "tabular_learner": """
    from fastai.tabular.all import *
    table = pd.DataFrame({"x": np.arange(256.0), "kind": list("abcd") * 64, "y": ["low"] * 128 + ["high"] * 128})
    def learner(**options):
        rows = TabularPandas(table, [Categorify, Normalize], ["kind"], ["x"], "y", splits=RandomSplitter(seed=0)(table))
        return tabular_learner(rows.dataloaders(bs=32, **options), layers=[8])
    """,
}


@pytest.mark.parametrize("name", FASTAI)
def test_fastai_trains_with_the_workers_that_it_was_given_on_a_mac(new_kernel, name):
    kernel = new_kernel().prepare()
    shown = kernel.run(
        FASTAI[name],
        """
        import fastai.data.load, types
        from nbsafe.workers.pool import pool
        fastai.data.load.sys = types.SimpleNamespace(platform="darwin")
        def run(**options):
            set_seed(0)
            with (learn := learner(**options)).no_bar(), learn.no_logging(): learn.fit(2, 0.01)
            return [float(loss) for loss in learn.recorder.losses], sum(worker.jobs_done for worker in pool.idle)
        (alone, no_jobs), (with_workers, jobs) = run(), run(num_workers=2)
        """,
    )
    assert kernel.value("no_jobs, jobs, pool.retired_count") == (0, 8, 0)
    assert kernel.value("alone == with_workers and alone[-1] < alone[0]")
    assert "nbsafe" not in shown
