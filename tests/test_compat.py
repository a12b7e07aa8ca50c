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
import pkgutil
import re
import signal
import sys
import zipfile
from pathlib import Path

import IPython
import numpy as np
import pytest
import torch
from IPython.core.compilerop import CachingCompiler
from IPython.core.magic import no_var_expand

from nbsafe.base import compat

pytestmark = pytest.mark.core
PYTHON_NAMES = (
    "abc:_abc_init",
    "abc:_get_dump",
    "ctypes:_Pointer",
    "ctypes:c_int._type_",
    "multiprocessing.heap:BufferWrapper._heap._arenas",
    "multiprocessing.pool:Pool._handle_results",
    "multiprocessing.pool:Pool._join_exited_workers",
    "functools:_lru_cache_wrapper",
    "importlib._bootstrap:_exec",
    "importlib._bootstrap:_load_unlocked",
    "multiprocessing.connection:Connection._recv",
    "multiprocessing.process:_current_process._config",
    "multiprocessing.process:_parent_process",
    "multiprocessing.process:_ParentProcess",
    "multiprocessing.process:BaseProcess._bootstrap",
    "multiprocessing.process:BaseProcess._Popen",
    "multiprocessing.reduction:ForkingPickler._extra_reducers",
    "multiprocessing.resource_tracker:_resource_tracker._fd",
    "multiprocessing.managers:BaseProxy._callmethod",
    "multiprocessing.util:_run_finalizers",
    "multiprocessing.util:_args_from_interpreter_flags",
    "multiprocessing.util:_finalizer_registry",
    "weakref:finalize._registry",
    "os:environ._data",
    "random:_inst",
    "random:_urandom",
    "sys:_base_executable",
    "sys:_current_frames",
    "tarfile:_Stream",
    "threading:_DummyThread",
    "typing:_cleanups",
)
INSTANCE_ATTRIBUTES = {
    "queue": ("_reader", "_writer", "_thread", "_ignore_epipe", "_notempty", "_sem", "_wlock", "_rlock"),
    "bit generator": ("_seed_seq",),
    "structure": ("_fields_",),
    "array type": ("_length_",),
    "started process": ("_sentinel",),
    "event": ("_flag._semlock._is_zero",),
    "process": ("_target", "_args", "_popen", "_parent_pid", "_closed", "_start_method", "_identity", "_config"),
    "iterator without workers": ("_dataset_fetcher", "_base_seed", "_sampler_iter", "_num_yielded"),
    "sampler": ("_num_samples",),
    "loader of a pipe": ("dataset._datapipe",),
    "context": ("_name",),
    "shared value": ("_lock", "_obj._wrapper"),
    "shared block": ("_fd",),
    "arena": ("_state",) if sys.platform == "win32" else ("fd",),
    "loader": ("_DataLoader__multiprocessing_context",),
    "typed storage": ("_untyped_storage",),
    "memmap": ("_mmap",),
    "abstract class": ("_abc_impl",),
    "enum": ("_member_map_",),
    "dispatcher": ("_clear_cache",),
    "namespace package": ("__spec__.submodule_search_locations._path",),
    "lzma file": ("_fp", "_buffer.raw._decomp_args"),
    "zip member": ("_pwd", "_fileobj._close", "_fileobj._file"),
    "compiler": ("_filename_map",),
    "magic": ("_ipython_magic_no_var_expand",),
    "frame": ("_mgr",),
    "hub dataset": ("_fingerprint",),
    "categorical": ("_ndarray",),
    "image": ("_fp", "_size", "_mode"),
    "joined variable": ("_mastervar", "_dset._cdf"),
}
OTHER_NAMES = (
    "numpy.random.mtrand:_rand",
    "torch.utils.data.datapipes.datapipe:_DataPipeSerializationWrapper",
    "dill._dill:_locate_function",
    "dill._dill:_import_module",
    "torch._weights_only_unpickler:_get_user_allowed_globals",
    "torch:Tensor._version",
    "numba.core.dispatcher:Dispatcher._reduce_states",
    "netCDF4._netCDF4:_Variable",
    "pandas._config.config:_deprecated_options",
    "pandas._config.config:_registered_options",
)


@pytest.mark.parametrize("name", [*compat.TORCH_NAMES, *PYTHON_NAMES, *OTHER_NAMES])
def test_private_name(name):
    if not importlib.util.find_spec(name.partition(":")[0].partition(".")[0]):
        pytest.skip("that library is not installed")
    pkgutil.resolve_name(name)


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
    "loader of a pipe": lambda _: torch.utils.data.DataLoader(torch.utils.data.datapipes.iter.IterableWrapper([])),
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
    "hub dataset": lambda _: pytest.importorskip("datasets").Dataset.from_dict({}),
    "image": image,
    "array type": lambda _: ctypes.c_int * 2,
    "bit generator": lambda _: np.random.PCG64(),
    "structure": lambda _: type("Point", (ctypes.Structure,), {"_fields_": []}),
    "started process": started_process,
    "joined variable": joined_variable,
}


@pytest.mark.parametrize("kind", INSTANCE_ATTRIBUTES)
def test_private_attributes_of_instances(kind, tmp_path):
    if kind == "compiler" and IPython.version_info < (8,):
        pytest.skip("there a cell's file name holds its number")
    operator.attrgetter(*INSTANCE_ATTRIBUTES[kind])(INSTANCES[kind](tmp_path))


def test_no_private_attribute_is_used_without_being_listed():
    source = Path(compat.__file__)
    nodes = [node for path in source.parents[1].rglob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute) and re.match("_[a-zA-Z]", node.attr)]
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {node.attr for node in attributes if getattr(node.value, "id", "") == "self"}
    documented = {"_asdict", "_exit", "_fields", "_getframe", "_name_", "_replace"}
    documented |= {"_dyld_get_image_name", "_dyld_image_count"}
    listed_for_windows = {"_state"}
    listed = f"{source.read_text()} {PYTHON_NAMES} {INSTANCE_ATTRIBUTES} {OTHER_NAMES}"
    assert {node.attr for node in attributes} - own - documented - listed_for_windows - set(
        re.findall(r"\w+", listed)
    ) == set()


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
