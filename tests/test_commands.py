"""`%nbsafe`."""

import re

import pytest
from harness import DEADLINE


def unhashed(text):
    return re.sub(r"[0-9a-f]{16}", "0" * 16, text).replace("\\", "/")


def test_the_overview(spawn, snapshot):
    spawn.run(
        "%nbsafe stop",
        "%config NbSafe.reuse_workers = False",
        "SIZE = 2",
        "%%worker_safe\ndef size(i): return SIZE",
        "SIZE = 3",
    )
    spawn.run("train = DataLoader(Each(lambda i: i), num_workers=2)\nothers = {'valid': DataLoader([])}")
    assert unhashed(spawn.run("%nbsafe")) == snapshot
    assert spawn.run("%nbsafe check") == snapshot(name="check")


def test_a_result_is_shown_once_wherever_the_magic_stands(spawn):
    spawn.run("loaders = {'train': DataLoader(range(2), num_workers=1), 'valid': DataLoader(range(2), num_workers=1)}")
    cell = "%nbsafe check loaders['train']\nkept = %nbsafe check loaders['train']\n%nbsafe check loaders['train']"
    assert spawn.run(cell).count("is ready for workers") == 2
    assert spawn.run("%nbsafe check loaders").count("is ready for workers") == 2


def test_clean_lists_first_and_keeps_what_is_in_use_or_edited(spawn, snapshot):
    spawn.run(
        "%%worker_safe\nclass Old: pass", "%%worker_safe\nclass Old: 'edited'", "%%worker_safe kept\nclass Named: pass"
    )
    assert unhashed(spawn.run("%nbsafe clean")) == snapshot
    assert len(list(spawn.folder.glob("__nbsafe__/*.py"))) == 2
    (edited := spawn.folder / "__nbsafe__" / "from__main__0123456789abcdef.py").write_text("mine = 1")
    assert "edited by hand" in spawn.run("%nbsafe clean --yes")
    left = {path.read_text() for path in spawn.folder.glob("__nbsafe__/*.py") if path != edited}
    assert [("edited'" in text) for text in left] == [True]
    assert edited.exists()
    assert (spawn.folder / "kept.py").exists()


@pytest.mark.parametrize(
    "line", ["chek", "stop now", "tune", "check missing", "compare x --batches many", "clean --all"]
)
def test_a_bad_command(spawn, snapshot, line):
    assert spawn.fails(f"%nbsafe {line}") == snapshot


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("%nbsafe c", {"check", "clean", "compare"}), ("%nbsafe tune tr", {"train"}), ("%nbsafe comp", {"compare"})],
)
def test_completion(spawn, typed, offered):
    spawn.run("train = DataLoader([]); trap = 1")
    assert set(spawn.client.complete(typed, reply=True, timeout=DEADLINE)["content"]["matches"]) == offered


def test_help(spawn):
    reply = spawn.client.execute("%nbsafe?", reply=True, timeout=DEADLINE)
    assert "%nbsafe tune LOADER" in reply["content"]["payload"][0]["data"]["text/plain"]


def test_users_text_stays_text_in_html(spawn):
    spawn.run(
        "dataset = Each(abs)\ndataset.steps = {'<b>': lambda: 0}\nloaders = {'<i>': DataLoader(dataset, num_workers=1)}"
    )
    html = "".join(spawn.execute("%nbsafe check").html + spawn.execute("%nbsafe").html)
    assert "&lt;b&gt;" in html
    assert "&lt;i&gt;" in html
    assert "<i>" not in html
