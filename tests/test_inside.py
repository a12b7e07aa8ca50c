"""Errors, prompts and pictures from workers, and `scan` and `profile`."""

import re
import sys

import pytest

pytestmark = pytest.mark.core

ROWS = """
    class Rows(Dataset):
        def __init__(self): self.pixels, self.files = np.zeros(1_000_000), [f"{i}.png" for i in range(4)]
        def __len__(self): return 4
        def __getitem__(self, i):
            name, weights, lazy = ["cat", "cat", "Dog", "cat"][i], torch.ones(2), (n for n in range(3))
            try: return int(name)
            except ValueError: return {"cat": 0}[name]
"""


def test_an_error_has_the_users_frames_and_variables(nb):
    nb.run(ROWS, "split = torch.utils.data.Subset(torch.utils.data.Subset(Rows() + Rows(), [7, 6, 5]), [0, 1])")
    result = nb.execute("list(DataLoader(split, 2, num_workers=1))")
    assert result.error.endswith("on sample 1 (index 2 of its Rows, 2.png).\nTo load it: split[1]")
    assert "ValueError" in result.text and "nbsafe" not in result.text.replace("my 笔记", "")
    assert re.search(r"-> 7 +except ValueError: return", result.text)
    shown = nb.execute(
        "%debug", types=["p name, weights, lazy, self.files, self.pixels.size", "p self.pixels", "q"]
    ).text
    assert "'3.png'], 1000000)" in shown and "array([0., 0." in shown
    assert "(1000000,)" in nb.execute("%debug", types=["p self.pixels.shape", "q"]).text
    assert "('Dog', tensor([1., 1.]), <generator" in nb.execute("%debug", types=["p name, weights, lazy", "q"]).text


def test_verbose_mode_shows_the_arguments(spawn):
    spawn.run("def sample(index): return 1 / (index - 2)", "%xmode Verbose")
    shown = spawn.execute("load(sample)").text
    spawn.run("%xmode Context")
    assert "sample(index=2)" in shown


def test_of_a_samples_two_files_the_bad_one_is_named(spawn):
    spawn.run("""
        from PIL import Image
        class Pairs(Dataset):
            def __init__(self): self.images, self.masks = ["a.png"] * 3, ["gone.png", "cut.png", "b.png"]
            def __len__(self): return 3
            def __getitem__(self, i):
                image, mask = self.images[i], self.masks[i]
                return Image.open(image).convert("L").size + Image.open(mask).convert("L").size if i < 2 else None
        for name in ("a.png", "b.png", "cut.png"): Image.effect_noise((64, 64), 50).save(name)
        os.truncate("cut.png", 900)
        loader = DataLoader([0])
        found = nbsafe.scan(DataLoader(Pairs(), num_workers=1))
    """)
    assert spawn.value("[each.file for each in found.problems]") == ["gone.png", "cut.png", "a.png or b.png"]
    assert spawn.value("found.dataset") == "your_loader.dataset"


def test_a_sample_that_is_none_is_named(nb):
    # They are tuples since `torch.tensor([1, None])` corrupts the heap under Wine, also without nbsafe.
    assert "on sample 1, which is None" in nb.fails("list(DataLoader([(1,), None, (2,)], 3, num_workers=1))")


STOPS = """
    def sample(i):
        box = [i]
        if i in (1, 2):
            {stop}
        return box[0]
"""


@pytest.mark.parametrize("stop", ["breakpoint()", "import pdb; pdb.set_trace()"])
def test_workers_take_turns_at_a_prompt(nb, stop):
    # Wine cannot show whether a worker that imports pdb is busy.
    nb.run(
        STOPS.format(stop=stop), "load(abs)", f"%config NbSafe.stall_seconds = {0 if sys.platform == 'win32' else 0.5}"
    )
    shown = nb.run("rows = load(sample)", types=["p 'at', i", "!box[0] = int(np.sqrt(49))", "c", "p 'at', i", "c"])
    assert nb.value("rows") == [0, 7, 2, 3]
    assert [line for line in shown.splitlines() if line.startswith(("(", "> "))][1::2] == ["('at', 1)", "('at', 2)"]
    assert "doing nothing" not in shown


def test_a_prompt_that_nobody_can_answer_ends_the_epoch(nb):
    nb.run(STOPS.format(stop="breakpoint()"))
    assert "nobody can answer" in nb.fails("load(sample)")
    assert nb.value("load(abs)") == [0, 1, 2, 3]


def test_the_stop_button_ends_a_prompt(nb):
    nb.run(STOPS.format(stop="input('which? ')"))
    assert nb.fails("load(sample)", types=[KeyboardInterrupt]).startswith("KeyboardInterrupt")
    assert nb.value("load(abs)") == [0, 1, 2, 3]


def test_display_reaches_the_cell(nb):
    nb.run("from IPython.display import HTML\ndef sample(i): display(HTML(f'<b>{i}</b>'))")
    assert nb.execute("rows = load(Each(sample, 2), 1)").html == ["<b>0</b>", "<b>1</b>"]


FAULTY = """
    class Faulty(Dataset):
        def __init__(self): self.files, self.seen = [f"<i>{i}.jpg" for i in range(70)], 0
        def __len__(self): return 70
        def __getitem__(self, i):
            self.seen += 1
            if i in (3, 60): raise OSError(f"truncated after {i} bytes")
            if i == 40: os._exit(3)
            return None if i == 5 else torch.full((3 if i == 0 else 2,), float("inf") if i == 41 else random.random())
    import random
    faulty = Faulty()
"""


def test_scan_finds_every_bad_sample_and_changes_nothing(nb):
    nb.run(FAULTY, "loader = DataLoader(faulty, 4, shuffle=True, num_workers=2); state = torch.get_rng_state()")
    result = nb.execute("found = nbsafe.scan(loader); found")
    problems = dict(nb.value("[(p.index, p.reason) for p in found.problems]"))
    assert list(problems) == [0, 3, 5, 40, 41, 60]
    assert "shape (3,), not shape (2,)" in problems[0] and "exit code 3" in problems[40] and "infinity" in problems[41]
    assert nb.value("(faulty.seen, torch.equal(state, torch.get_rng_state()))") == (0, True)
    assert "&lt;i&gt;3.jpg" in result.html[-1]
    line = result.value.rpartition(" = ")[2]
    assert nb.value(f"{line}.indices == found.good and len(list(DataLoader({line}, 4)))") == 16


def test_scan_accepts_what_the_collate_function_pads(spawn):
    spawn.run("rows = [torch.ones(n + 1) for n in range(20)]")
    assert spawn.value("nbsafe.scan(DataLoader(rows, 4, collate_fn=torch.nn.utils.rnn.pad_sequence)).problems") == []
    assert spawn.value("nbsafe.scan(rows).problems") == []
    assert spawn.value("len(nbsafe.scan(DataLoader(rows, 4)).problems)") == 19


def test_scan_loads_samples_as_the_loader_would(spawn):
    spawn.run("""
        class Many(Dataset):
            def __len__(self): return 9
            def __getitems__(self, indices): return [1 / (i - 7) for i in indices]
        def bad(*args, **options): return [p.index for p in nbsafe.scan(DataLoader(*args, **options)).problems]
    """)
    assert spawn.value("bad(Many(), 4)") == [7]
    assert spawn.value("bad(Each(lambda ids: [1 / (i - 2) for i in ids]), None, sampler=[[0, 1], [2, 3]])") == [2]
    assert spawn.value("bad([{'name': None if i == 3 else 'x'} for i in range(9)], 4)") == [3]
    # All that the second worker sees at first is of the rarer shape.
    assert spawn.value("bad([torch.ones(1 + (16 <= i < 32)) for i in range(99)], 4, num_workers=2)") == [*range(16, 32)]
    assert "keys such as 'cat'" in spawn.fails("bad({'cat': 1}, sampler=['cat'])")


def test_scan_of_a_stream_and_an_interrupted_one(spawn):
    spawn.run("class Stream(IterableDataset):\n    def __iter__(self): return (1 / (20 - n) for n in range(30))")
    assert spawn.value("[p.index for p in nbsafe.scan(Stream()).problems]") == [20]
    spawn.run("def slow(i): return print('late') or time.sleep(60) if i == 40 else 1 / i")
    result = spawn.execute(
        "nbsafe.scan(DataLoader(Each(slow, 99), num_workers=1))", on_text=spawn.interrupt_on("late", 1)
    )
    assert result.error.startswith("KeyboardInterrupt") and "was stopped after 32 of 99" in result.text
    spawn.run("found = nbsafe.scan.results[-1]")
    assert spawn.value("([p.index for p in found.problems], found.good)") == ([0], list(range(1, 32)))


def test_profile_names_the_steps(nb):
    nb.run("""
        class Slow:
            def __init__(self): self.by_target = {"image": self.apply}
            def apply(self, x): return time.sleep(0.03) or x
            def __call__(self, x): return self.by_target["image"](x)
        def morph_open(x): return x
        class Piped(Dataset):
            def __init__(self): self.steps = [morph_open, Slow()]
            def __len__(self): return 6
            def __getitem__(self, i):
                time.sleep(0.01)
                return [step(i) for step in self.steps]
        steps = nbsafe.profile(DataLoader(Piped(), 2)).steps
    """)
    assert nb.value("[step.name for step in steps]") == ["reading", "morph_open", "Slow", "collation"]
    assert nb.value("max(steps, key=lambda step: step.share).name") == "Slow"
    assert nb.value("round(sum(step.share for step in steps), 6)") == 1


def test_the_overview_shows_the_share_of_waiting(spawn):
    spawn.run("slow, quick = DataLoader(Each(lambda i: time.sleep(0.1) or i)), DataLoader(Each(abs))")
    spawn.run("list(slow)\nfor batch in quick: time.sleep(0.1)\nnext(iter(quick))")
    lines = spawn.run("%nbsafe").splitlines()
    slow, quick = (int(line.partition("%")[0].split()[-1]) for line in lines if line.split()[0] in ("slow", "quick"))
    assert quick < 50 < slow


@pytest.mark.parametrize(
    "line", ["scan 3", "profile loader --seconds 0", "tune loader --workers x", "compare loader.no"]
)
def test_a_mistaken_argument_gets_one_line(spawn, line):
    spawn.run("loader = DataLoader([1])")
    result = spawn.execute(f"%nbsafe {line}")
    assert result.error.startswith("UsageError") and "Traceback" not in result.text


@pytest.mark.parametrize("tool", ["scan", "profile", "compare", "tune"])
@pytest.mark.parametrize("option", ["sampler=once", "batch_sampler=([i] for i in once)"])
def test_a_tool_does_not_use_up_a_sampler_that_is_a_generator(spawn, tool, option):
    spawn.run(f"once = (i for i in range(4)); loader = DataLoader(Each(abs), {option})")
    assert "list(...)" in spawn.fails(f"nbsafe.{tool}(loader)")
    assert spawn.value("list(once)") == [0, 1, 2, 3]


@pytest.mark.parametrize("call", ["nbsafe.tune(loader, 3)", "%nbsafe profile loader", "nbsafe.compare(loader)"])
def test_an_error_in_a_trial_shows_only_the_users_frames(spawn, call):
    spawn.run("def sample(i): return 1 / i\nloader = DataLoader(Each(sample))")
    shown = spawn.execute(call).text
    assert "return 1 / i" in shown and not re.search(r"nbsafe[\\/]", shown)


def test_scan_tries_again_gives_up_and_knows_a_source_that_is_down(spawn):
    spawn.run("%config NbSafe.stall_seconds = 1", """
        import nbsafe
        class Remote(Dataset):
            def __init__(self): self.paths = [f"{i}.wav" for i in range(20)]
            def __len__(self): return 20
            def __getitem__(self, i):
                if i == 18 and not os.path.exists("asked"): open("asked", "w").close(); raise ConnectionError("503")
                if i == 5: raise ValueError("no WAV")
                if i == 7: os.write(2, b"Premature end of file\\n")
                if i == 9: time.sleep(600)
                return i
        remote = Remote(); result = nbsafe.scan(DataLoader(remote, 4, num_workers=1))
    """)  # fmt: skip
    reasons = [
        "ValueError: no WAV",
        "loads, but its decoder printed: Premature end of file",
        "was still loading after 1 s",
    ]
    assert spawn.value("[each.reason for each in result.problems]") == reasons
    assert spawn.value("result.bad_files, [each.index for each in result.flaky]") == (["5.wav", "7.wav", "9.wav"], [18])
    shown = spawn.run("nbsafe.scan(Each(lambda i: open(f'gone/{i}.png'), 20))")
    assert "20 of 20 samples" in shown and "may be down" in shown and "Subset" not in shown


@pytest.mark.parametrize("length", [40, 1000])
def test_scans_line_works_whatever_is_imported(spawn, length):
    spawn.run(f"rows = Each(lambda i: float(i) if i % 4 else None, {length}); del torch")
    line = spawn.run("%nbsafe scan rows").strip().rpartition("\n")[2].strip()
    spawn.run("%nbsafe scan Each(abs)", line)
    assert spawn.value("[clean_rows[i] for i in range(len(clean_rows))]") == [i for i in range(length) if i % 4]


def test_quitting_a_prompt_in_a_scan_blames_no_sample(spawn):
    result = spawn.execute("import nbsafe\nnbsafe.scan(Each(lambda i: i == 2 and breakpoint()))", types=["q"])
    assert result.error.startswith("BdbQuit") and "was stopped after 0 of 4" in result.text
    assert spawn.value("nbsafe.scan.results[-1].problems") == []


def test_the_debugger_reaches_large_parts_of_the_dataset_and_a_photograph(spawn):
    spawn.fails("""
        class Files(Dataset):
            def __init__(self): self.paths, self.seen = [f"{i}.jpg" for i in range(300_000)], None
            def __len__(self): return len(self.paths)
            def __getitem__(self, i):
                self.seen, paths, image, pending = i, self.paths, torch.ones(3, 1000, 1000), (n for n in "a")
                open(paths[i])
        list(DataLoader(Files(), num_workers=1, sampler=[7]))
    """)
    spawn.run("error = sys.last_value; held = [*__import__('traceback').walk_tb(error.__traceback__)][-1][0].f_locals")
    seen = "held['self'].paths[7], held['paths'][8], len(held['self']), held['self'].seen, int(held['image'].sum())"
    assert spawn.value(seen) == ("7.jpg", "8.jpg", 300_000, 7, 3_000_000)
    assert "it cannot be copied" in spawn.value("repr(held['pending'])")
    assert spawn.value("error.filename == '7.jpg', error.errno, 'sample 7' in str(error)") == (True, 2, True)


def test_profile_takes_a_dataset_and_names_the_call_that_reads(spawn):
    spawn.run("""
        def make():
            class Blur:
                def __call__(self, x): return time.sleep(0.004) or x
            return Blur()
        class Slow(Dataset):
            def __init__(self): self.steps = [make()]
            def __len__(self): return 32
            def __getitem__(self, i): return self.steps[0](__import__("select").select([], [], [], 0.01) if os.name != "nt" else time.sleep(0.01))
        result = %nbsafe profile Slow()
    """)
    assert spawn.value("result.reading[0].name") in ("select", "sleep")
    assert 0.15 < spawn.value("{step.name: step.share for step in result.steps}['Blur']") < 0.45


def test_the_tools_find_the_latest_loader_and_keep_no_data(spawn):
    spawn.run("""
        import weakref
        first, trainer = DataLoader(range(3)), type("Trainer", (), {})()
        def fit():
            global alive
            loader = DataLoader(data := Each(abs, 9), num_workers=1); alive = weakref.ref(data); list(loader)
        trainer.loader = DataLoader(range(5))
        fit()
    """)
    assert "a loader of Each" in spawn.run("%nbsafe") and spawn.value("alive() is None")
    assert "among 5 in" in spawn.run("%nbsafe scan") and "%nbsafe scan LOADER" in spawn.run("%nbsafe help")


def test_scan_names_a_file_that_a_class_attribute_lists(spawn):
    spawn.run("""
        class Photos(Dataset):
            paths = ["a.jpg", "b.jpg"]
            def __len__(self): return 2
            def __getitem__(self, i): return [0, None][i]
    """)
    assert spawn.value("nbsafe.scan(Photos()).bad_files") == ["b.jpg"]
