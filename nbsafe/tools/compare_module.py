"""`%nbsafe compare NAME`: import a named sidecar as a script would, and compare its values with the notebook's.

Each side reduces a value to digests of its parts, so that no data has to cross between them.
"""

from __future__ import annotations

import json
import os
import pickle
import subprocess
import sys
import tempfile
import types
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nbsafe.base import origins
from nbsafe.base.introspect import is_module
from nbsafe.base.pages import Page, Shown
from nbsafe.base.reporting import reporter
from nbsafe.graph import kinds
from nbsafe.sidecar import registry, store
from nbsafe.tools.part_digests import Digests, first_difference

# The sidecar is imported before nbsafe is, so that it has to stand alone. Each name is noted as it is begun.
_SCRIPT = """
import importlib, pathlib, sys
root, folder, module, *names = sys.argv[1:]
del sys.argv[1:]
sidecar, values, errors = importlib.import_module(module), {}, {}
for number, name in enumerate(names):
    pathlib.Path(folder, str(number)).touch()
    try:
        values[name] = getattr(sidecar, name)
    except Exception as error:
        errors[name] = f"fails in a script: {type(error).__name__}: {error}"
sys.path.append(root)
from nbsafe.tools.compare_module import report
report(values, errors, module, folder)
"""


@dataclass(repr=False)
class ModuleComparison(Shown):
    """True if a script gets what the notebook has."""

    same: bool
    headline: str
    notes: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return self.same

    def page(self) -> Page:
        return Page(self.headline, (), self.notes, "good" if self.same else "error")


def compare_module(name: str) -> ModuleComparison:
    """Import the named sidecar in a new interpreter, and say which of its names differ from the notebook's."""
    sidecar, namespace = registry.named(name), origins.notebook.namespace
    names = _names_of(name)
    with tempfile.TemporaryDirectory() as folder, reporter.progress() as show:
        if failure := _run_script(name, names, folder, show):
            return ModuleComparison(False, f"a script cannot import {name}.py", [failure])
        theirs, errors = json.loads(Path(folder, "digests.json").read_text(encoding="utf-8"))
        notes = {each: f"{each} {error}" for each, error in errors.items()}
        compared = [each for each in theirs if each in namespace]
        moved: list[str] = []
        for number, each in enumerate(compared):
            show(f"comparing {each}", 0.5 + number / len(compared) / 2)
            our_parts, our_states = Digests(name).of(each, namespace[each])
            if path := first_difference(our_parts, theirs[each][0]):
                notes[each] = f"{path} differs."
            moved += filter(None, [first_difference(our_states, theirs[each][1])])
    if notes:
        return ModuleComparison(False, f"{name}.py differs from the notebook in {', '.join(notes)}", [*notes.values()])
    remarks = [f"{path} is a random generator, and will draw other numbers there." for path in moved]
    if absent := ", ".join(each for each in theirs if each not in namespace):
        remarks.append(f"A script can import {absent}, but the notebook has no such value now to compare with.")
    if sidecar and (variables := ", ".join(sidecar.text.variables)):
        remarks.append(f"The script had the notebook's {variables} in its environment, as yours must.")
    if not (own := ", ".join(each for each in compared if not is_module(namespace[each]))):
        return ModuleComparison(False, f"nothing in {name}.py could be compared. Run its marked cells first", remarks)
    return ModuleComparison(True, f"{name}.py gives a script the same data as the notebook has: {own}", remarks)


def _names_of(file: str) -> list[str]:
    """Return the names to ask a file for. Before a marked cell has run, only its text tells."""
    if (sidecar := registry.named(file)) is None:
        return store.names_offered_by(store.read(store.path_for(file)))
    plan = sidecar.plan
    names = dict.fromkeys([*plan.wanted, *sorted(plan.read_later)])
    return [
        name for name in names if name in origins.notebook.namespace and (name in plan.held or name in plan.missing)
    ]


def _run_script(file: str, names: list[str], folder: str, show: Any) -> str:
    """Run the script, which leaves its digests in the folder. Return the last line of its error, if it fails."""
    sidecar, root = registry.named(file), str(Path(__file__).parents[2])
    with open(Path(folder, "errors"), "w+", errors="replace") as errors:
        script = subprocess.Popen(
            [sys.executable, "-B", "-c", _SCRIPT, root, folder, file, *names],
            env=os.environ | (sidecar.text.secrets if sidecar else {}),
            cwd=origins.notebook.folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=errors,
        )
        try:
            while not _has_ended(script):
                begun = sum(name.isdigit() for name in os.listdir(folder))
                show(f"loading {names[begun - 1]}" if begun else f"importing {file}.py", begun / (len(names) + 1) / 2)
        finally:
            script.kill()
            script.wait()
        errors.seek(0)
        last_line = errors.read().strip().rpartition("\n")[2] or f"Python ended with code {script.returncode}."
    return last_line if script.returncode else ""


def _has_ended(script: subprocess.Popen[bytes]) -> bool:
    try:
        script.wait(timeout=0.2)
    except subprocess.TimeoutExpired:
        return False
    return True


def report(values: dict[str, Any], errors: dict[str, str], module: str, folder: str) -> None:
    """Write the digests of the sidecar's values to a file, and what stock workers could not be sent.

    The script runs this.
    """
    digests = {name: Digests(module).of(name, value) for name, value in values.items()}
    nowhere: Any = types.SimpleNamespace(write=lambda data: None)
    for name, value in values.items():
        try:
            if _goes_to_workers(value):
                pickle.dump(value, nowhere)
        except Exception as error:
            errors[name] = f"cannot be sent to a script's workers, because pickle fails: {error}"
    Path(folder, "digests.json").write_text(json.dumps([digests, errors]), encoding="utf-8")


def _goes_to_workers(value: object) -> bool:
    """Whether it could be a dataset, a transform or a `collate_fn`. An open file is opened again by each import."""
    is_a_dataset = kinds.is_from(type(value), "torch.utils.data.dataset") or isinstance(value, (list, tuple, dict))
    return callable(value) or is_a_dataset or origins.is_users_code(type(value))
