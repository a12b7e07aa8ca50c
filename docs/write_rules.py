"""Write rules.md from the rules' docstrings: python docs/write_rules.py"""

from __future__ import annotations

from pathlib import Path

from nbsafe.checks.rules import RULES

INTRODUCTION = """\
# Rules

A finding has a rule name, a path in your own names, the cell and line where that is known, what nbsafe did,
and the fix. Cell numbers are the execution counts that Jupyter shows. Each cause is shown once.

| Severity | Meaning |
| --- | --- |
| repair | Stock workers would fail. nbsafe makes it work. |
| warning | Workers run, but may not give the data that you intend. |
| error | No worker starts. One `nbsafe.NbSafeError` lists every cause. |

Before a cell runs, nbsafe looks at the loaders that the cell names, directly or through a container, an
attribute or a function. It looks again when an epoch starts. Both looks run none of your code, and take a
sample of any container with more than 96 items; `nbsafe.check` looks at every item. A loader without workers
gets no finding. Under fork, what would fail on other platforms is reported too.

`%config NbSafe.ignore = ["lambda"]` turns a rule off. An object that cannot be sent still stops the epoch.

The examples assume `np`, `torch` and the usual names of `torch.utils.data`. They run as tests. This page is
written by `python docs/write_rules.py`, from the docstrings in `nbsafe/checks/rules/`.
"""


def page() -> str:
    return INTRODUCTION + "".join(f"\n## {name}\n\n{(rule.__doc__ or '').strip()}\n" for name, rule in RULES.items())


if __name__ == "__main__":
    Path(__file__).with_name("rules.md").write_text(page(), encoding="utf-8")
