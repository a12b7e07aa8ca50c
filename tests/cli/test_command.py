import os
import subprocess
import sys
from pathlib import Path

from saved import IMPORTS, LAMBDA_LOADER, ROWS, document, save

from nbsafe.cli.main import main

FAULTY = document(IMPORTS, LAMBDA_LOADER)


def nbsafe(folder, *arguments, python_options=(), **environment):
    command = [sys.executable, *python_options, "-m", "nbsafe", *arguments]
    return subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True, text=True)


def test_the_text_output(tmp_path):
    save(tmp_path / "lesson.ipynb", document(IMPORTS, ROWS, "train = DataLoader(Rows(open('a')), num_workers=2)"))
    done = nbsafe(tmp_path, "check", "lesson.ipynb", "absent.ipynb")
    assert done.stdout.splitlines()[0::3] == [
        "lesson.ipynb: cell 2, line 1: notebook-definition: train.dataset (Rows)",
        "lesson.ipynb: cell 3, line 1: open-handle: train.dataset.source (file)",
        "2 findings in 1 notebook; 1 file could not be checked.",
    ]
    assert done.stderr == "absent.ipynb: error: cannot be read: No such file or directory\n"
    assert done.returncode == 2


def test_nothing_runs_and_torch_is_not_imported(tmp_path):
    save(tmp_path / "a.ipynb", document(IMPORTS, "open('ran', 'w')\n!touch ran", LAMBDA_LOADER))
    done = nbsafe(tmp_path, "check", ".", python_options=["-X", "importtime"])
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 1
    assert "nbsafe.cli.main" in imported and "torch" not in imported
    assert os.listdir(tmp_path) == ["a.ipynb"]


def test_a_terminal_that_lacks_the_characters(tmp_path):
    save(tmp_path / "数据.ipynb", FAULTY)
    done = nbsafe(tmp_path, "check", ".", PYTHONIOENCODING="ascii")
    assert (done.returncode, done.stderr) == (1, "")
    assert done.stdout.startswith("\\u6570\\u636e.ipynb: cell 2")


def test_folders_and_patterns(tmp_path, report, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a", "._a", "week/b", "week/.ipynb_checkpoints/b-checkpoint", ".venv/c"):
        save(tmp_path / f"{name}.ipynb", FAULTY)
    assert report(".", "a.ipynb")[1]["checked"] == ["a.ipynb", str(Path("week/b.ipynb"))]
    assert report("*.ipynb")[1]["checked"] == ["a.ipynb"]


def test_the_json_fields(tmp_path, report):
    file = save(tmp_path / "a.ipynb", FAULTY)
    [finding] = report(file)[1]["findings"]
    assert finding.pop("fix").startswith("Put %load_ext nbsafe")
    assert "Windows" in finding.pop("outcome")
    place = {"cell": 2, "line": 1}
    assert finding == {
        "file": file,
        **place,
        "rule": "lambda",
        "path": "loader.collate_fn",
        "what": "",
        "loader": place,
    }


def test_a_clean_notebook(tmp_path, capsys):
    assert main(["check", save(tmp_path / "a.ipynb", document("x = 1"))]) == 0
    assert capsys.readouterr().out == "No findings in 1 notebook.\n"


def test_version_and_usage(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out.startswith("nbsafe ")
    assert main([]) == main(["check"]) == 2
