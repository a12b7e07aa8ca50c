import json

import pytest
from saved import LAMBDA_LOADER, document, save

from nbsafe.cli import reading

SOURCE = f"from torch.utils.data import DataLoader\n!echo 数据\n{LAMBDA_LOADER}"
TEXT = json.dumps(document("x = 1", SOURCE), indent=1, ensure_ascii=False)
COLAB = {"colab": {"provenance": []}, "accelerator": "GPU", "kernelspec": {"name": "python3"}}
KAGGLE = {"kaggle": {"language": "python", "dataSources": []}, "language_info": {"name": "python"}}
FORMAT_3 = {
    "nbformat": 3,
    "nbformat_minor": 0,
    "metadata": {"name": ""},
    "worksheets": [
        {"cells": [{"cell_type": "heading", "level": 1, "source": ["Title"]}]},
        {"cells": [{"cell_type": "code", "language": "python", "input": SOURCE.splitlines(True), "outputs": []}]},
    ],
}
BARE = {"nbformat": 4, "cells": [{"cell_type": "markdown"}, {"cell_type": "code", "source": SOURCE}]}


def places(output):
    return [(finding["cell"], finding["line"]) for finding in output["findings"]]


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(TEXT.encode(), id="no cell ids"),
        pytest.param(TEXT.encode("utf-8-sig"), id="byte-order mark"),
        pytest.param(TEXT.encode("utf-16"), id="UTF-16"),
        pytest.param(TEXT.replace("\n", "\r\n").replace("\\n", "\\r\\n").encode(), id="CRLF"),
        pytest.param(json.dumps(document("", SOURCE, metadata=COLAB)).encode(), id="Colab"),
        pytest.param(json.dumps(document("", SOURCE, metadata=KAGGLE)).encode(), id="Kaggle"),
        pytest.param(json.dumps(FORMAT_3).encode(), id="format 3"),
        pytest.param(json.dumps(BARE).encode(), id="no metadata"),
    ],
)
def test_notebooks_as_they_are_saved(tmp_path, report, data):
    (tmp_path / "a.ipynb").write_bytes(data)
    status, output = report(tmp_path / "a.ipynb")
    assert (status, places(output), output["notes"]) == (1, [(2, 3)], [])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"print(1)", "not valid JSON at line 1"),
        (b"\x89PNG\r\n\x1a\n", "not UTF-8"),
        (b"[1]", 'no "nbformat"'),
        (b'{"nbformat": 9}', "format 9"),
        (b'{"nbformat": 4}', "cells are missing"),
        (b'{"nbformat": 4, "cells": [{"cell_type": "code", "source": 5}]}', "not laid out"),
        (b'{"nbformat": 4, "cells": [{"cell_type": "Code"}]}', "unknown type 'Code'"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"{\n<<<<<<< HEAD\n", "merge conflict"),
        pytest.param(b"[" * 200_000, "not a notebook", id="deep JSON"),
    ],
)
def test_a_bad_file_gets_a_cause_and_the_rest_are_checked(tmp_path, report, data, cause):
    (tmp_path / "a.ipynb").write_bytes(data)
    save(tmp_path / "b.ipynb", document(SOURCE))
    status, output = report(tmp_path)
    [error] = output["errors"]
    assert cause in error["message"]
    assert (status, places(output)) == (2, [(1, 3)])


def test_the_size_limit(tmp_path, report):
    with open(tmp_path / "big.ipynb", "wb") as file:
        file.truncate(reading.MAX_MEGABYTES * 10**6 + 1)
    status, output = report(tmp_path)
    assert (status, output["errors"][0]["message"]) == (2, "larger than the limit of 100 MB; clear its outputs")


def test_another_language_is_skipped(tmp_path, report):
    status, output = report(save(tmp_path / "r.ipynb", document(SOURCE, metadata={"kernelspec": {"language": "R"}})))
    assert (status, output["checked"]) == (0, [])
    assert output["notes"][0]["message"] == "skipped: its language is R, not Python"


@pytest.mark.parametrize(
    "cell",
    [
        pytest.param("def broken(:", id="syntax error"),
        pytest.param("x = '''", id="open string"),
        pytest.param("if x:\n        a\n    b", id="indentation"),
        pytest.param("x = \0", id="null byte"),
        pytest.param("x = '\ud800'", id="lone surrogate"),
        pytest.param("x = " + "[" * 500 + "]" * 500, id="brackets"),
        pytest.param("x = 1" + " + 1" * 5000, id="long sum"),
        pytest.param("x = a" + ".b()" * 50_000, id="long chain"),
        pytest.param("x = " + "-" * 50_000 + "1", id="signs"),
        pytest.param("".join(f"def f{i}(): f{i + 1}(), f{i + 1}()\n" for i in range(30)) + "f0()", id="endless calls"),
    ],
)
def test_a_cell_that_cannot_be_followed_gets_a_note(tmp_path, report, cell):
    status, output = report(save(tmp_path / "a.ipynb", document(cell, SOURCE)))
    [note] = output["notes"]
    assert note["message"].startswith("cell 1")
    assert (status, places(output)) == (1, [(2, 3)])
