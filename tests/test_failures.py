"""What goes wrong or is printed in a worker reaches the cell."""

import re
import sys

import pytest

pytestmark = pytest.mark.core
POSIX = pytest.mark.skipif(sys.platform == "win32", reason="signals")


def portable(message):
    """Without what differs between versions of Python: the marks under a line, and frames in its library."""
    message = re.sub(r"(pid(\(s\))?) \d+", r"\1 N", message)
    return re.sub(r'(?m)^ *[~^]+\n|^  File ".*\n(    .*\n)+', "", message + "\n").strip()


@pytest.mark.parametrize("heading", ["# plain", "%%worker_safe"])
def test_a_traceback_has_source_cell_line_and_sample(nb, snapshot, heading):
    nb.run("LABELS = {0: 'cat'}", f"""
        {heading}
        def look_up(i): return LABELS[i // 6]
        class Pets(Dataset):
            def __len__(self): return 8
            def __getitem__(self, i):
                return look_up(i)
    """)  # fmt: skip
    result = nb.execute("list(DataLoader(Pets(), 4, num_workers=2))")
    assert result.error == snapshot
    assert re.findall(r"(?m)^-+> (\d+) +(.*)", result.text)[1:] == [
        ("6", "return look_up(i)"),
        ("2", "def look_up(i): return LABELS[i // 6]"),
    ]


@pytest.mark.parametrize(
    ("raising", "check"),
    [
        ("raise Damaged('a.png', 7)", "type(error) is Damaged and error.code == 7 and 'a.png' in str(error)"),
        (
            "raise Shown(7)",
            "type(error) is Shown and str(error) == 'code 7' and 'sample 0' in error.__notes__[0]",
        ),
        (
            "open('missing.png')",
            "type(error) is FileNotFoundError and error.errno == 2 and 'missing.png' in str(error)",
        ),
        (
            "b'\\xff'.decode()",
            "type(error) is UnicodeDecodeError and error.start == 0 and 'sample 0' in error.__notes__[0]",
        ),
        ("__import__('json').loads('{')", "type(error).__name__ == 'JSONDecodeError' and error.pos == 1"),
        ("raise Damaged('a.png', (i for i in ''))", "type(error) is Damaged"),
    ],
)
def test_an_exception_keeps_its_type(nb, raising, check):
    nb.run(f"""
        class Damaged(Exception):
            def __init__(self, path, code): super().__init__(path); self.code = code
        class Shown(Exception):
            def __init__(self, code): self.code = code
            def __str__(self): return f"code {{self.code}}"
        def sample(i): {raising}
        try: load(sample)
        except Exception as caught: error = caught
        assert {check}, repr(error)
    """)


def test_iteration_can_go_on_after_a_bad_sample(nb):
    nb.run("batches = iter(DataLoader(Each(lambda i: 1 // (i - 1)), None, num_workers=2)); next(batches)")
    assert nb.fails("next(batches)").startswith("ZeroDivisionError")
    assert nb.value("list(batches)") == [1, 0]


def test_one_error_lists_every_cause(spawn, snapshot):
    spawn.run("""
        import threading
        class Secret:
            def __reduce__(self): raise TypeError("keys stay here")
        worker = threading.Thread()
        class Stuck(Each):
            def __init__(self):
                super().__init__(lambda i: worker.name)
                self.parts = {"rows": (i for i in range(3)), "log": open("log.txt", "w")}
                self.key = Secret()
        train_loader = DataLoader(Stuck(), num_workers=2)
    """)
    assert spawn.fails("list(train_loader)") == snapshot


def test_a_failure_to_load(spawn, snapshot):
    spawn.run("class Fragile(Each):\n    def __setstate__(self, state): raise OSError('the licence server is down')")
    assert portable(spawn.fails("load(Fragile(bytes(5_000_000).count))")) == snapshot


@pytest.mark.parametrize("sample", ["{'frames': [(k for k in range(i))]}", "torch.ones(1, requires_grad=True) * i"])
def test_a_batch_that_cannot_return(spawn, snapshot, sample):
    assert re.sub(r"Cowardly.*", "...", spawn.fails(f"load(lambda i: {sample})")) == snapshot


@POSIX
@pytest.mark.parametrize(
    "ending",
    ["ctypes.string_at(0)", "os.kill(os.getpid(), 9)", "os.kill(os.getpid(), 15)", "os._exit(3)", "sys.exit()"],
)
def test_a_death_is_explained(nb, snapshot, ending):
    nb.run(f"import ctypes\ndef decode(): {ending}\ndef sample(i): return decode() if i == 1 else i")
    assert portable(nb.fails("load(sample)")) == snapshot


@pytest.mark.parametrize("persistent", [False, True])
def test_prints_and_warnings_reach_the_cell_in_whole_lines_before_the_loop_ends(nb, persistent):
    nb.run(f"""
        import warnings
        def sample(i):
            print("loading", end=" ", flush=True); time.sleep(0.01); print(i, "é笔")
            os.write(2, b"from C\\n")
            warnings.warn("odd sample", RuntimeWarning)
        loader = DataLoader(Each(sample), None, num_workers=2, persistent_workers={persistent})
    """)
    for epoch in range(2):
        before, after = nb.run("list(loader); sys.stderr.flush(); print('end of the loop')").split("end of the loop")
        assert sorted(re.findall(r"(?m)^loading.*", before)) == [f"loading {i} é笔" for i in range(4)]
        # A forked worker writes to the kernel's own descriptor, as it does without nbsafe.
        assert (before.count("from C"), after.strip()) == (0 if nb.method == "fork" else 4, "")
        assert epoch or before.count("RuntimeWarning: odd sample") == (2 if nb.method == "fork" else 1)


def test_a_flood_is_cut_off_with_a_count(nb, snapshot):
    nb.run("%config NbSafe.max_output_lines = 3", "def flood(i): print('again\\n' * 50_000, end='')")
    assert nb.run("load(flood);") == snapshot


def test_a_forked_worker_says_nothing_about_the_kernels_iterators(fork):
    assert fork.run("""
        import gc
        def collect(i): return gc.collect() and 0
        gc.disable()
        cycle = [iter(DataLoader(range(9), num_workers=1))]
        cycle.append(cycle)
        del cycle
        load(collect)
        gc.enable(); gc.collect();
    """) == ""  # fmt: skip
