"""What users stored with a release opens in every later one. The files under `stored/` are never regenerated."""

import shutil
from pathlib import Path

import pytest
from harness import python

pytestmark = pytest.mark.core
STORED = Path(__file__).parent / "stored"
OPEN = "[model(torch.ones(1)).item() for model in torch.load('checkpoint.pt', weights_only=False)]"


@pytest.fixture(params=sorted(path.name for path in STORED.iterdir()))
def stored(request, folder):
    return shutil.copytree(STORED / request.param, folder / "notebook", copy_function=shutil.copyfile)


def test_a_checkpoint_opens_without_nbsafe(stored):
    assert (
        python("-c", f"import sys; sys.modules['nbsafe'] = None; import torch; print({OPEN})", folder=stored)
        == "[7.0, 2.0]\n"
    )


def test_its_classes_reach_workers_and_its_files_count_as_unedited(new_kernel, stored):
    kernel = new_kernel(where=stored).prepare()
    assert kernel.value(OPEN) == [7.0, 2.0]
    kernel.run(
        "model, _ = torch.load('checkpoint.pt', weights_only=False)", "agree(lambda i: model(torch.ones(1) * i).item())"
    )
    kernel.run("%%worker_safe layers\nclass Replaced: pass")
    assert "deleted 2 sidecars" in kernel.run("%nbsafe clean --yes")
