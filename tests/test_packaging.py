"""A wheel and a git install, each in a new environment outside the checkout, run the quickstart."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from harness import python

pytestmark = pytest.mark.packaging
ROOT = Path(__file__).parent.parent


def run(*command, folder):
    done = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_the_quickstart(tmp_path, source):
    if source == "wheel":
        python("-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        requirement = f"git+{ROOT.as_uri()}"
    python("-m", "venv", tmp_path / "env")
    interpreter = tmp_path / "env" / ("Scripts" if sys.platform == "win32" else "bin") / "python"
    site = Path(
        run(interpreter, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))", folder=tmp_path).strip()
    )
    run(interpreter, "-m", "pip", "install", "-q", "--no-deps", requirement, folder=tmp_path)
    # Only now are the dependencies borrowed from this environment, since torch is gigabytes.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert run(interpreter, "-c", "import nbsafe; print(nbsafe.__file__)", folder=tmp_path).startswith(str(site))
    assert (site / "nbsafe" / "py.typed").exists()
    shutil.copy(ROOT / "notebooks" / "quickstart.ipynb", tmp_path)
    assert "2 spawned workers" in run(interpreter, "-m", "IPython", "quickstart.ipynb", folder=tmp_path)
    run(interpreter.with_name("nbsafe"), "check", "quickstart.ipynb", folder=tmp_path)
