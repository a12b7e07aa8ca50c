"""What a snapshot sees of the changes to a module, without a kernel."""

import gc
import importlib
import sys
import textwrap
import weakref

import pytest

from nbsafe.state import choosing, library_code, switches
from nbsafe.state.snapshot import Snapshot


@pytest.fixture
def watched(tmp_path, monkeypatch):
    def import_and_watch(source):
        (tmp_path / "watched_library.py").write_text(textwrap.dedent(source))
        monkeypatch.syspath_prepend(tmp_path)
        module, snapshot = importlib.import_module("watched_library"), Snapshot("watched_library", {})
        snapshot.add_modules(["watched_library"])
        return module, snapshot

    yield import_and_watch
    del sys.modules["watched_library"]


def places(snapshot):
    return [str(change.place).removeprefix("watched_library.") for change in snapshot.changes()]


@pytest.mark.parametrize(
    ("source", "edit", "place"),
    [
        ("size = 1", "size = 1.0", "size"),
        ("a = None", "b = a; del a", "a b"),
        ("table = {i: {'size': 1} for i in range(1000)}", "table[700]['size'] = 2", "table[700]['size']"),
        ("cfg = eval('[' * 12 + '0' + ']' * 12)", "cfg" + "[0]" * 12 + " = 1", "cfg" + "[0]" * 11),
        ("first, second = [1], []", "second.append(first.pop())", "first second"),
        ("class Slotted: __slots__ = 'x',\none = Slotted(); one.x = 1", "one.x = 2", "one.x"),
        ("class Trap:\n def __eq__(self, other): raise SystemExit\nheld = Trap()", "held = Trap()", "held"),
    ],
)
def test_a_change_is_seen_at_its_place(watched, source, edit, place):
    module, snapshot = watched(source)
    assert places(snapshot) == []
    exec(edit, vars(module))
    assert places(snapshot) == places(snapshot) == place.split()


def test_a_change_that_is_taken_back_or_accepted_is_none(watched):
    module, snapshot = watched("size, table = 1000, {}")
    module.size, module.table["new"] = 2000, {"on": False}
    assert places(snapshot) == ["size", "table['new']"]
    module.size -= 1000
    snapshot.accept(snapshot.changes())
    module.table["new"]["on"] = True
    assert places(snapshot) == ["table['new']['on']"]


def test_what_came_after_the_import_is_not_kept(watched):
    module, snapshot = watched("class Model: pass\nloaded = []")
    module.loaded.append(module.Model())
    alive = weakref.ref(module.loaded[0])
    assert len(list(choosing.chosen(snapshot.changes(), is_used=True, gives_all=True))) == 1
    module.loaded.clear()
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    ("setting_up", "reader", "is_set_up"),
    [
        ("print()", "pass", True),
        ("print()", "return _on", True),
        ("pass", "pass", False),
        ("print()", "return 1 if _on else 2", False),
    ],
)
def test_a_switch_is_told_from_lazy_set_up(watched, setting_up, reader, is_set_up):
    module, snapshot = watched(f"""
        _on = False
        def turn_on():
            global _on
            if not _on: _on = True; {setting_up}
        def use(): turn_on()
        def read(): {reader}
    """)
    module.turn_on()
    assert [library_code.is_set_on_first_use(change) for change in snapshot.changes()] == [is_set_up]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows the mask")
def test_the_umask_is_read_without_being_set(watched, monkeypatch):
    os = watched("import os")[0].os
    mask = os.umask(0o027)
    try:
        with monkeypatch.context() as patched:
            patched.delattr(os, "umask")
            assert switches.SWITCHES["umask"].value() == 0o027
    finally:
        os.umask(mask)
