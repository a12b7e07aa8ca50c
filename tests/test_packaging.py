"""A wheel and a git install, each in a new environment outside the checkout, run the quickstart."""

import importlib.metadata
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import python
from packaging.requirements import Requirement

pytestmark = pytest.mark.packaging
ROOT = Path(__file__).parent.parent


def run(*command, folder):
    done = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def link(name, site, extras=()):
    """Give the new environment an installed distribution, and those that it requires."""
    distribution = importlib.metadata.distribution(name)
    for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
        if not (site / top).exists():
            (site / top).symlink_to(distribution.locate_file(top))
    for needed in map(Requirement, distribution.requires or ()):
        applies = not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in ("", *extras))
        # A new environment may come with a setuptools of its own, which pip would replace through the link.
        if applies and needed.name != "setuptools":
            link(needed.name, site, needed.extras)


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
    # torch is gigabytes. pip installs every other dependency, so one that is not declared is missing.
    link("torch", site)
    run(interpreter, "-m", "pip", "install", "-q", requirement, folder=tmp_path)
    assert run(interpreter, "-c", "import nbsafe; print(nbsafe.__file__)", folder=tmp_path).startswith(str(site))
    assert (site / "nbsafe" / "py.typed").exists()
    shutil.copy(ROOT / "notebooks" / "quickstart.ipynb", tmp_path)
    assert "2 spawned workers" in run(interpreter, "-m", "IPython", "quickstart.ipynb", folder=tmp_path)
    run(interpreter.with_name("nbsafe"), "check", "quickstart.ipynb", folder=tmp_path)
