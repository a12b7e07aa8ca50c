"""JupyterLab in headless Chromium. With NBSAFE_SCREENSHOTS set to a folder, it saves what it saw there."""

import json
import os
import secrets
import shutil
import subprocess
import sys

import nbformat
import psutil
import pytest
from harness import DEADLINE, python, runs, wait_until

pytestmark = pytest.mark.browser

CELLS = [
    "%load_ext nbsafe",
    """import multiprocessing, time, warnings, numpy as np, torch
warnings.filterwarnings("ignore", "This DataLoader will create")
multiprocessing.set_start_method("spawn")
np.save("images.npy", np.zeros((400, 8, 8)))""",
    """class Images(torch.utils.data.Dataset):
    def __init__(self, steps):
        self.pixels, self.steps = np.load("images.npy", mmap_mode="r"), steps
    def __len__(self): return len(self.pixels)
    def __getitem__(self, i):
        time.sleep(0.004)  # a slow disk
        return self.steps["scale"](self.pixels[i])

train_loader = torch.utils.data.DataLoader(Images({"scale": lambda x: x / 255}), 16, num_workers=2)""",
    "len(list(train_loader))",
    "%nbsafe tune train_loader --seconds 12",
    """train_loader.dataset.steps["<b>$x$ and $y$"] = (i for i in range(3))
%nbsafe check train_loader""",
    "%nbsafe workers",
]
QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-sync"]


@pytest.fixture
def lab(request, tmp_path):
    """The address of a notebook in a new JupyterLab on loopback, and the server's process."""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in request.param])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3 (ipykernel)", "language": "python"}
    nbformat.write(notebook, tmp_path / "train.ipynb")
    folders = {f"JUPYTER_{kind}_DIR": str(tmp_path / f".{kind}") for kind in ("CONFIG", "DATA", "RUNTIME")}
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--expose-app-in-browser", "--LabApp.news_url=None"]
    options += [
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    (settings := tmp_path / ".CONFIG/lab/user-settings/@jupyterlab/apputils-extension").mkdir(parents=True)
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
    environment = os.environ | folders | {"JUPYTER_TOKEN": secrets.token_hex()}
    with open(tmp_path / ".log", "w") as log:
        server = subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", *options], cwd=tmp_path, env=environment, stderr=log
        )
    try:
        assert wait_until(lambda: any(f.stat().st_size for f in tmp_path.glob(".RUNTIME/jpserver-*.json")))
        about = json.loads(next(tmp_path.glob(".RUNTIME/jpserver-*.json")).read_text())
        yield f"{about['url']}doc/tree/train.ipynb?token={about['token']}", psutil.Process(server.pid)
    finally:
        # JupyterLab can wait for ever on a kernel that its debugger holds.
        processes = [psutil.Process(server.pid), *psutil.Process(server.pid).children(recursive=True)]
        server.terminate()
        for process in psutil.wait_procs(processes, timeout=10)[1]:
            process.kill()
        server.wait(DEADLINE)


@pytest.fixture
def page(lab):
    from playwright.sync_api import expect, sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "Chromium must be on PATH"
    expect.set_options(timeout=DEADLINE * 1000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        page = browser.new_page(viewport={"width": 1100, "height": 1700})
        page.goto(lab[0])
        expect(page.get_by_text("| Idle")).to_be_visible()
        yield page
        browser.close()


@pytest.mark.parametrize("lab", [CELLS], indirect=True)
def test_reports_in_light_and_dark_themes(page):
    from playwright.sync_api import expect

    page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
    boxes = page.locator(".nbsafe")
    expect(boxes.filter(has_text="retired")).to_be_visible()
    expect(boxes.filter(has_text="in train_loader, each worker")).to_be_visible()
    expect(boxes.filter(has_text="use num_workers=")).to_be_visible()
    expect(boxes.filter(has_text="cannot use workers")).to_contain_text(".dataset.steps['<b>$x$ and $y$']")

    brightness = {}
    for theme in ("Light", "Dark"):
        page.evaluate(f"jupyterapp.commands.execute('apputils:change-theme', {{theme: 'JupyterLab {theme}'}})")
        expect(page.locator(f"body[data-jp-theme-name='JupyterLab {theme}']")).to_be_attached()
        expect(page.locator("#jupyterlab-splash")).to_have_count(0)
        brightness[theme] = boxes.first.evaluate("box => Number(getComputedStyle(box).color.match(/\\d+/)[0])")
        if folder := os.environ.get("NBSAFE_SCREENSHOTS"):
            page.locator(".jp-Notebook").screenshot(path=os.path.join(folder, f"{theme.lower()}.png"))
    assert brightness["Light"] < 80 < 180 < brightness["Dark"]


DEBUGGED = [
    "import multiprocessing; multiprocessing.set_start_method('spawn')",
    "%load_ext nbsafe",
    "import time, torch",
    """def sample(i):
    box = [i]
    if i == 1: breakpoint()
    if i == 9: print("asleep" + "!"); time.sleep(999)
    return box[0]
def load(rows): return list(torch.utils.data.DataLoader(rows, None, num_workers=2, collate_fn=sample))
import sys; print("debugger", "pydevd" in sys.modules)
print("got", load([0, 1]))""",
    "load([9])",
]


@pytest.mark.parametrize("lab", [DEBUGGED], indirect=True)
def test_a_prompt_the_debugger_the_stop_button_and_a_restart(lab, page):
    from playwright.sync_api import expect

    def workers():
        return [
            child
            for child in lab[1].children(recursive=True)
            if runs(child) and "nbsafe.workers" in " ".join(child.cmdline())
        ]

    page.locator(".jp-DebuggerBugButton").click()
    expect(page.locator(".jp-DebuggerBugButton[aria-pressed='true']")).to_be_visible()
    page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
    outputs = page.locator(".jp-OutputArea")
    for line in ("!box[0] = 7", "continue"):
        (box := page.locator(".jp-Stdin-input")).wait_for(timeout=DEADLINE * 1000)
        box.fill(line)
        box.press("Enter")
        # JupyterLab keeps a used box for half a second, beside the next one.
        page.wait_for_timeout(2500)
    expect(outputs.filter(has_text="got [0, 7]")).to_contain_text("debugger True")

    expect(outputs.filter(has_text="asleep!")).to_be_visible()
    page.evaluate("void jupyterapp.commands.execute('notebook:interrupt-kernel')")
    expect(outputs.filter(has_text="KeyboardInterrupt")).to_be_visible()
    assert (before := workers())
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    assert wait_until(lambda: not any(map(runs, before)), 30)


PAUSED = [
    "import multiprocessing; multiprocessing.set_start_method('spawn')",
    "%load_ext nbsafe",
    "import torch",
    """for batch in torch.utils.data.DataLoader(range(99), None, num_workers=2):
    seen = batch""",
    "print('still', 'alive', len(multiprocessing.active_children()))",
]


@pytest.mark.parametrize("lab", [PAUSED], indirect=True)
def test_the_stop_button_at_a_gutter_breakpoint(page):
    from playwright.sync_api import expect

    page.locator(".jp-DebuggerBugButton").click()
    expect(page.locator(".jp-DebuggerBugButton[aria-pressed='true']")).to_be_visible()
    set_breakpoint(page, cell=3, line=2)
    page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
    expect(page.locator(".jp-DebuggerEditor-highlight").first).to_be_attached()
    page.evaluate("void jupyterapp.commands.execute('notebook:interrupt-kernel')")
    outputs = page.locator(".jp-OutputArea")
    expect(outputs.filter(has_text="KeyboardInterrupt")).to_be_visible()
    run_cell(page, 4)
    expect(outputs.filter(has_text="still alive 0")).to_be_visible()


MARKED = [
    "%load_ext nbsafe",
    "import torch",
    "first = 1\nsecond = first + 1\nprint('stepped', second)",
    "%%worker_safe pipeline\nclass Rows(torch.utils.data.Dataset):\n    def __len__(self): return 3\n"
    "    def __getitem__(self, i): return i * 2",
    "%%worker_safe pipeline\nrows = Rows()",
    "%%worker_safe pipeline\ndef unwanted(): pass",
    "print('the', 'end')",
]
TRAIN = """
from torch.utils.data import DataLoader
import pipeline
if __name__ == "__main__":
    print(list(DataLoader(pipeline.rows, None, num_workers=1, multiprocessing_context="spawn")), hasattr(pipeline, "unwanted"))
"""


@pytest.mark.parametrize("lab", [MARKED], indirect=True)
def test_stepping_and_then_editing_and_deleting_marked_cells(page, tmp_path):
    from playwright.sync_api import expect

    page.locator(".jp-DebuggerBugButton").click()
    expect(page.locator(".jp-DebuggerBugButton[aria-pressed='true']")).to_be_visible()
    set_breakpoint(page, cell=2, line=1)
    page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
    current, outputs = page.locator(".jp-Notebook .jp-DebuggerEditor-highlight"), page.locator(".jp-OutputArea")
    for line in ("first = 1", "second = first + 1", "print('stepped', second)"):
        expect(current).to_have_text(line)
        page.evaluate(f"void jupyterapp.commands.execute('debugger:{'continue' if 'print' in line else 'next'}')")
    expect(outputs.filter(has_text="the end")).to_be_visible()

    cells = "jupyterapp.shell.currentWidget.content.model.cells"
    page.evaluate(f"{cells}.get(3).sharedModel.setSource({json.dumps(MARKED[3].replace('* 2', '* 5'))})")
    run_cell(page, 3)
    expect(outputs.filter(has_text="has not run since Rows changed")).to_be_visible()
    run_cell(page, 5, "notebook:delete-cell")
    run_cell(page, 5)
    expect(outputs.filter(has_text="A cell of it is gone")).to_be_visible()
    (tmp_path / "train.py").write_text(TRAIN)
    assert python("train.py", folder=tmp_path).strip() == "[0, 5, 10] False"


def set_breakpoint(page, cell, line):
    from playwright.sync_api import expect

    editor = page.locator(".jp-Notebook .jp-Cell").nth(cell)
    expect(gutter := editor.locator(".cm-breakpoint-gutter").first).to_be_visible()
    box = editor.locator(".cm-line").nth(line - 1).bounding_box()
    page.mouse.click(gutter.bounding_box()["x"] + 5, box["y"] + box["height"] / 2)
    page.wait_for_timeout(2000)


def run_cell(page, number, command="notebook:run-cell"):
    page.evaluate(f"jupyterapp.shell.currentWidget.content.activeCellIndex = {number}")
    page.evaluate(f"void jupyterapp.commands.execute({command!r})")
