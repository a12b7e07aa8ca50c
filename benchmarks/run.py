"""Measure nbsafe beside its alternatives, in real kernels on Linux, and print the figures as Markdown.

python benchmarks/run.py [SECTION ...] [--only CONTENDER ...] [--data DATASET ...]
"""

from __future__ import annotations

import argparse
import contextlib
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import workloads

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from harness import Kernel

# The start method, a first cell, and the loader's options.
CONTENDERS = {
    "nbsafe": ("spawn", "%load_ext nbsafe", "{}"),
    "nbsafe, spawning": ("spawn", "%load_ext nbsafe\n%config NbSafe.fork_warm_workers = False", "{}"),
    "nbsafe under fork": ("fork", "%load_ext nbsafe", "{}"),
    "fork": ("fork", "pass", "{}"),
    "spawn": ("spawn", "pass", "{}"),
    "forkserver": ("forkserver", "__import__('multiprocessing').set_forkserver_preload(['torch'])", "{}"),
    "loky": ("spawn", "import loky.backend", "{'multiprocessing_context': loky.backend.get_context('loky')}"),
    "persistent": ("spawn", "pass", "{'persistent_workers': True}"),
}
LONG = 900


@contextlib.contextmanager
def notebook(contender: str, *, is_bare: bool = False) -> Iterator[Any]:
    """`is_bare`: torch is not imported yet, and the caller runs the kernel's `first_cells`."""
    method, first_cell, options = CONTENDERS[contender]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rows.py").write_text(workloads.DATASET)
        kernel = Kernel(folder, method, extension=False, template=True)
        try:
            dataset = (
                workloads.DATASET
                if contender.startswith(("nbsafe", "loky")) or method == "fork"
                else "from rows import *"
            )
            kernel.first_cells = f"OPTIONS = {options}", dataset, workloads.TIMING
            kernel.run(first_cell, *(() if is_bare else kernel.first_cells))
            yield kernel
        finally:
            kernel.stop()


def measure(kernel: Any, expression: str) -> float:
    kernel.run(f"figure = {expression}", seconds=LONG)
    return float(kernel.value("figure"))


def row(*cells: object) -> None:
    texts = [(f"{c:,.0f}" if c >= 100 else f"{c:.3g}") if isinstance(c, float) else str(c) for c in cells]
    print("| " + " | ".join(texts) + " |", flush=True)


def table(*heads: str) -> None:
    print()
    row(*heads)
    row(*["---"] * len(heads))


def in_turns(runs: int, contenders: list[str], take: Callable[[Any], list[float]], **options: Any) -> list[list[float]]:
    """For each contender, the medians of what `take` measures in new kernels."""
    found: dict[str, list[list[float]]] = {contender: [] for contender in contenders}
    for contender in contenders * runs:
        with notebook(contender, **options) as kernel:
            found[contender].append(take(kernel))
    return [list(map(statistics.median, zip(*figures, strict=True))) for figures in found.values()]


def under_spawn(wanted: argparse.Namespace) -> None:
    """Each ratio's two sides take turns, so that a busy machine slows both."""
    table("measure", "nbsafe", "beside", "which takes", "ratio")

    def compare(labels: list[str], contenders: list[str], runs: int, take: Any, **options: Any) -> None:
        ours, theirs = in_turns(runs, contenders, take, **options)
        for label, our, their in zip(labels, ours, theirs, strict=True):
            row(label, our, contenders[1], their, our / their)

    def run_all(kernel: Any) -> list[float]:
        start = time.perf_counter()
        kernel.run(
            "import torch", *kernel.first_cells, f"batches = iter(make({workloads.DATA['tiny']}))", "next(batches)"
        )
        return [time.perf_counter() - start]

    def train(kernel: Any) -> list[float]:
        kernel.run(workloads.IMAGES, workloads.TRAINING, "torch.optim.SGD([torch.ones(1)])")
        return [measure(kernel, "train(4)")]

    def epochs(data: str) -> Callable[[Any], list[float]]:
        def take(kernel: Any) -> list[float]:
            kernel.run(f"dataset = {workloads.DATA[data]}", "first_batch(dataset)", seconds=LONG)
            return [measure(kernel, "median(lambda: first_batch(loader, weigh=True))"), measure(kernel, "gigabytes")]

        return take

    def later_epoch(kernel: Any) -> list[float]:
        return epochs("tiny")(kernel)[:1]

    def among_libraries(kernel: Any) -> list[float]:
        kernel.run("import pandas, torchvision\nfrom transformers import AutoModel, AutoTokenizer")
        return later_epoch(kernel)

    def four_loaders(kernel: Any) -> list[float]:
        kernel.run(f"dataset = {workloads.DATA['1 GB array']}", workloads.FOUR_LOADERS)
        return [measure(kernel, "gigabytes")]

    forked, spawned = ["nbsafe", "fork"], ["nbsafe, spawning", "spawn"]
    compare(["Run All, s"], forked, 7, run_all, is_bare=True)
    compare(["Run All where workers are spawned, s"], spawned, 5, run_all, is_bare=True)
    compare(["later epoch where workers are spawned, ms"], spawned, 1, later_epoch)
    compare(["10 training epochs, s"], forked, 3, train)
    for data in ("tiny", "1 GB array", "1.28 M tuples", "1.28 M dicts"):
        compare([f"{data}: later epoch, ms", f"{data}: memory, GB"], forked, 1, epochs(data))
    compare(["tiny, with pandas, torchvision and transformers: later epoch, ms"], forked, 3, among_libraries)
    compare(["four loaders at once on the array: memory, GB"], forked, 1, four_loaders)


def shared(wanted: argparse.Namespace) -> None:
    """`nbsafe.frozen` beside stock fork on the plain data, and `nbsafe.cache`."""
    table("measure", "nbsafe", "beside", "which takes", "ratio")
    # The epoch without data has the same shuffled indices. A new list of them would move the figure by 20 MB.
    for data, length in (("1.28 M dicts", 1_280_000), ("1 GB array", 250_000)):
        figures = []
        for contender, name in (("nbsafe", f"{data}, frozen"), ("fork", data)):
            with notebook(contender) as kernel:
                kernel.run(f"none, order = Rows(range({length}), item), torch.randperm({length}).tolist()")
                kernel.run(workloads.WHOLE_EPOCH, "at_the_end(none)", seconds=LONG)
                kernel.run(
                    "time.sleep(3); before = at_the_end(none)", f"dataset = {workloads.DATA[name]}", seconds=LONG
                )
                added = measure(kernel, "at_the_end(dataset) - before")
                kernel.run("first_batch(dataset)")
                figures.append((added, measure(kernel, "median(lambda: first_batch(loader))")))
                if contender == "nbsafe":
                    packed = measure(kernel, "sum(len(pickle.dumps(each, 5)) for each in dataset.rows) / 1e9")
                    row(f"{data}: memory, GB", added, "its packed size", packed, added / packed)
                    row(f"{data}: an access", "", "pickle.loads", "", measure(kernel, "access(dataset.rows)"))
        for label, ours, theirs in zip(("memory, GB", "later epoch, ms"), *figures, strict=True):
            row(f"{data}: {label}", ours, "fork", theirs, ours / theirs)
    with notebook("nbsafe") as kernel:
        kernel.run(workloads.IMAGES, workloads.CACHED, "first, second = epoch(), epoch()", seconds=LONG)
        for place, label in enumerate(("seconds", "images decoded")):
            second, first = (measure(kernel, f"{name}[{place}]") for name in ("second", "first"))
            row(f"cache: second epoch, {label}", second, "first epoch", first, second / first)
        row("cache: a hit on 150 KB, ms", measure(kernel, "timeit.timeit(lambda: decode(7), number=1000)"), "", "", "")


def own_modules(wanted: argparse.Namespace) -> None:
    """A later epoch whose dataset uses a package that lies beside the notebook."""
    table("package", "copied, ms", "installed, ms", "ratio")
    for package in ("einops", "toolz", "jinja2", "lark"):
        figures = []
        for is_beside in (True, False):
            with notebook("nbsafe") as kernel:
                if is_beside:
                    kernel.run(workloads.BESIDE.format(package))
                kernel.run(f"import {package}", f"first_batch(Rows(range(1000), lambda _, i: {package}.__name__))")
                figures.append(measure(kernel, "median(lambda: first_batch(loader), 7)"))
        row(package, *figures, figures[0] / figures[1])


def startup(wanted: argparse.Namespace) -> None:
    table("dataset", "contender", "cold first epoch, ms", "later epoch, ms", "memory, GB")
    for name in wanted.data:
        for contender in wanted.only:
            with notebook(contender) as kernel:
                kernel.run(f"dataset = {workloads.DATA[name]}")
                cold = measure(kernel, "first_batch(dataset)")
                later = measure(kernel, "median(lambda: first_batch(loader, weigh=True))")
                row(name, contender, cold, later, measure(kernel, "gigabytes"))


def under_fork(wanted: argparse.Namespace) -> None:
    table("dataset", "persistent", "with nbsafe, ms", "stock, ms", "ratio")
    for name in ("tiny", "1.28 M dicts"):
        for is_persistent in (False, True):

            def take(kernel: Any, name: str = name, is_persistent: bool = is_persistent) -> list[float]:
                kernel.run(
                    f"OPTIONS = {{'persistent_workers': {is_persistent}}}", f"first_batch({workloads.DATA[name]})"
                )
                return [measure(kernel, "median(lambda: first_batch(loader))")]

            (ours,), (stock,) = in_turns(1, ["nbsafe under fork", "fork"], take)
            row(name, is_persistent, ours, stock, ours / stock)


def readiness(wanted: argparse.Namespace) -> None:
    """A machine that has been idle is slower for a moment, so a later epoch is measured after the same pause too."""
    table("dataset", "first epoch after 15 s, ms", "second after 15 s more", "later, at once", "new loader, at once")
    for name in wanted.data:
        runs = []
        for _ in range(3):
            with notebook("nbsafe") as kernel:
                kernel.run(f"dataset = {workloads.DATA[name]}", "loader = make(dataset)")
                paused = [measure(kernel, "time.sleep(15) or first_batch(loader)") for _ in range(2)]
                at_once = [measure(kernel, f"median(lambda: first_batch({of}), 7)") for of in ("loader", "dataset")]
                runs.append(paused + at_once)
        row(name, *map(statistics.median, zip(*runs, strict=True)))


def scaling(wanted: argparse.Namespace) -> None:
    table("dataset", "later epoch, ms")
    with notebook("nbsafe") as kernel:
        for name in sorted(workloads.DATA):
            kernel.run("loader = None", f"loader = make({workloads.DATA[name]})", "first_batch(loader)")
            row(name, measure(kernel, "median(lambda: first_batch(loader))"))


def throughput(wanted: argparse.Namespace) -> None:
    """The two take turns, so that a busy machine slows both."""
    table("batches", "nbsafe, batches/s", "stock spawn, batches/s", "ratio")
    with notebook("nbsafe") as ours, notebook("spawn") as stock:
        for kernel in ours, stock:
            kernel.run(workloads.IMAGES, "first_batch(images)")
        for name, arguments in workloads.BATCHES.items():
            rates: dict[Any, list[float]] = {ours: [], stock: []}
            for kernel in rates:
                kernel.run(f"loader = DataLoader({arguments}, num_workers=4, **OPTIONS)")
            for kernel in [ours, stock, stock, ours] * 4:
                rates[kernel].append(measure(kernel, "batches_per_second(loader)"))
                time.sleep(0.2)
            medians = [statistics.median(found) for found in rates.values()]
            row(name, *medians, medians[0] / medians[1])


def scan(wanted: argparse.Namespace) -> None:
    """What `nbsafe.scan` takes beside an epoch of the same loader, in turns."""
    table("scan, s", "epoch, s", "ratio")
    with notebook("nbsafe") as kernel:
        kernel.run(workloads.IMAGES, "import nbsafe, timeit", "loader = DataLoader(images, 32, num_workers=4)")
        works = ["lambda: nbsafe.scan(loader)", "lambda: sum(1 for batch in loader)"] * 8
        times = [measure(kernel, f"timeit.timeit({work}, number=1)") for work in works][2:]
        scanning, epoch = statistics.median(times[::2]), statistics.median(times[1::2])
        row(scanning, epoch, scanning / epoch)


def watching(wanted: argparse.Namespace) -> None:
    """All that nbsafe adds to each batch, measured on batches of one number and set against a batch of images."""
    table("nbsafe, µs a batch", "stock, µs", "a batch of images, µs", "share of that")

    def take(kernel: Any) -> list[float]:
        kernel.run(workloads.IMAGES)
        loaders = workloads.BATCHES["one Python number"], workloads.BATCHES["32 JPEG images, 393 KB"]
        rates = (f"median(lambda: batches_per_second(DataLoader({each}, num_workers=4)), 3)" for each in loaders)
        return [1e6 / measure(kernel, rate) for rate in rates]

    (ours, _), (stock, images) = in_turns(3, ["nbsafe under fork", "fork"], take)
    row(ours, stock, images, f"{(ours - stock) / images:.2%}")


def training(wanted: argparse.Namespace) -> None:
    table("contender", "10 epochs, s")
    for label, contender, workers in [("num_workers=0", "fork", 0), *((name, name, 4) for name in wanted.only)]:
        with notebook(contender) as kernel:
            kernel.run(workloads.IMAGES, workloads.TRAINING, "torch.optim.SGD([torch.ones(1)])")
            row(label, measure(kernel, f"train({workers})"))


def retirements(wanted: argparse.Namespace) -> None:
    table("notebook", "jobs", "workers retired", "reasons")
    for name, cell in workloads.ORDINARY.items():
        with notebook("nbsafe") as kernel:
            kernel.run(cell, "from nbsafe.workers.pool import pool", seconds=LONG)
            jobs = kernel.value("sum(worker.jobs_done for worker in [*pool.idle, *pool.retired])")
            row(
                name,
                jobs,
                kernel.value("pool.retired_count"),
                kernel.value("'; '.join({r.reason for r in pool.retired})"),
            )


def overheads(wanted: argparse.Namespace) -> None:
    table("step", "ms")
    for label, before in (("before torch", "pass"), ("after torch", "import torch")):
        times = []
        for _ in range(5):
            with tempfile.TemporaryDirectory() as folder:
                kernel = Kernel(folder, None, extension=False, template=True)
                kernel.run(before, "from time import perf_counter as now")
                kernel.run("start = now()\n%load_ext nbsafe\nfigure = now() - start")
                times.append(kernel.value("figure") * 1000)
                kernel.stop()
        row(f"`%load_ext nbsafe`, {label}", statistics.median(times))
    with notebook("nbsafe") as kernel:
        kernel.run("%config NbSafe.reuse_workers = False", workloads.HOOK)
        for label, cell in (
            ("no loader, 10,000 names", "loss = model(name_1) + sum(name_2)"),
            ("a million tuples", "list(files)"),
            ("a million nested dicts", "list(records)"),
        ):
            row(f"pre-run hook, {label}", measure(kernel, f"median(lambda: hook({cell!r}))"))
        kernel.run(workloads.SEEDING)
        row("`seed_batches`, for each batch without workers", measure(kernel, "per_batch(True) - per_batch(False)"))


def cells(wanted: argparse.Namespace) -> None:
    """What loading nbsafe costs cells that use no worker: the least of three kernels on each side, in turns."""
    times: dict[tuple[str, str], list[float]] = {}
    for contender in ["nbsafe", "spawn"] * 3:
        with notebook(contender, is_bare=True) as kernel:
            for name, cell in workloads.CELLS.items():
                start = time.perf_counter()
                kernel.run(cell)
                times.setdefault((name, contender), []).append((time.perf_counter() - start) * 1000)
    table("cell", "nbsafe, ms", "stock, ms", "ratio")
    for name in workloads.CELLS:
        ours, stock = min(times[name, "nbsafe"]), min(times[name, "spawn"])
        row(name, ours, stock, f"{ours / stock:.2f}")


SECTIONS: dict[str, Callable[[argparse.Namespace], None]] = {
    section.__name__: section
    for section in (
        under_spawn,
        shared,
        own_modules,
        scan,
        watching,
        startup,
        under_fork,
        readiness,
        scaling,
        throughput,
        training,
        retirements,
        overheads,
        cells,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), metavar="CONTENDER")
    parser.add_argument(
        "--data", nargs="+", choices=workloads.DATA, default=list(workloads.DATA)[:3], help="for startup and readiness"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - SECTIONS.keys():
        parser.error(f"no section {min(unknown)}")
    for name in arguments.sections or SECTIONS:
        print(f"\n## {name}")
        SECTIONS[name](arguments)


if __name__ == "__main__":
    main()
