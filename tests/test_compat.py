"""Each private name of another library that nbsafe uses. A release that moves one fails here, by name."""

import importlib.util
import multiprocessing
import operator

import pytest
import torch

from nbsafe import compat

pytestmark = pytest.mark.core


@pytest.mark.parametrize("name", [*compat.TORCH_NAMES, *compat.PYTHON_NAMES, *compat.OTHER_NAMES])
def test_private_name(name):
    if not importlib.util.find_spec(name.partition(":")[0].partition(".")[0]):
        pytest.skip("that library is not installed")
    compat.private(name)


def test_this_torch_is_known():
    assert compat.missing_from_torch() == []


def test_private_attributes_of_instances():
    context = multiprocessing.get_context("spawn")
    instances = {
        "queue": context.Queue(),
        "event": context.Event(),
        "process": context.Process(),
        "sampler": torch.utils.data.RandomSampler(range(2)),
        "loader": torch.utils.data.DataLoader(range(2)),
    }
    assert instances.keys() == compat.INSTANCE_ATTRIBUTES.keys()
    for kind, names in compat.INSTANCE_ATTRIBUTES.items():
        operator.attrgetter(*names)(instances[kind])


def test_an_unknown_torch_gets_one_warning_and_stock_behaviour(new_kernel):
    kernel = new_kernel(extension=False)
    kernel.run(
        "import torch\ndel torch.utils.data._utils.collate.collate_tensor_fn\nstock = torch.utils.data.DataLoader.__init__"
    )
    shown = kernel.run(
        "%load_ext nbsafe", "assert list(torch.utils.data.DataLoader(range(2), None, num_workers=1)) == [0, 1]"
    )
    assert shown.count("does not know torch") == 1
    kernel.run("assert torch.utils.data.DataLoader.__init__ is stock")
    assert kernel.workers() == []
