"""Comparing a named sidecar, imported by a script, with the notebook."""

import pytest

pytestmark = pytest.mark.core
COMPARE = "result = %nbsafe compare pipeline\nprint(result)"
NOTEBOOK = """
    import pathlib
    pathlib.Path("labels.txt").write_text("cat dog")
    SCALE = 2
    # %%
    %%worker_safe pipeline
    class Rows(Dataset):
        def __init__(self, step):
            self.pixels, self.weights, self.step = np.zeros(100_000), torch.ones(3), step
            self.words = set(pathlib.Path("labels.txt").read_text().split())
            self.itself = self
        def __getitem__(self, i): return self.step(self.pixels[i]) * SCALE
    rows = Rows(lambda x: x + 1)
"""


def test_it_finds_the_innermost_part_that_differs(spawn):
    assert "the same data as the notebook has: Rows, rows, SCALE" in spawn.run(NOTEBOOK, COMPARE, "assert result")
    spawn.run("rows.pixels[77_777] = 1")
    assert "in rows\n  rows.pixels differs." in spawn.run(COMPARE, "assert not result")
    spawn.run("rows.pixels[77_777] = 0", "pathlib.Path('labels.txt').write_text('cat fox')", "SCALE = 3")
    assert "rows.words differs.\n  SCALE differs." in spawn.run(COMPARE)


def test_it_reports_what_a_script_cannot_import(spawn):
    spawn.run(NOTEBOOK, "os.remove('labels.txt')")
    assert "rows fails in a script: FileNotFoundError" in spawn.run(COMPARE, "assert not result")
    (spawn.folder / "pipeline.py").write_text("import no_such_library")
    assert "cannot import pipeline.py\n  ModuleNotFoundError" in spawn.run(COMPARE, "assert not result")


def test_a_generator_that_has_moved_on_is_named_and_is_no_difference(spawn):
    spawn.run(
        "%%worker_safe pipeline\nloader = DataLoader([np.random.default_rng(0), np.zeros(3)])",
        "loader.dataset[0].random()",
    )
    assert "loader.dataset[0] is a random generator" in spawn.run(COMPARE, "assert result")
    assert "loader.dataset[1] differs" in spawn.run("loader.dataset[1][0] = 1", COMPARE, "assert not result")


def test_an_open_file_is_compared_by_its_name(spawn):
    pytest.importorskip("h5py")
    spawn.run("import h5py\nwith h5py.File('a.h5', 'w') as file: file['x'] = file['y'] = [1]")
    spawn.run("%%worker_safe data\nfile = h5py.File('a.h5')\nrows = file['x']")
    assert "the same data" in spawn.run("%nbsafe compare data")
    assert "differs from the notebook in rows" in spawn.run("rows = file['y']", "%nbsafe compare data")
    assert "in file, rows" in spawn.run("file.close()", "%nbsafe compare data")
