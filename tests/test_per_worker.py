"""`nbsafe.per_worker`, and findings whose fix works when it is pasted."""

import re
import textwrap

import pytest

pytestmark = pytest.mark.core
NATIVE = """
    import ctypes, os
    class Slide:
        def __init__(self, size, scale=1):
            self._handle, self.size, self.scale, self.opener = ctypes.c_void_p(1), size, scale, os.getpid()
        def __len__(self): return self.size
        def __getitem__(self, i): return range(self.size)[i] * self.scale
        def __call__(self, i): return -i
        def __enter__(self): return "entered"
        def __exit__(self, *error): pass
"""


def test_each_process_makes_its_own_once_and_it_behaves_like_the_object(nb, module):
    module(nb, NATIVE, installed=True)
    shown = nb.run("""
        MADE = []
        def make(size, scale): MADE.append(os.getpid()); return lib.Slide(size, scale)
        slide = nbsafe.per_worker(make, 3, scale=2)
        assert MADE == []
        slide.label = "tumour"
        def sample(i):
            with slide as entered:
                return slide[1], slide(i), len(slide), list(slide), entered, slide.label, slide.opener == os.getpid(), MADE.count(os.getpid())
        samples = agree(sample)
    """)
    assert (shown, nb.value("samples[3]")) == ("", (2, -3, 3, [0, 2, 4], "entered", "tumour", True, 1))


@pytest.mark.parametrize("error", ["FileNotFoundError", "AttributeError"])
def test_a_factorys_error_names_it_and_its_line(nb, error):
    nb.run(f"def connect(): raise {error}('no server')\nclient = nbsafe.per_worker(connect)")
    shown = nb.execute("load(lambda i: getattr(client, 'rows', None))").text
    assert "connect, which nbsafe.per_worker was given in cell 1, line 2" in shown


def test_the_object_itself_is_no_factory(spawn):
    assert "what makes the object" in spawn.fails("nbsafe.per_worker([1])")


ITEM = "\n    def __len__(self): return 3\n    def __getitem__(self, i): return "
CANNOT_CROSS = {
    "attribute": f"class Data(Dataset):\n    def __init__(self, n):\n        self.slide = lib.Slide(n, scale=2){ITEM}self.slide[i]\ndataset = Data(3)",
    "global": "slide = lib.Slide(3)\ndef sample(i): return slide[i]\ndataset = Each(sample, 3)",
    "argument": f"class Data(Dataset):\n    def __init__(self, slide): self.slide = slide{ITEM}self.slide[i]\nscan = lib.Slide(3)\ndataset = Data(scan)",
    "list": f"class Data(Dataset):\n    def __init__(self):\n        self.slides = [lib.Slide(int(n)) for n in '345']{ITEM}len(self.slides[i])\ndataset = Data()",
    "executor": "import concurrent.futures\nthreads = concurrent.futures.ThreadPoolExecutor(1)\ndef sample(i): return threads.submit(abs, i).result()\ndataset = Each(sample, 3)",
}


@pytest.mark.parametrize("case", CANNOT_CROSS)
def test_the_printed_line_works_when_pasted(spawn, module, case):
    module(spawn, NATIVE, installed=True)
    spawn.run(CANNOT_CROSS[case])
    (finding,) = spawn.value("[(f.path, f.fix) for f in nbsafe.check(dataset) if f.severity == 'error']")[:1]
    error = spawn.fails("load(dataset)")
    assert "c_void_p" not in error
    assert "_handle" not in finding[0]
    number, line = re.search(r"line (\d+) to `(.*)`", finding[1]).groups()
    assert line in error
    lines = CANNOT_CROSS[case].split("\n")
    lines[int(number) - 1] = textwrap.indent(line, re.match(" *", lines[int(number) - 1])[0])
    assert spawn.run("\n".join(lines), "agree(dataset); None") == ""


def test_a_handle_that_is_opened_on_first_use_may_have_been_looked_at(spawn, module):
    module(spawn, NATIVE, installed=True)
    shown = spawn.run("""
        class Lazy(Each):
            slide = None
            def __getitem__(self, i):
                if self.slide is None:
                    self.slide = lib.Slide(4)
                return self.slide.opener == os.getpid()
        dataset = Lazy(abs)
        dataset[0]
        assert load(dataset) == [True] * 4
    """)
    assert shown == ""


def test_the_advice_keeps_what_later_statements_did_to_the_object(spawn):
    spawn.run("class Holder:\n    def __getstate__(self): raise TypeError('no')")
    spawn.run("holder = Holder()", "holder.scale = 2")
    assert "also does what workers need of `holder.scale = 2`" in spawn.fails("load(lambda i: holder.scale)")
