import json
import sys
import textwrap

import pytest
from harness import IMPORTS, python

import nbsafe

pytestmark = pytest.mark.core

SNAPSHOT = """
import cloudpickle, multiprocessing.context, multiprocessing.reduction, multiprocessing.spawn, sys, threading, torch
def snapshot():
    shell, loader = get_ipython(), torch.utils.data.dataloader
    owners = [loader.DataLoader, loader._BaseDataLoaderIter, loader._MultiProcessingDataLoaderIter, shell.compile,
              loader._utils.signal_handling, multiprocessing.spawn, multiprocessing.process.BaseProcess,
              multiprocessing.reduction.ForkingPickler]
    lists = [sys.meta_path, shell.input_transformers_cleanup, shell.input_transformers_post, shell.ast_transformers,
             shell.configurables, *shell.events.callbacks.values(), *shell.magics_manager.magics.values(),
             cloudpickle.list_registry_pickle_by_value(), shell.strdispatchers["complete_command"].strs,
             [thread.name for thread in threading.enumerate() if "nbsafe" in thread.name]]
    return [{k: v for k, v in vars(o).items() if callable(v)} for o in owners], [list(items) for items in lists]
"""


def test_loading_is_silent_imports_no_torch_and_fixes_no_start_method(new_kernel):
    kernel = new_kernel(None, extension=False)
    assert kernel.run("%load_ext nbsafe", "%reload_ext nbsafe") == ""
    assert kernel.value("'torch' in __import__('sys').modules") is False
    kernel.run(IMPORTS, "loader = DataLoader(range(2), num_workers=1, collate_fn=lambda rows: -rows[0])")
    assert kernel.value("__import__('multiprocessing').get_start_method(allow_none=True)") is None
    assert kernel.value("list(loader)") == [0, -1]


def test_it_serves_what_existed_before_it_and_leaves_no_trace(new_kernel):
    kernel = new_kernel(extension=False)
    kernel.run(IMPORTS, SNAPSHOT, "%%time\nSCALE = 3\ndef scaled(rows): return rows[0] * SCALE")
    kernel.run("loader = DataLoader(range(2), num_workers=2, collate_fn=lambda rows: scaled(rows))", "%config")
    kernel.run("before = snapshot()", "%load_ext nbsafe", "%%worker_safe\ndef twice(rows): return 2 * scaled(rows)")
    assert "cell 4, line 1" in kernel.run("assert list(loader) == [0, 3]")
    assert kernel.run("%unload_ext nbsafe") == ""
    kernel.run("assert snapshot() == before")
    assert kernel.workers() == []
    assert kernel.value("list(DataLoader(range(2), num_workers=1, collate_fn=twice))") == [0, 6]


def test_options_survive_a_reload(new_kernel):
    kernel = new_kernel()
    kernel.run("%config NbSafe.idle_seconds = 5", "%config NbSafe.ignore = ['lambda']", "%reload_ext nbsafe")
    assert kernel.execute("%config NbSafe.idle_seconds").value == "5.0"
    assert kernel.execute("%config NbSafe.ignore").value == "['lambda']"
    assert "no rule 'lamda'" in kernel.run("%config NbSafe.ignore = ['lamda']")
    assert kernel.run("%config NbSafe.repair = False") == ""


def test_without_repair_sidecars_work_and_plain_cells_get_a_warning(spawn):
    spawn.run(
        "%config NbSafe.repair = False", "%%worker_safe\ndef marked(rows): return -rows[0]", "def plain(rows): pass"
    )
    assert spawn.run("assert list(DataLoader(range(2), num_workers=1, collate_fn=marked)) == [0, -1]") == ""
    assert "notebook-definition" in spawn.run(
        "loader = DataLoader(range(2), num_workers=1, collate_fn=plain)", "loader"
    )


@pytest.mark.own_kernel
def test_terminal_ipython(folder):
    cells = [
        "%load_ext nbsafe",
        "import multiprocessing, torch; multiprocessing.set_start_method('spawn')",
        "%%worker_safe\ndef double(x): return 2 * x",
        "print(list(torch.utils.data.DataLoader(range(3), None, num_workers=1, collate_fn=lambda x: double(x))))",
        "import nbsafe; print(nbsafe.check(torch.utils.data.Subset([lambda: 0], [0]))[0].place)",
    ]
    notebook = [
        {"cell_type": "code", "source": cell, "metadata": {}, "outputs": [], "execution_count": None} for cell in cells
    ]
    (folder / "run.ipynb").write_text(
        json.dumps({"cells": notebook, "metadata": {}, "nbformat": 4, "nbformat_minor": 4})
    )
    shown = python("-m", "IPython", "--HistoryManager.enabled=False", "run.ipynb", folder=folder)
    assert shown.endswith("[0, 2, 4]\ncell 5, line 1\n")


@pytest.mark.skipif(sys.platform == "win32", reason="the prompt needs a console there")
@pytest.mark.own_kernel
def test_terminal_ipython_at_its_prompt(folder):
    typed = """
        %load_ext nbsafe
        import multiprocessing, torch; multiprocessing.set_start_method("spawn")
        loader = torch.utils.data.DataLoader(range(3), None, num_workers=1, collate_fn=lambda x: x + 40)
        %nbsafe check loader
        list(loader)
    """
    shown = python(
        "-m",
        "IPython",
        "--simple-prompt",
        "--HistoryManager.enabled=False",
        folder=folder,
        input=textwrap.dedent(typed),
    )
    assert "1 thing that nbsafe takes care of" in shown
    assert "[40, 41, 42]" in shown


def test_import_is_harmless_outside_ipython():
    script = (
        "import sys; before = list(sys.meta_path); import nbsafe; print(sys.meta_path == before, *sorted(sys.modules))"
    )
    unchanged, *imported = python("-c", script).split()
    assert unchanged == "True"
    assert not {"torch", "IPython", "numpy", "multiprocessing"} & set(imported)


def test_the_public_names():
    assert dir(nbsafe) == [
        "Finding",
        "NbSafeError",
        "Report",
        "cache",
        "check",
        "compare",
        "frozen",
        "per_worker",
        "profile",
        "register_reopener",
        "scan",
        "tune",
        "update",
    ]
    assert all(callable(getattr(nbsafe, name)) for name in dir(nbsafe))


def test_a_worker_imports_no_ipython(spawn):
    spawn.run("from IPython.display import display")
    assert spawn.value("load(lambda i: display(i) or 'IPython' in sys.modules)") == [False] * 4
