import itertools
import os
import textwrap

import pytest
from harness import METHODS, Kernel

_numbers = itertools.count()


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """Kernels read no start-up files of the user's, and write nothing to the user's folders."""
    home = tmp_path_factory.mktemp("home")
    os.environ.update(IPYTHONDIR=str(home / "ipython"), XDG_DATA_HOME=str(home / "data"), LOCALAPPDATA=str(home))


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "my 笔记 folder").mkdir()
    return folder


@pytest.fixture(scope="session")
def shared_kernels(private_home):
    kernels = {}
    yield kernels
    assert [process for kernel in kernels.values() for process in kernel.stop()] == []


def _shared(kernels, method, folder):
    if method not in kernels:
        kernels[method] = Kernel(folder, method)
        # Beginning a notebook collects garbage, and going through torch's objects would take most of a test's time.
        kernels[method].silently("import gc, torch; gc.freeze()")
    try:
        kernels[method].begin_notebook(folder)
    except AssertionError:  # an earlier test left it hung or dead, and has failed for that
        kernels.pop(method).stop()
        return _shared(kernels, method, folder)
    return kernels[method]


@pytest.fixture(params=METHODS)
def nb(request, shared_kernels, folder):
    """A new notebook under each start method. Its kernel and warm workers have served other tests."""
    return _shared(shared_kernels, request.param, folder)


@pytest.fixture
def spawn(shared_kernels, folder):
    return _shared(shared_kernels, "spawn", folder)


@pytest.fixture
def fork(shared_kernels, folder):
    if "fork" not in METHODS:
        pytest.skip("this platform has no fork")
    return _shared(shared_kernels, "fork", folder)


@pytest.fixture
def new_kernel(folder):
    """Starts kernels of the test's own. No process of theirs may outlive them."""
    kernels = []

    def start(method="spawn", where=folder, **options):
        kernels.append(Kernel(where, method, **options))
        return kernels[-1]

    yield start
    assert [process for kernel in kernels for process in kernel.stop()] == []


@pytest.fixture
def module(folder):
    """Writes a module and imports it as `lib`: the user's own beside the notebook, or an installed one."""

    def write(kernel, source, *, installed):
        name = f"lib{os.getpid()}_{next(_numbers)}"
        home = folder / "site-packages" if installed else folder
        home.mkdir(exist_ok=True)
        (home / f"{name}.py").write_text(textwrap.dedent(source), encoding="utf-8")
        kernel.run(
            f"sys.path.append({str(home)!r}); __import__('importlib').invalidate_caches()", f"import {name} as lib"
        )
        return home / f"{name}.py"

    return write


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        fixtures = getattr(item, "fixturenames", None)
        if "new_kernel" in (fixtures or ()):
            item.add_marker(pytest.mark.own_kernel)
        starts_one = any(map(item.get_closest_marker, ("own_kernel", "ecosystem", "browser", "packaging")))
        if fixtures is not None and not starts_one and "shared_kernels" not in fixtures:
            item.add_marker(pytest.mark.quick)
