"""Each private name of another library that nbsafe uses. A release that moves one fails here, by name."""

import ast
import collections.abc
import ctypes
import functools
import importlib.machinery
import importlib.util
import io
import lzma
import multiprocessing.heap
import multiprocessing.shared_memory
import operator
import re
import signal
import zipfile
from pathlib import Path

import IPython
import numpy as np
import pytest
import torch
from IPython.core.compilerop import CachingCompiler
from IPython.core.magic import no_var_expand

from nbsafe import compat

pytestmark = pytest.mark.core


@pytest.mark.parametrize("name", [*compat.TORCH_NAMES, *compat.PYTHON_NAMES, *compat.OTHER_NAMES])
def test_private_name(name):
    if not importlib.util.find_spec(name.partition(":")[0].partition(".")[0]):
        pytest.skip("that library is not installed")
    compat.private(name)


def test_this_torch_is_known():
    assert compat.missing_from_torch() == []


SPAWN = multiprocessing.get_context("spawn")


def zip_member(folder):
    with zipfile.ZipFile(folder / "a.zip", "w") as archive:
        archive.writestr("a", "")
    return zipfile.ZipFile(folder / "a.zip").open("a")


def joined_variable(folder):
    netcdf = pytest.importorskip("netCDF4")
    with netcdf.Dataset(folder / "a.nc", "w", format="NETCDF4_CLASSIC") as file:
        file.createVariable("x", "i2", file.createDimension("t").name)
    return netcdf.MFDataset([folder / "a.nc"]).variables["x"]


def image(folder):
    images = pytest.importorskip("PIL.Image")
    images.new("L", (1, 1)).save(folder / "a.tif")
    return images.open(folder / "a.tif")


def shared_block(_):
    (block := multiprocessing.shared_memory.SharedMemory(create=True, size=8)).unlink()
    return block


def started_process(_):
    (process := SPAWN.Process()).start()
    process.join(60)
    return process


INSTANCES = {
    "queue": lambda _: SPAWN.Queue(),
    "event": lambda _: SPAWN.Event(),
    "process": lambda _: SPAWN.Process(),
    "iterator without workers": lambda _: iter(torch.utils.data.DataLoader([0])),
    "context": lambda _: SPAWN,
    "shared value": lambda _: SPAWN.Value("i"),
    "shared block": shared_block,
    "arena": lambda _: multiprocessing.heap.Arena(8),
    "sampler": lambda _: torch.utils.data.RandomSampler(range(2)),
    "loader": lambda _: torch.utils.data.DataLoader(range(2)),
    "typed storage": lambda _: torch.TypedStorage(1, dtype=torch.uint8, _internal=True),
    "memmap": lambda folder: np.memmap(folder / "a", mode="w+", shape=1),
    "abstract class": lambda _: collections.abc.Sized,
    "enum": lambda _: signal.Signals,
    "dispatcher": lambda _: functools.singledispatch(abs),
    "namespace package": lambda folder: importlib.util.module_from_spec(
        importlib.machinery.PathFinder.find_spec(folder.name, [str(folder.parent)])
    ),
    "lzma file": lambda _: lzma.open(io.BytesIO()),  # noqa: SIM115
    "zip member": zip_member,
    "compiler": lambda _: CachingCompiler(),
    "magic": lambda _: no_var_expand(lambda: None),
    "frame": lambda _: pytest.importorskip("pandas").DataFrame(),
    "categorical": lambda _: pytest.importorskip("pandas").Categorical([]),
    "image": image,
    "array type": lambda _: ctypes.c_int * 2,
    "bit generator": lambda _: np.random.PCG64(),
    "structure": lambda _: type("Point", (ctypes.Structure,), {"_fields_": []}),
    "started process": started_process,
    "joined variable": joined_variable,
}


@pytest.mark.parametrize("kind", compat.INSTANCE_ATTRIBUTES)
def test_private_attributes_of_instances(kind, tmp_path):
    if kind == "compiler" and IPython.version_info < (8,):
        pytest.skip("there a cell's file name holds its number")
    operator.attrgetter(*compat.INSTANCE_ATTRIBUTES[kind])(INSTANCES[kind](tmp_path))


def test_no_private_attribute_is_used_without_being_listed():
    source = Path(compat.__file__)
    nodes = [node for path in source.parent.rglob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute) and re.match("_[a-zA-Z]", node.attr)]
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {node.attr for node in attributes if getattr(node.value, "id", "") == "self"}
    documented = {"_asdict", "_exit", "_fields", "_getframe", "_name_", "_replace"}
    documented |= {"_dyld_get_image_name", "_dyld_image_count"}
    assert {node.attr for node in attributes} - own - documented - set(re.findall(r"\w+", source.read_text())) == set()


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
