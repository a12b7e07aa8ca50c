"""The cells that the benchmarks run."""

# One class serves every dataset. Stock spawn gets it from a file, and the others as a cell.
DATASET = """
import io
import numpy as np
import torch
from PIL import Image

class Rows(torch.utils.data.Dataset):
    def __init__(self, rows, read): self.rows, self.read = rows, read
    def __len__(self): return len(self.rows)
    def __getitem__(self, i): return self.read(self.rows, i)

def item(rows, i): return rows[i]
def copied(rows, i): return torch.tensor(rows[i])
def cloned(rows, i): return rows[i].clone()
def frame_row(rows, i): return torch.tensor(rows.iloc[i].to_numpy())
def cell(rows, i): return rows.iat[i, 0]
def decoded(rows, i):
    image = Image.open(io.BytesIO(rows[i])).rotate(i % 30, Image.BILINEAR).resize((32, 32), Image.BICUBIC)
    return torch.tensor(np.asarray(image)).permute(2, 0, 1) / 255, i % 10
"""
DATA = {
    "tiny": "Rows(list(range(1000)), item)",
    "1 GB array": "Rows(np.ones((250_000, 1000), 'float32'), copied)",
    "1.28 M tuples": "Rows([(f'train/n{i % 1000:08}/image_{i}.JPEG', i % 1000) for i in range(1_280_000)], item)",
    "1 GB array, frozen": "Rows(__import__('nbsafe').frozen(np.ones((250_000, 1000), 'float32')), copied)",
    "1.28 M dicts, frozen": "Rows(__import__('nbsafe').frozen({'path': f'{i}.JPEG', 'label': i % 1000} for i in range(1_280_000)), item)",
    "100 MB array": "Rows(np.ones((25_000, 1000), 'float32'), copied)",
    "1 GB tensor": "Rows(torch.ones(250_000, 1000), cloned)",
    "1 GB frame": "Rows(__import__('pandas').DataFrame(np.ones((250_000, 1000), 'float32')), frame_row)",
    "1.28 M strings in a frame": "Rows(__import__('pandas').DataFrame({'path': [f'{i}.JPEG' for i in range(1_280_000)]}, dtype=object), cell)",
    "1.28 M dicts": "Rows([{'path': f'{i}.JPEG', 'label': i % 1000} for i in range(1_280_000)], item)",
    "128 k tuples": "Rows([(f'train/n{i % 1000:08}/image_{i}.JPEG', i % 1000) for i in range(128_000)], item)",
}
# A loader's dataset and batch size.
BATCHES = {
    "one Python number": "Rows(list(range(5000)), item), None",
    "8 numbers": "Rows(list(range(10_000)), item), 8",
    "a 256 KB tensor": "Rows(torch.ones(6400, 8192), cloned), 8",
    "a 4 MB tensor": "Rows(torch.ones(2000, 131_072), cloned), 8",
    "32 JPEG images, 393 KB": "torch.utils.data.ConcatDataset([images] * 4), 32",
}
TIMING = """
import os, statistics, time, psutil
from torch.utils.data import DataLoader

def make(dataset): return DataLoader(dataset, 8, sampler=range(256), num_workers=4, **OPTIONS)

def weight(): return sum(p.memory_full_info().pss for p in [psutil.Process(), *psutil.Process().children(True)]) / 1e9

def first_batch(source, weigh=False):
    "Given a dataset, it counts building the loader too."
    global gigabytes, loader
    start = time.perf_counter()
    loader = source if isinstance(source, DataLoader) else make(source)
    batches = iter(loader)
    next(batches)
    waited = time.perf_counter() - start
    for _ in range(16): next(batches)
    if weigh: gigabytes = weight()
    list(batches)
    time.sleep(0.1)
    return waited * 1000

def median(measure, runs=15):
    "Of that many runs, or of as many as fit in 10 seconds."
    found, end = [], time.monotonic() + 10
    while len(found) < runs and time.monotonic() < end: found.append(measure())
    return statistics.median(found)

def batches_per_second(loader):
    batches = iter(loader)
    for _ in range(16): next(batches)
    start = time.perf_counter()
    for _ in range(len(loader) - 24): next(batches)
    return (len(loader) - 24) / (time.perf_counter() - start)
"""
FOUR_LOADERS = """
running = [iter(DataLoader(Rows(dataset.rows, copied), 8, num_workers=1, **OPTIONS)) for _ in range(4)]
for batches in running: next(batches)
gigabytes = weight()
"""
IMAGES = """
def jpeg(seed):
    pixels, packed = np.random.default_rng(seed).integers(0, 255, (28, 28, 3), "uint8"), io.BytesIO()
    Image.fromarray(pixels).resize((224, 224), Image.BICUBIC).save(packed, "JPEG")
    return packed.getvalue()
images = Rows([jpeg(seed) for seed in range(1024)], decoded)
"""
TRAINING = """
def train(workers):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    start = time.perf_counter()
    loader = DataLoader(images, 32, shuffle=True, num_workers=workers, **OPTIONS)
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3, 2), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(1800, 10))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for epoch in range(10):
        for pictures, labels in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(pictures), labels).backward()
            optimizer.step()
    return time.perf_counter() - start
"""
HOOK = """
import types
from nbsafe.notebook.hook import before_cell
globals().update({f"name_{i}": [i] for i in range(10_000)})
model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(50)))
files = DataLoader(Rows([(f"{i}.png", i) for i in range(1_000_000)], item), num_workers=4)
records = DataLoader(Rows([{"path": f"{i}.png", "boxes": [[i]]} for i in range(1_000_000)], item), num_workers=4)

def hook(cell):
    start = time.perf_counter()
    before_cell(types.SimpleNamespace(raw_cell=cell, store_history=True))
    return (time.perf_counter() - start) * 1000
"""
# Each runs 20 epochs with 4 workers.
ORDINARY = {
    "helper module": """
with open("helper.py", "w") as file: file.write("import pandas\\nCACHE = {}\\ndef read(rows, i): return CACHE.setdefault(i, rows[i])")
import helper
loader = DataLoader(Rows(list(range(64)), helper.read), 8, num_workers=4)
for epoch in range(20): list(loader)
""",
    "torchvision": """
import torchvision
from torchvision.transforms import v2
os.makedirs("pictures/cat")
for number in range(32): Image.new("RGB", (64, 64), number).save(f"pictures/cat/{number}.{['png', 'jpg'][number % 2]}")
steps = v2.Compose([v2.ToImage(), v2.RandomResizedCrop(32), v2.ColorJitter(0.2), v2.ToDtype(torch.float32, scale=True)])
loader = DataLoader(torchvision.datasets.ImageFolder("pictures", steps), 4, shuffle=True, num_workers=4)
for epoch in range(20): list(loader)
""",
    "Lightning": """
import lightning
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
    def training_step(self, batch, number): return self.layer(batch).mean()
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.01)
lightning.seed_everything(0, workers=True)
trainer = lightning.Trainer(max_epochs=20, logger=False, enable_checkpointing=False, enable_progress_bar=False)
trainer.fit(Model(), DataLoader(Rows(torch.ones(64, 2), cloned), 8, num_workers=4))
""",
    "Hugging Face": """
import datasets, tokenizers, transformers
words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[PAD]": 0, "a": 1}, "[PAD]"))
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
data = datasets.Dataset.from_dict({"text": ["a"] * 32, "labels": [0, 1] * 16}).map(lambda row: tokenizer(row["text"]))
config = transformers.BertConfig(vocab_size=2, hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4)
options = transformers.TrainingArguments("out", num_train_epochs=20, dataloader_num_workers=4, report_to=[], save_strategy="no")
model = transformers.BertForSequenceClassification(config)
transformers.Trainer(model, options, transformers.DataCollatorWithPadding(tokenizer), data).train()
""",
}

# The memory that the data adds at the end of a whole shuffled epoch, the time of an access, and that of `loads`.
WHOLE_EPOCH = """
import pickle, random, timeit
def at_the_end(dataset):
    batches = iter(DataLoader(dataset, 512, sampler=order, num_workers=4, collate_fn=len, **OPTIONS))
    for _ in range(len(batches) - 1): next(batches)
    return weight()
def access(rows):
    picks = random.sample(range(len(rows)), 1000)
    pickles = [pickle.dumps(rows[i], 5) for i in picks]
    seconds = lambda work: min(timeit.repeat(work, number=1, repeat=30))
    return seconds(lambda: [rows[i] for i in picks]) / seconds(lambda: [pickle.loads(each) for each in pickles])
"""
BESIDE = """
import importlib.util, shutil, sys
shutil.copytree(os.path.dirname(importlib.util.find_spec("{0}").origin), "{0}")
for name in [name for name in sys.modules if name.partition(".")[0] == "{0}"]: del sys.modules[name]
sys.path.insert(0, os.getcwd())
"""
CACHED = """
import nbsafe, timeit
@nbsafe.cache
def decode(i): return np.asarray(Image.open(io.BytesIO(images.rows[i])))
def epoch():
    start, before = time.perf_counter(), decode.cache_info().misses
    list(DataLoader(Rows(range(800), lambda _, i: decode(i)), 32, shuffle=True, num_workers=4, collate_fn=len, **OPTIONS))
    return [time.perf_counter() - start, float(decode.cache_info().misses - before)]
"""

SEEDING = """
import random, timeit
class Noisy(torch.utils.data.Dataset):
    rng = np.random.default_rng(0)
    def __len__(self): return 2000
    def __getitem__(self, i): return self.rng.random() + random.random()
def per_batch(is_seeded):
    get_ipython().run_line_magic("config", f"NbSafe.seed_batches = {is_seeded}")
    return median(lambda: timeit.timeit(lambda: list(torch.utils.data.DataLoader(Noisy())), number=1)) * 1000 / 2000
"""

CELLS = {
    "import torch": "import numpy as np, torch",
    "import pandas, torchvision, scikit-learn, transformers": "import copy, pandas as pd, sklearn.ensemble, torchvision\nfrom transformers import BertConfig, BertModel",
    "build 200,000 records": "records = [{'path': f'{n}.jpg', 'box': [n, 1, 2, 3]} for n in range(200_000)]",
    "deep-copy them": "twin = copy.deepcopy(records)",
    "build a frame and a model": "frame = pd.DataFrame(records)\nmodel = BertModel(BertConfig(num_hidden_layers=4))",
    "20 one-line statements on the frame": "\n".join(f"path_{n} = frame['path'].iloc[{n}]" for n in range(20)),
    "20 on the model": "model.eval()\nmodel.train()\n" * 10 + "pass",
    "a small training loop": """
net = torch.nn.Linear(16, 1); optimizer = torch.optim.Adam(net.parameters())
for epoch in range(5):
    for x in torch.utils.data.DataLoader(torch.randn(4096, 16), 16, shuffle=True):
        optimizer.zero_grad(); net(x).square().mean().backward(); optimizer.step()
""",
}
