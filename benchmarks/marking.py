"""How much longer a cell takes with `%%worker_safe` than without, over large data. The two take turns."""

import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from harness import Kernel

CASES = {
    "500 MB array": (
        "rows = np.ones(62_500_000)\nprint(rows.shape)",
        "train = rows[:50_000_000]\ntrain[0] = 2\ntrain.max()",
    ),
    "A million dicts": (
        "rows = [{'path': f'{i}.jpg', 'label': i % 10} for i in range(1_000_000)]\nprint(len(rows))",
        "train = rows[:800_000]\nprint(len(train))",
    ),
    "A frame of a million rows": (
        "rows = pd.DataFrame({'path': [f'{i}.jpg' for i in range(10**6)], 'label': np.arange(10**6)})\nrows.head()",
        "rows['even'] = rows.label % 2\ntrain = rows[:800_000]\ntrain.head()",
    ),
}


def seconds(cells):
    """Return how long each cell takes in a new kernel."""
    with tempfile.TemporaryDirectory() as folder:
        kernel, times = Kernel(Path(folder), "spawn"), []
        kernel.run("import numpy as np, pandas as pd")
        for cell in cells:
            started = time.perf_counter()
            shown = kernel.run(cell)
            times.append(time.perf_counter() - started)
            assert "not in the sidecar" not in shown, shown
        kernel.stop()
    return times


def main():
    print("| Data | Cell | Unmarked | Marked | More |\n| --- | --- | --- | --- | --- |")
    for name, cells in CASES.items():
        times = [seconds([mark + cell for cell in cells]) for mark in ["", "%%worker_safe data\n"] * 3]
        for place, what in enumerate(("makes it", "splits it")):
            plain, marked = (statistics.median(each[place] for each in times[start::2]) for start in (0, 1))
            print(f"| {name} | {what} | {plain:.2f} s | {marked:.2f} s | {marked - plain:.2f} s |")


if __name__ == "__main__":
    main()
