import json

import pytest
from saved import IMPORTS, document, save

from nbsafe.cli.main import main


@pytest.fixture
def report(capsys):
    """The exit status and the JSON output for some paths."""

    def run(*paths):
        status = main(["check", "--format", "json", *map(str, paths)])
        return status, json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def found(tmp_path, report):
    """The findings, as "rule cell:line", for some cells. The first of them is cell 2, after the imports."""

    def run(*sources):
        status, output = report(save(tmp_path / "lesson.ipynb", document(IMPORTS, *sources)))
        assert (status, output["notes"]) == (1 if output["findings"] else 0, [])
        return [f"{finding['rule']} {finding['cell']}:{finding['line']}" for finding in output["findings"]]

    return run
