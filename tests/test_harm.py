"""Which statements could do harm if an import ran them again, by their text and by what they were seen to do."""

import ast

import pytest

from nbsafe.syntax.harm import harmful_statement

pytestmark = pytest.mark.core
START = """import io, logging, os, pickle, shutil, sqlite3, subprocess, sys
from os import remove as drop
from pathlib import Path
NEVER = bool(os.environ.get("NO_SUCH_VARIABLE"))
def fetch(path, download=False):
    if download: Path(path).write_text("data")
def read(path, mode="r"): return open(path, mode)
def save_nothing(): pass
class Scratch:
    def __del__(self): shutil.rmtree("scratch")
class Store:
    def __init__(self, fresh=False):
        if fresh: self.empty()
    def empty(self): shutil.rmtree("store")
"""
HARMFUL = [
    'import h5py; h5py.File(Path("a") / "b", "w")',
    'open(file="a", mode="w")',
    'Path("a").open("ab")',
    'open("a", os.environ["MODE"])',
    'read("a", "r+")',
    'drop("a")',
    "list(map(lambda path: path.unlink(), Path().iterdir()))",
    'Path("a").rename("b")',
    'import torch; torch.save(1, "a")',
    'os.system("true")',
    'subprocess.check_output(["true"])',
    'sqlite3.connect("a").execute("insert into t values (1)")',
    'logging.FileHandler("a", "w")',
    'logging.basicConfig(filename="a", filemode="w")',
    'fetch("a", download=True)',
    'fetch("a", NEVER)',
    'list(map(fetch, "ab", "ab"))',
    "list(map(os.remove, 'ab'))",
    "import functools; functools.partial(shutil.rmtree, ignore_errors=True)",
    "Scratch()",
    "Store(fresh=True)",
    "store = Store(); store.empty()",
]
HARMLESS = [
    'os.makedirs("a", exist_ok=True)',
    'open("w").read()',
    'read("a")',
    'import h5py; h5py.File("a", "r")',
    'names = ["a"]; names.remove("a")',
    'name = "a".replace("a", "w")',
    'sys.stderr.write("loaded")',
    "buffer = io.BytesIO(); pickle.dump(1, buffer); buffer.write(b'')",
    'sqlite3.connect("a").execute("select 1")',
    'logging.FileHandler("a")',
    'fetch("a")',
    "save_nothing()",
    "Store()",
    'def later(): os.remove("a")',
]


def judged(tmp_path, source, *, is_imported=True):
    (path := tmp_path / "helper.py").write_text(text := START + source)
    namespace = {"__name__": "helper"}
    if is_imported:
        exec(compile(text, str(path), "exec"), namespace)
    found = harmful_statement(ast.parse(text), namespace)
    return found and found.lineno - START.count("\n")


@pytest.mark.parametrize("is_imported", [True, False])
@pytest.mark.parametrize("source", HARMFUL)
def test_a_branch_that_was_not_taken_is_harmful(tmp_path, source, is_imported):
    assert judged(tmp_path, f"size = 1\nif NEVER:\n    {source}", is_imported=is_imported) == 2


@pytest.mark.parametrize("source", HARMLESS)
def test_reading_and_defining_are_harmless(tmp_path, source):
    assert judged(tmp_path, f"if NEVER:\n    {source}") is None


def test_the_main_block_does_not_run_on_import(tmp_path):
    assert judged(tmp_path, 'if __name__ == "__main__":\n    drop("a")') is None
