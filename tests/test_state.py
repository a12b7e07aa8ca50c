"""Whatever fork would have given a worker, a spawned one gets."""

import time

import pytest

pytestmark = pytest.mark.core

LIBRARY = """
    import functools
    LIMIT = 1
    SETTINGS = {"scale": 1, "nested": {"on": False}}
    STEPS = []
    _REGISTRY = {}
    _mode = "fast"

    class Reader:
        channels = 3
        def label(self, i): return i

    class Options:
        def __init__(self): self.size = 8
    options = Options()

    def set_mode(mode):
        global _mode
        _mode = mode
    def register(name):
        def keep(function):
            _REGISTRY[name] = function
            return function
        return keep
    def build(name): return _REGISTRY.get(name, abs)
    def helper(): return "stock"
    def calibrate(by): SETTINGS["nested"]["by"] = by
    def _remembering():
        value = 0
        def swap(new=None):
            nonlocal value
            value = value if new is None else new
            return value
        return swap
    swap = _remembering()
    class Slotted:
        __slots__ = ("size",)
    slotted = Slotted()
    slotted.size = 1
    MEAN = __import__("numpy").zeros(2)
    @functools.singledispatch
    def describe(value): return "other"
    class Plugin:
        known = {}
        def __init_subclass__(cls): Plugin.known[cls.__name__] = cls

    def state(i):
        return (LIMIT, repr(SETTINGS), list(STEPS), _mode, Reader.channels, Reader().label(i), options.size,
                build("flip")(i), helper(), describe(i), sorted(Plugin.known), hasattr(Reader, "extra"), swap(), slotted.size, MEAN[0])
"""
EDITS = {
    "module attribute": "lib.LIMIT = 9",
    "class attribute": "lib.Reader.channels = 1",
    "setattr": "setattr(lib.Reader, 'extra', 1)",
    "through an alias": "reader = lib.Reader\nreader.channels = 2",
    "instance attribute": "lib.options.size = 16",
    "dict item": "lib.SETTINGS['nested']['on'] = True",
    "dict method": "lib.SETTINGS.update(scale=3)",
    "list method": "lib.STEPS.append('crop')",
    "setter": "lib.set_mode('exact')",
    "patched method": "original = lib.Reader.label\ndef label(self, i): return 1 - original(self, i)\nlib.Reader.label = label",
    "patched function": "lib.helper = lambda: 'patched'",
    "patched in a function": "def patch(): lib.LIMIT = 4\npatch()",
    "mock.patch": "from unittest import mock\nmock.patch.object(lib, 'LIMIT', 7).start()",
    "registry decorator": "@lib.register('flip')\ndef flip(i): return -i",
    "dispatch": "@lib.describe.register(int)\ndef _(value): return 'int'",
    "a function of any name": "lib.calibrate(3)",
    "exec": "exec('lib.' + 'LIMIT = 5')",
    "%run": "open('setup.py', 'w').write(f'import {lib.__name__} as it; it.calibrate(4)')\n%run setup.py",
    "a value of another type": "lib.LIMIT = 1.0",
    "a closure": "lib.swap(7)",
    "a slot": "lib.slotted.size = 2",
    "an array": "lib.MEAN[0] = 1",
    "subclass hook": "class Mine(lib.Plugin): pass",
}


@pytest.mark.parametrize("installed", [True, False], ids=["installed", "own"])
@pytest.mark.parametrize("edit", EDITS)
def test_what_a_cell_did_to_imported_code(nb, module, edit, installed):
    module(nb, LIBRARY, installed=installed)
    nb.run("before = repr(agree(lib.state))", EDITS[edit], "assert repr(agree(lib.state)) != before")


def test_an_edit_that_is_taken_back_is_gone_from_warm_workers(spawn, module):
    module(spawn, LIBRARY, installed=True)
    spawn.run("before = agree(lib.state)", EDITS["patched method"], "agree(lib.state)", "lib.Reader.label = original")
    spawn.run("assert agree(lib.state) == before")


def test_settings_of_the_process(nb):
    nb.run("""
        import warnings
        def settings(i):
            with warnings.catch_warnings(record=True) as caught: warnings.warn("odd", FutureWarning)
            return (os.environ.get("NOTEBOOK_SETTING"), os.getcwd(), sys.path[-1], torch.ones(1).dtype, len(caught),
                    torch.are_deterministic_algorithms_enabled(), np.geterr()["divide"])
        filters = warnings.filters[:]
        warnings.filterwarnings("always", "odd")
        before, home = agree(settings), os.getcwd()
        try:
            os.environ["NOTEBOOK_SETTING"] = "1"
            os.mkdir("inner"); os.chdir("inner")
            sys.path.append("plugins")
            torch.set_default_dtype(torch.float64); torch.use_deterministic_algorithms(True); np.seterr(divide="raise")
            warnings.filterwarnings("ignore", "odd")
            assert all(now != then for now, then in zip(agree(settings)[0], before[0]))
        finally:
            del os.environ["NOTEBOOK_SETTING"]
            os.chdir(home); sys.path.pop(); warnings.filterwarnings("always", "odd")
            torch.set_default_dtype(torch.float32); torch.use_deterministic_algorithms(False); np.seterr(divide="warn")
        assert agree(settings) == before
        warnings.filters[:] = filters
    """)


def test_a_csv_dialect_comes_and_goes(nb):
    nb.run("""
        import csv
        csv.register_dialect("bars", delimiter="|", quoting=csv.QUOTE_NONE, escapechar="^")
        try:
            assert agree(lambda i: next(csv.reader(['"a"|b^|c'], "bars")))[0] == ['"a"', "b|c"]
        finally:
            csv.unregister_dialect("bars")
        agree(lambda i: sorted(csv.list_dialects()))
    """)


def test_log_records_reach_the_kernels_handlers_once(nb):
    nb.run("""
        import logging
        log, handler = logging.getLogger(os.getcwd()), logging.FileHandler("run.log")
        log.addHandler(handler); log.setLevel(logging.INFO); log.propagate = False
        load(lambda i: log.debug("hidden") or log.info("sample %d", i))
        log.removeHandler(handler); handler.close()
    """)
    assert sorted((nb.folder / "run.log").read_text().splitlines()) == [f"sample {i}" for i in range(4)]


@pytest.mark.parametrize(
    "reload", ["import importlib; importlib.reload(lib)", "pass"], ids=["reloaded", "not reloaded"]
)
def test_workers_run_the_helper_module_that_the_kernel_runs(nb, module, reload):
    path = module(nb, "def value(i): return 1", installed=False)
    nb.run("agree(lambda i: lib.value(i))")
    path.write_text("def value(i): return 200")
    nb.run(reload)
    assert nb.value("agree(lambda i: lib.value(i))") == [1 if reload == "pass" else 200] * 4


HELPER = """
    import argparse, functools, os, random
    import numpy as np
    os.environ["HELPER_MODE"] = "train"
    np.random.seed(0)
    options, MEAN = argparse.Namespace(size=1), np.zeros(1)
    @functools.cache
    def config(): return {"drawn": random.random()}
    class Base:
        def get(self): return 1
    class Child(Base): pass
    def state(i, options=options, *, mean=MEAN, scale=1):
        return options.size, mean[0], scale, config(), Child().get(), os.environ["HELPER_MODE"]
"""


@pytest.mark.parametrize(
    "edit",
    ["lib.options.size = 2", "lib.MEAN[:] = 5", "lib.config()['size'] = 2", "os.environ['HELPER_MODE'] = 'test'"],
)
def test_running_a_helper_again_does_not_undo_what_cells_did(spawn, module, edit):
    module(spawn, HELPER, installed=False)
    spawn.run("before = repr(lib.state(0))", edit, "assert repr(agree(lib.state)[0]) != before")


@pytest.mark.parametrize(
    "change", [("scale=1", "scale=22"), ("Child(Base): pass", "Child(Base): get = int"), ("def", "(")]
)
def test_an_edit_that_the_kernel_has_not_loaded_does_not_reach_workers(spawn, module, change):
    path = module(spawn, HELPER, installed=False)
    path.write_text(path.read_text().replace(*change))
    spawn.run("lib.config(); agree(lib.state)")


def test_running_a_helper_again_empties_none_of_its_files(spawn, module):
    source = """
        import pathlib, random
        LOG = open("log.txt", "w", buffering=1)
        print("start", file=LOG)
        pathlib.Path("split.txt").write_text(str(random.random()))
        def split(i): return pathlib.Path("split.txt").read_text()
        def note(i): print("worker", file=LOG)
    """
    module(spawn, source, installed=False)
    spawn.run("print('kernel', file=lib.LOG)")
    split = (spawn.folder / "split.txt").read_text()
    assert spawn.value("load(Each(lib.split, 1)) + load(Each(lib.split, 1))") == [split] * 2
    assert "open for writing" in spawn.fails("load(Each(lib.note, 1))")
    assert spawn.run("lib.LOG.close()", "load(Each(lib.split, 1));") == ""
    assert (spawn.folder / "log.txt").read_text().split() == ["start", "kernel"]


def test_running_a_helper_again_deletes_and_replaces_nothing(spawn, module):
    source = """
        import os, pathlib, shutil, tempfile, torch, zipfile
        shutil.rmtree("run", ignore_errors=True)
        os.makedirs("run")
        torch.save(obj=torch.zeros(1), f="run/stats.pt")
        open(file="keyword", mode="w").close(), os.close(os.open("bare", os.O_WRONLY | os.O_CREAT | os.O_TRUNC))
        pathlib.Path("lines").unlink(missing_ok=True)
        for name in ("lines", "lines", "draft", "draft"):
            with open(name, "a") as file: file.write("x")
        os.replace("draft", "final")
        with zipfile.ZipFile("run/a.zip", "w") as archive: archive.writestr("a", os.urandom(9))
        with tempfile.TemporaryDirectory(dir=".") as scratch:
            pathlib.Path(scratch, "a").touch(), pathlib.Path(scratch, "a").write_text("new")
            assert pathlib.Path(scratch, "a").read_text() == "new"
        def files(i): return {p.as_posix(): p.read_bytes() for p in pathlib.Path().rglob("*") if p.is_file() and p.suffix != ".pyc"}
    """
    module(spawn, source, installed=False)
    spawn.run(
        "torch.save(torch.ones(1), 'run/stats.pt'); [lib.pathlib.Path(name).write_text('edited') for name in ('final', 'keyword', 'bare')]"
    )
    spawn.run("before = lib.files(0)", "assert load(Each(lib.files, 1), 1) == [before] == [lib.files(0)]")


def test_a_helper_that_seeds_does_not_undo_torchs_seeding(spawn, module):
    name = module(spawn, "import numpy\nnumpy.random.seed(0)", installed=False).stem
    spawn.run(f"def draw(i):\n    import {name}\n    return np.random.rand()", "assert len(set(load(draw))) == 4")


def test_a_librarys_object_in_a_helper(spawn, module):
    pytest.importorskip("PIL")
    module(spawn, "from PIL import Image\nmask = Image.new('L', (1, 1))", installed=False)
    spawn.run("lib.mask.paste(9, (0, 0, 1, 1))", "assert agree(lambda i: lib.mask.getpixel((0, 0))) == [9] * 4")


def test_autoreload(new_kernel, module):
    kernel = new_kernel().prepare()
    path = module(kernel, "class Rows:\n    def get(self, i): return 1", installed=False)
    kernel.run("%load_ext autoreload", "%autoreload 2", "rows = lib.Rows()", "agree(rows.get)")
    time.sleep(1.1)  # autoreload goes by modification times
    path.write_text("class Rows:\n    def get(self, i): return 200")
    kernel.run("assert agree(rows.get) == [200] * 4")


def test_state_that_cannot_be_carried_is_told(spawn, module, snapshot):
    path = module(spawn, "source = None\ndef value(i): return source and i\ndef other(i): return i", installed=True)
    assert spawn.run("lib.source = (i for i in range(3))", "assert load(lib.other)") == ""
    shown = spawn.run("assert load(lib.value)")
    spawn.run("lib.source = None")
    assert shown.replace(path.stem, "lib") == snapshot


def test_a_library_that_was_set_up_before_nbsafe_was_loaded(new_kernel, module):
    kernel = new_kernel(extension=False).prepare()
    module(kernel, LIBRARY, installed=True)
    kernel.run("import random; random.mine = lambda: 3; np.mine = 4", *EDITS.values(), "%load_ext nbsafe")
    assert kernel.run("def sample(i): return lib.state(i), random.mine(), np.mine\nagree(sample);") == ""
    kernel.run("lib.calibrate(9)", "agree(sample)")


def test_a_change_between_two_epochs_of_one_statement(spawn, module):
    module(spawn, LIBRARY, installed=True)
    spawn.run("for by in range(3): lib.calibrate(by), agree(lib.state)")


def test_a_call_that_never_ran_is_not_made(spawn, module):
    module(spawn, "found = []\ndef register_fast(): found.append(1)\ndef count(i): return len(found)", installed=True)
    assert spawn.run("if False: lib.register_fast()", "assert load(lib.count) == [0] * 4") == ""


SETS_ITSELF_UP = """
    import ctypes, os, threading
    _is_ready, _is_open, _handle, _is_started, _thread = False, False, None, False, None
    def _prepare():
        global _is_ready
        if not _is_ready: os.environ.__dict__["prepared"], _is_ready = os.getpid(), True
    def _open():
        global _is_open, _handle
        if not _is_open: _handle, _is_open = ctypes.c_void_p(1), True
    def _start(name):
        global _is_started, _thread
        if not _is_started:
            _thread, _is_started = threading.Thread(target=threading.Event().wait, daemon=True), True
            _thread.start()
    def sample(i):
        _prepare(), _open(), _start("idle")
        return os.environ.prepared == os.getpid(), _handle.value, _thread.is_alive()
    def process(i): return sample(i) and os.getpid()
"""


def test_a_library_that_sets_itself_up_does_so_in_each_worker_and_keeps_them_warm(spawn, module):
    module(spawn, SETS_ITSELF_UP, installed=True)
    assert spawn.run("lib.sample(0)", "assert load(lib.sample) == [(True, 1, True)] * 4").count("nbsafe") == 0
    assert spawn.value("len({pid for _ in range(3) for pid in load(lib.process)})") == 2


def test_a_plugin_that_registers_itself_as_it_is_imported(spawn, module):
    core = module(spawn, "READERS = []\ndef count(i): return len(READERS)", installed=True).stem
    module(spawn, f"import {core} as core\ncore.READERS.append(object())", installed=True)
    spawn.run("count = lib.core.count; del lib", "assert agree(count) == [1] * 4")


@pytest.mark.parametrize("kind", ["recorded", "large"])
def test_a_library_outside_site_packages_is_imported_once(spawn, kind):
    name = f"far_{kind}"
    (package := spawn.folder / "deps" / name).mkdir(parents=True)
    (package / "__init__.py").write_text(
        "import random\nDRAWN = random.random()\ndef marks(i): return DRAWN, id(marks)\nopen('imports', 'a+').write('x')"
    )
    if kind == "recorded":
        (record := package.with_name("far-1.dist-info")).mkdir()
        (record / "RECORD").write_text(f"{name}/__init__.py,,")
    for number in range(60 * (kind == "large")):
        (package / f"part{number}.py").touch()
    spawn.run(f"sys.path.append(os.path.abspath('deps')); import {name} as lib", "load(lib.marks, 1)")
    count = len((spawn.folder / "imports").read_text())
    drawn = spawn.value("[load(lib.marks, 1)[0][0] == lib.DRAWN for _ in range(3)]")
    assert len((spawn.folder / "imports").read_text()) == count
    assert kind == "recorded" or all(drawn)


def test_a_helper_that_hands_a_function_to_torch(spawn, module):
    module(spawn, "import os, torch.fx\n@torch.fx.wrap\ndef pid(i): return os.getpid()", installed=False)
    assert spawn.value("len({pid for _ in range(3) for pid in load(lib.pid)})") == 2


def test_a_library_whose_folder_has_left_the_path_or_the_disk(spawn, module):
    file = module(spawn, "hook = abs\ndef item(i): return hook(i)", installed=True)
    spawn.run("sys.path.pop()\ndef doubled(i): return 2 * i\nlib.hook = doubled", "%nbsafe stop")
    assert spawn.value("load(lib.item)") == [0, 2, 4, 6]
    file.unlink()
    spawn.run("%nbsafe stop")
    assert spawn.value("load(abs)") == [0, 1, 2, 3]


def test_a_thread_behind_a_weak_reference_in_a_helper_stops_no_dataset(spawn, module):
    module(spawn, "watched = None\ndef item(i): return i", installed=False)
    spawn.run("import threading, weakref\nlib.watched = {weakref.ref(threading.main_thread())}")
    assert spawn.value("load(lib.item)") == [0, 1, 2, 3]


def test_a_patch_that_pickle_rejects_stops_no_dataset_that_has_no_use_for_it(spawn, module):
    module(spawn, "hook = abs", installed=True)
    spawn.run("""
        import functools
        def wrapper(stock): pass
        lib.hook = functools.partial(wrapper, sys.__unraisablehook__)
        stock, sys.unraisablehook = sys.unraisablehook, print
        try: assert load(abs) == [0, 1, 2, 3]
        finally: sys.unraisablehook, lib.hook = stock, abs
    """)


def test_an_attribute_of_a_librarys_c_structure(spawn, module):
    module(spawn, "import ctypes\nclass Pixel(ctypes.Structure): _fields_ = [('x', ctypes.c_int)]", installed=True)
    spawn.run("lib.Pixel.scale = 3\ndef sample(i): return lib.Pixel.scale")
    assert spawn.value("load(sample) + load(sample)") == [3] * 8


def test_a_call_into_compiled_code_is_told_unless_it_fills_a_container(spawn, module):
    module(spawn, "from gc import enable as set_mode\nPATHS = []\ndef paths(i): return PATHS", installed=True)
    assert "nbsafe" not in spawn.run("lib.PATHS.append('extra')", "assert load(lib.paths) == [['extra']] * 4")
    assert "worker_init_fn=lambda _: lib.set_mode()" in spawn.run("lib.set_mode()", "load(lib.paths)")


def test_a_set_of_numbers_is_told_only_if_its_order_changes(spawn):
    spawn.run("ids = set(range(5))\ndef nth(i): return list(ids)[i]")
    assert "nbsafe" not in spawn.run("agree(nth)")
    spawn.run("ids = set(range(100)); ids -= set(range(100)) - {3, 17, 40, 66, 97}")
    assert "sorted(...)" in spawn.run("assert load(nth) != load(nth, 0)")


def test_a_property_whose_attribute_a_library_does_not_pickle_is_told(spawn, module):
    library = """
        class Model:
            def __init__(self): self._trainer, self._cache = [3], [1]
            def __getstate__(self): return vars(self) | {"_trainer": None, "_cache": None}
            def fill(self): self._cache = [1]
            @property
            def epoch(self): return self._trainer[0] if self._trainer else 0
            @property
            def cached(self): return self._cache or self.fill() or self._cache
    """
    module(spawn, library, installed=True)
    assert "lossy-pickle" not in spawn.run("model = lib.Model()\ndef cached(i): return model.cached", "agree(cached)")
    assert "leaves _trainer out" in spawn.run("def epoch(i): return model.epoch", "assert load(epoch) == [0] * 4")


def test_a_patch_of_a_module_whose_data_stays_at_home(spawn):
    spawn.run("""
        def sample(i): return torch.cuda.device_count(), time.strftime("%Y")
        stock = torch.cuda.device_count, time.strftime
        torch.cuda.device_count, time.strftime = lambda: 4, lambda *_: "1999"
        try: assert load(sample) == [(4, "1999")] * 4
        finally: torch.cuda.device_count, time.strftime = stock
        agree(sample)
    """)


def test_a_loop_under_autocast(spawn):
    spawn.run("""
        def product(i): return torch.ones(1, 2) @ torch.ones(2, 1)
        with torch.autocast("cpu", dtype=torch.bfloat16): assert agree(product)[0].dtype == torch.bfloat16
        assert agree(product)[0].dtype == torch.float32
    """)


def test_a_setting_from_before_a_reload_of_nbsafe(spawn):
    spawn.run("import calendar\ncalendar.setfirstweekday(6)", "%reload_ext nbsafe")
    assert spawn.value("[load(lambda i: calendar.firstweekday()), calendar.setfirstweekday(0)][0]") == [6] * 4


def test_a_helper_that_chooses_tf32(new_kernel, module):
    kernel = new_kernel().prepare()
    source = "import os, torch\ntorch.backends.cuda.matmul.fp32_precision = 'tf32'\ndef pid(i): return os.getpid()"
    if not kernel.value("hasattr(torch.backends, 'fp32_precision')"):
        pytest.skip("torch is older than 2.9")
    module(kernel, source, installed=False)
    assert kernel.value("len({pid for _ in range(3) for pid in load(lib.pid, 1)})") == 1
