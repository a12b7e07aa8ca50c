"""A worker gets a copy of the user's modules, and runs one only for an object that cannot be copied."""

import itertools
import textwrap

import pytest

pytestmark = pytest.mark.core

_numbers = itertools.count()
# Counts how often the top level has run.
HARM = 'with open("runs", "a") as runs: runs.write("x")\n'


@pytest.fixture
def project(spawn):
    """Writes modules by their paths. `N` in a path or a text stands for a name that no other test has."""

    def write(files):
        name = f"own{next(_numbers)}"
        for path, text in files.items():
            file = spawn.folder / path.replace("N", name)
            file.parent.mkdir(exist_ok=True, parents=True)
            file.write_text(textwrap.dedent(text).replace("<N>", name).replace("<harm>\n", HARM))
        spawn.run(f"sys.path.append({str(spawn.folder)!r}); __import__('importlib').invalidate_caches()")
        return name

    yield write
    spawn.run("for name in [name for name in sys.modules if name.startswith('own')]: del sys.modules[name]")


def runs(kernel):
    return len((kernel.folder / "runs").read_text())


def test_a_module_that_writes_goes_by_value(spawn, project):
    name = project(
        {
            "N.py": """
                import dataclasses, enum, functools, random, typing, xml.dom.minidom
                <harm>
                T, NOTHING, DRAWN, calls = typing.TypeVar("T"), object(), random.random(), 0
                class Split(enum.Enum):
                    TRAIN = 1
                @dataclasses.dataclass(frozen=True)
                class Row(typing.Generic[T]):
                    split: Split = Split.TRAIN
                class Only:
                    one = None
                    def __new__(cls):
                        cls.one = cls.one or super().__new__(cls)
                        return cls.one
                ROWS, only = {Row(): 1}, Only()
                def count():
                    global calls
                    calls += 1
                @functools.cache
                def tag(): return xml.dom.minidom.parseString("<a/>").firstChild.tagName
                def item(i, missing=NOTHING):
                    before = calls
                    count()
                    return calls - before, missing is NOTHING, DRAWN, ROWS[Row()], Only() is only, tag(), Row()
            """
        }
    )
    spawn.run(f"import {name} as lib", "agree(lib.item); assert load(lib.item)[0][-1] == lib.Row()")
    spawn.run("lib.DRAWN = 2", "assert agree(lambda i: lib.item(i)[2]) == [2] * 4")
    assert runs(spawn) == 1


def test_other_modules_and_later_imports_get_the_copy(spawn, project):
    name = project(
        {
            "N_config.py": "<harm>\nSIZES = [1]\ndef size(): return SIZES[0]",
            "N.py": """
                import zlib
                from <N>_config import SIZES, size
                PACKER, FIRST = zlib.compressobj(), size()
                def item(i):
                    import <N>_config as late
                    return size(), late.SIZES is SIZES, len(PACKER.copy().flush())
            """,
        }
    )
    spawn.run(f"import {name} as lib", "lib.SIZES[0] = 5")
    assert spawn.value("agree(lib.item)") == [(5, True, 8)] * 4
    assert runs(spawn) == 1


def test_a_package_around_a_part_that_writes(spawn, project):
    name = project(
        {
            "N/__init__.py": "from .store import item",
            "N/sizes.py": "def double(i): return 2 * i",
            "N/store.py": "from .sizes import double\n<harm>\ndef item(i): return double(i)",
        }
    )
    spawn.run(f"import {name} as lib")
    assert spawn.value("agree(lambda i: lib.item(i) + lib.store.item(i) + lib.sizes.double(i))") == [0, 6, 12, 18]
    assert runs(spawn) == 1


def test_a_branch_that_the_kernel_did_not_take(spawn, project):
    text = "import os, shutil\nif os.path.exists('run'): shutil.rmtree('run')\ndef item(i): return i"
    spawn.run(f"import {project({'N.py': text})} as lib", "os.mkdir('run')", "agree(lib.item)")
    assert (spawn.folder / "run").exists()


def test_what_can_neither_be_made_again_nor_cross_is_refused_only_if_it_is_used(spawn, project):
    name = project(
        {"N.py": "import zlib\n<harm>\nPACKER = zlib.compressobj()\ndef pack(i): PACKER.copy()\ndef item(i): return i"}
    )
    assert spawn.run(f"import {name} as lib", "agree(lib.item);") == ""
    for error in spawn.fails("load(lib.pack)"), spawn.run("print(nbsafe.check(Each(lib.pack)))"):
        assert f"{name}.PACKER" in error
        assert f"{name}.py, line 2" in " ".join(error.split())
    assert runs(spawn) == 1


@pytest.mark.parametrize("top", ["<harm>", ""], ids=["harmful", "harmless"])
def test_a_module_that_only_patched_a_library_is_not_imported(spawn, project, top):
    text = f"import os, torch\n{top}\nprint('imported')\nSTEP = 2\ntorch.Tensor.stepped = lambda self: int(self) + STEP"
    spawn.run(f"import {project({'N.py': text})}")
    try:
        assert "imported" not in spawn.run("assert load(lambda i: torch.tensor(i).stepped()) == [2, 3, 4, 5]")
    finally:
        spawn.run("del torch.Tensor.stepped")


def test_a_pool_does_not_run_it_either(spawn, project):
    spawn.run(f"import multiprocessing, {project({'N.py': '<harm>' + chr(10) + 'def item(i): return -i'})} as lib")
    spawn.run("with multiprocessing.Pool(1) as pool: assert pool.map(lib.item, range(2)) == [0, -1]")
    assert runs(spawn) == 1


SCRIPT = """
    import multiprocessing, sys, typing
    from torch.utils.data import DataLoader

    POWER, stream, offset = 2, (i for i in range(3)), None
    class Pair(typing.NamedTuple):
        value: int
    class Squares:
        def __len__(self): return 4
        def __getitem__(self, i): return Pair(sys.modules[__name__].power(i) if IS_RUNNING else power(i))
        def preview(self): return next(stream)
    def power(i): return i**POWER
    def begin():
        global offset
        offset = 10
    def shifted(i): return i + offset

    if __name__ == "__main__":
        IS_RUNNING = True
        print("sum", sum(pair.value for pair in DataLoader(Squares(), None, num_workers=2)))
        with multiprocessing.Pool(1, begin) as pool:
            print("shifted", pool.map(shifted, range(2)))
        IS_RUNNING = False
"""


def test_a_script_that_is_run_and_what_it_leaves(nb):
    (nb.folder / "train.py").write_text(textwrap.dedent(SCRIPT))
    assert nb.run("%run train.py").split("\n") == ["sum 14", "shifted [10, 11]", ""]
    # The script's functions keep its globals, whatever the notebook does with its copies of them.
    assert nb.value("[pair.value for pair in agree(Squares())]") == [0, 1, 4, 9]
    nb.run("POWER = 3", "assert agree(lambda i: (power(i), POWER))[2] == (4, 3)")


def test_a_harmful_module_that_takes_anothers_place_in_the_count(spawn, module):
    module(spawn, "def item(i): return i", installed=False)
    (spawn.folder / "logs.py").write_text("with open('log', 'a') as log: log.write('x')\ndef item(i): return i")
    spawn.run("""
        __import__("importlib").invalidate_caches()
        load(lib.item), load(lib.item)
        del sys.modules[lib.__name__]
        import logs
        rows = load(logs.item)
    """)
    assert spawn.value("(rows, open('log').read())") == ([0, 1, 2, 3], "x")


@pytest.fixture
def counted(spawn, module):
    """A statement that counts the runs of a top level, and that no reading of its text could find out."""
    library = module(spawn, f"def begin():\n    {HARM}", installed=True).stem
    return f"import {library}\n{library}.begin()\n"


def test_no_size_and_no_wording_lets_a_top_level_run_again(spawn, project, counted):
    parts = {f"N/part{number}.py": "" for number in range(60)}
    spawn.run(f"import {project(parts | {'N/__init__.py': counted + 'def item(i): return 3'})} as lib")
    assert spawn.run("for epoch in range(2): agree(lib.item)") == ""
    assert runs(spawn) == 1


def test_a_module_that_code_names_only_as_it_runs(spawn, project, counted):
    name = project({"N.py": counted + "class Record: size = 5"})
    spawn.run(f"import pickle, {name}\nstored = pickle.dumps({name}.Record())\ndel {name}")
    assert spawn.value(f"load(lambda i: __import__({name[::-1]!r}[::-1]).Record.size)") == [5] * 4
    assert spawn.value("load(lambda i: pickle.loads(stored).size)") == [5] * 4
    spawn.run("unpack = pickle.loads\ndel pickle")
    assert "import_modules" in spawn.fails("load(lambda i: unpack(stored).size)")
    assert runs(spawn) == 1


NATIVE = """
    import zlib
    print("top level")
    STATE = {"packer": zlib.compressobj(), "scale": 1}
    class Rows:
        packer, offset = zlib.compressobj(), 0
        def __call__(self, i): return len(STATE["packer"].copy().flush() + self.packer.copy().flush()) * STATE["scale"] + self.offset
    PACKER = zlib.compressobj()
    def size(i): return len(PACKER.copy().flush())
"""


def test_only_what_cannot_be_copied_comes_from_a_new_run(spawn, project):
    spawn.run(f"import {project({'N.py': NATIVE})} as lib", "lib.STATE['scale'], lib.Rows.offset = 10, 3")
    shown = spawn.run("for epoch in range(2): assert agree(lib.Rows()) == [163] * 4")
    assert shown.count("each worker runs the top level") == len(shown.splitlines()) == 1


def test_an_object_that_the_notebook_replaced_is_not_made_again(spawn, project):
    spawn.run(f"import zlib, {project({'N.py': NATIVE})} as lib", "lib.PACKER = zlib.compressobj(0)")
    assert "PACKER" in spawn.fails("load(lib.size)")


def test_a_listed_module_is_imported_and_the_cell_says_so(spawn, project, counted):
    name = project({"N.py": counted + "SIZE = 1\ndef item(i): return SIZE"})
    spawn.run(f"import {name} as lib", "agree(lib.item); lib.SIZE = 2", f"%config NbSafe.import_modules = ['{name}']")
    shown = spawn.run("for epoch in range(2): assert load(lib.item, 1) == [2] * 4")
    assert shown.count(f"workers import {name}") == 1
    assert runs(spawn) > 1


def test_a_module_that_a_library_imports_is_a_library(spawn, project, module):
    name = project({"N.py": "class Base: size = 4"})
    module(
        spawn, f"import {name}\nclass Rows({name}.Base):\n    def __call__(self, i): return self.size", installed=True
    )
    try:
        assert "a library needs it" in spawn.run("assert agree(lib.Rows()) == [4] * 4")
    finally:
        spawn.run("nbsafe.base.modules.needed_by_libraries.clear()", "%nbsafe stop")


def test_a_call_into_compiled_code_at_the_top_level_is_told(spawn, project):
    pytest.importorskip("h5py")
    name = project(
        {"N.py": "import h5py\nh5py._errors.unsilence_errors()\nh5py._errors.silence_errors()\ndef item(i): return i"}
    )
    shown = spawn.run(f"import {name} as lib", "rows = load(lib.item)")
    assert f"{name}.py, line 2" in shown and f"NbSafe.import_modules = ['{name}']" in shown


def test_unusual_modules(spawn, project):
    text = """
        import sys, types
        from dataclasses import MISSING
        class Proxy:
            __name__ = property(lambda self: "inner")
            __class__ = property(lambda self: int)
        class Module(types.ModuleType):
            def __call__(self): return 7
        sys.modules[__name__].__class__ = Module
        def __getattr__(name): return name.upper() if name == "lazy" else object.__getattribute__(0, name)
        def item(i, default=MISSING):
            import dataclasses
            return Proxy().__name__, isinstance(Proxy(), int), default is dataclasses.MISSING
    """
    spawn.run(f"import {project({'N.py': text})} as lib")
    assert spawn.value("agree(lambda i: (*lib.item(i), lib(), lib.lazy))[0]") == ("inner", True, True, 7, "LAZY")


def test_a_hash_and_a_sets_order_in_a_module_are_told(spawn, project):
    name = project({"N.py": "WORDS = ['a', 'b', 'c']\ndef item(i): return hash('a'), list(set(WORDS)).index('a')"})
    shown = spawn.run(f"import {name} as lib", "rows = load(lib.item)")
    assert "hash()" in shown and "set(WORDS)" in shown and shown.count(f"{name}.py, line 2") == 2


def test_a_module_that_only_workers_import_is_told(spawn):
    (spawn.folder / "imported_late.py").write_text("VALUE = 3")
    cell = "def sample(i):\n    import imported_late\n    return imported_late.VALUE\nassert load(sample) == [3] * 4"
    assert "each worker runs the top level of imported_late" in spawn.run(cell)


def test_two_modules_of_one_name(spawn, project):
    name = project({"a/N.py": "K = 1\ndef f(i): return i + K", "b/N.py": "K = 50\ndef f(i): return i * K"})
    for folder in "ab":
        spawn.run(
            f"sys.modules.pop({name!r}, 0); sys.path.insert(0, os.path.abspath({folder!r})); import {name} as {folder}"
        )
    assert spawn.value("agree(lambda i: (a.f(i), b.f(i), a.__file__))")[2][:2] == (3, 100)


def test_the_files_of_a_copied_package(spawn, project):
    name = project({"N/__init__.py": "", "N/words.txt": "cat"})
    spawn.run(f"import importlib.resources, {name} as package")
    assert spawn.value("agree(lambda i: (importlib.resources.files(package) / 'words.txt').read_text())") == ["cat"] * 4


REPLACES_ITSELF = """
    import random, sys, types
    <harm>
    STEP, generator = 3, random.Random(0)
    class Settings({base}):
        size = 1
        def scaled(self, i): return self.size * i + STEP
        def draw(self): return generator.random()
    sys.modules[__name__] = Settings({arguments})
"""


@pytest.mark.parametrize(("base", "arguments"), [("object", ""), ("types.ModuleType", "__name__")])
@pytest.mark.parametrize(("path", "module"), [("N.py", "{}"), ("N/settings.py", "{}.settings")])
def test_a_module_that_puts_an_object_in_its_own_place(spawn, project, path, module, base, arguments):
    files = {path: REPLACES_ITSELF.format(base=base, arguments=arguments)}
    module = module.format(project(files | ({"N/__init__.py": ""} if "/" in path else {})))
    spawn.run(f"""
        import {module}
        {module}.size = 5
        def sample(i):
            import {module}
            return {module}.scaled(i), {module}.draw()
    """)
    scaled, draws = zip(*spawn.value("load(sample)"), strict=True)
    assert scaled == (3, 8, 13, 18)
    assert draws[2] != draws[3]
    assert runs(spawn) == 1


def test_such_a_module_is_not_run_again_if_its_object_cannot_be_sent(spawn, project):
    name = project({"N.py": REPLACES_ITSELF.format(base="object", arguments="")})
    spawn.run(f"__import__({name!r}).rows = (row for row in 'ab')")
    assert "NbSafe.import_modules" in spawn.fails(f"load(lambda i: __import__({name!r}).scaled(i))")
    assert runs(spawn) == 1


def test_such_a_module_reaches_a_pool_and_a_marked_cell(spawn, project):
    name = project({"N.py": REPLACES_ITSELF.format(base="object", arguments="")})
    spawn.run(f"%%worker_safe\nfrom {name} import size\ndef sample(i): return size * i")
    spawn.run(f"""
        import multiprocessing
        def task(i): return __import__({name!r}).scaled(i)
        with multiprocessing.Pool(1) as pool: results = pool.map_async(task, [1, 2]).get(60)
    """)
    assert spawn.value("agree(sample), results") == ([0, 1, 2, 3], [4, 5])
    assert runs(spawn) == 1


def test_such_a_module_keeps_its_version_and_the_globals_that_it_looks_up(spawn, project):
    text = """
        import sys, types
        STEP = 3
        class Lazy(types.ModuleType):
            def __getattr__(self, name): return globals().get(name) or super().__getattribute__(name)
        sys.modules[__name__] = Lazy(__name__)
        sys.modules[__name__].__version__ = "1"
    """
    spawn.run(f"import {project({'N.py': text})} as lib")
    assert spawn.value("agree(lambda i: (lib.STEP, lib.__version__))") == [(3, "1")] * 4


def test_a_module_that_a_cell_made_from_its_file_has_one_set_of_globals(spawn, project):
    name = project({"N.py": "K = 1\ndef f(i): return K + i"})
    spawn.run(f"""
        import pathlib, types
        lib = sys.modules[{name!r}] = types.ModuleType({name!r})
        lib.__file__ = os.path.abspath("{name}.py")
        exec(pathlib.Path(lib.__file__).read_text(), vars(lib))
        def sample(i):
            lib.K = 10 + i
            return lib.f(i)
    """)
    assert spawn.value("agree(sample)") == [10, 12, 14, 16]


def test_a_module_that_stands_for_a_library(spawn, project):
    name = project({"N.py": "import json, sys\n<harm>\nsys.modules[__name__] = json"})
    spawn.run(f"import {name}")
    assert spawn.value(f"agree(lambda i: __import__({name!r}).dumps(i))") == list("0123")
    assert runs(spawn) == 1


def test_a_listed_module_that_replaces_itself_is_told_to_lack_the_notebooks_changes(spawn, project):
    name = project({"N.py": REPLACES_ITSELF.format(base="object", arguments="")})
    spawn.run(f"%config NbSafe.import_modules = [{name!r}]\nimport {name}")
    try:
        shown = spawn.run(f"assert load(lambda i: __import__({name!r}).scaled(i)) == [3, 4, 5, 6]")
    finally:
        spawn.run("%config NbSafe.import_modules = []")
    assert f"What the notebook has changed in {name} since then does not reach workers" in shown
