import pytest
from saved import LAMBDA_LOADER, ROWS

LOAD = "%load_ext nbsafe"
NO_REPAIR = f"{LOAD}\n%config NbSafe.repair = False"
USE = "for batch in loader: pass"
ROWS_LOADER = "list(DataLoader(Rows(), num_workers=2))"


@pytest.mark.parametrize(
    "load",
    [
        LOAD,
        "%reload_ext nbsafe",
        "load_ext nbsafe",
        "get_ipython().run_line_magic('load_ext', 'nbsafe')",
        "from IPython import get_ipython\nshell = get_ipython()\nif shell:\n    shell.magic('load_ext nbsafe')",
        "%%capture\n!pip install nbsafe\n%load_ext nbsafe",
        f"{NO_REPAIR}\n%config NbSafe.repair=True",
    ],
)
def test_nbsafe_repairs_all_but_a_writable_handle(found, load):
    loader = "list(DataLoader(Rows([lambda: 0, open('a'),\n open('b', 'w')]), num_workers=2))"
    assert found(load, ROWS, loader) == ["refused-handle 4:2"]


@pytest.mark.parametrize(
    "cell", ["# %load_ext nbsafe", "'%load_ext nbsafe'", "%load_ext nbsafety", f"{LOAD}\n%unload_ext nbsafe", NO_REPAIR]
)
def test_nothing_is_repaired(found, cell):
    assert found(cell, LAMBDA_LOADER, USE) == ["lambda 3:1"]


def test_what_counts_is_the_moment_of_use(found):
    assert found(LAMBDA_LOADER, "print(len(loader), loader.dataset)", LOAD, USE) == []
    assert found(LAMBDA_LOADER, USE, LOAD) == ["lambda 2:1"]
    assert found(LOAD, LAMBDA_LOADER, USE, "%unload_ext nbsafe") == []
    assert found(LOAD, LAMBDA_LOADER, "%unload_ext nbsafe", "trainer.fit(model, loader)") == ["lambda 3:1"]


def test_ignored_rules(found):
    loader = "list(DataLoader(Rows(lambda: 0), num_workers=2))"
    assert found(NO_REPAIR, "%config NbSafe.ignore = ['lambda']", ROWS, loader) == ["notebook-definition 4:1"]
    assert len(found(NO_REPAIR, "%config NbSafe.ignore = ['lambda:.elsewhere']", ROWS, loader)) == 2


@pytest.mark.parametrize(
    "mark", ["%%worker_safe", "%%worker_safe rows", "# nbsafe: worker_safe", "# nbsafe: worker_safe a"]
)
def test_a_mark_counts_only_once_nbsafe_is_loaded(found, mark):
    assert found(NO_REPAIR, f"{mark}\n{ROWS}", ROWS_LOADER) == []
    assert found(f"{mark}\n{ROWS}", ROWS_LOADER) == ["notebook-definition 2:2"]
    assert found(f"{mark}\n{ROWS}", NO_REPAIR, ROWS_LOADER) == ["notebook-definition 2:2"]


def test_a_sidecar_holds_named_lambdas_and_what_it_leans_on(found):
    marked = "%%worker_safe\nnamed = lambda: Rows()\nlisted = [lambda: 0]"
    assert found(NO_REPAIR, ROWS, marked, "list(DataLoader(Rows([named, listed]), num_workers=2))") == ["lambda 4:3"]
