"""`%%worker_safe`, and its comment form.

The magic's line is turned into the comment, so IPython runs the body as the plain cell that it is.
"""

from __future__ import annotations

import itertools
import keyword
import re
from typing import Any, NamedTuple

from IPython.core.error import UsageError

from nbsafe.base.origins import MARKER_COMMENT, Cell
from nbsafe.base.patching import Patches
from nbsafe.notebook.commands import add_magic

_MAGIC = re.compile(r"%%worker_safe(?P<arguments>\s.*)?$")
_USAGE = "Write %%worker_safe, %%worker_safe NAME, or %%worker_safe NAME --keep VALUE ..."


class Mark(NamedTuple):
    """What a cell's first line asks for."""

    file: str | None
    keep: tuple[str, ...]


def install(patches: Patches, shell: Any) -> None:
    patches.add_to(shell.input_transformers_cleanup, _magic_to_comment)

    def worker_safe(line: str, cell: str) -> None:
        """Run the cell, and write what it defines and builds to a module that workers and scripts can import.

        Usage::

            %%worker_safe [NAME [--keep VALUE ...]]

        The cell runs as a plain cell does. The module goes to `__nbsafe__/` beside the notebook, or with
        NAME to `NAME.py`, for scripts and torchrun. All cells with one NAME make one module. `--keep` stores
        values as they are, in `NAME.data/`. The comment `# nbsafe: worker_safe ...` does the same as this magic.
        """
        shell.run_cell(f"%%worker_safe {line}\n{cell}").raise_error()

    add_magic(patches, shell, worker_safe, "cell")


def _heading(lines: list[str]) -> list[str]:
    return list(itertools.takewhile(lambda line: not line.strip() or line.startswith(("#", "%%worker_safe")), lines))


def _magic_to_comment(lines: list[str]) -> list[str]:
    for number, line in enumerate(_heading(lines)):
        if marker := _MAGIC.match(line.rstrip()):
            lines = [*lines[:number], f"# nbsafe: worker_safe{marker['arguments'] or ''}\n", *lines[number + 1 :]]
            # Another cell magic works only on the first line. It hands its body, with the comment, back to IPython.
            if number == 0 and lines[1:] and lines[1].startswith("%%"):
                lines[:2] = lines[1].rstrip("\n") + "\n", lines[0]
            break
    return lines


def _markers(cell: Cell) -> list[re.Match[str]]:
    lines = _heading(cell.source.split("\n")) if "worker_safe" in cell.source else []
    return list(filter(None, (MARKER_COMMENT.match(line.rstrip()) for line in lines)))


def is_marked(cell: Cell) -> bool:
    return bool(_markers(cell))


def mark_of(cell: Cell) -> Mark:
    """Read a marked cell's first line. A mistaken one raises UsageError."""
    arguments = (_markers(cell)[0]["arguments"] or "").partition("#")[0].replace(",", " ").split()
    split = arguments.index("--keep") if "--keep" in arguments else len(arguments)
    names, keep = arguments[:split], [each for each in arguments[split:] if each != "--keep"]
    if option := next((each for each in (*names, *keep) if each.startswith("-")), None):
        raise UsageError(f"%%worker_safe has no option {option}. {_USAGE}")
    if len(names) > 1:
        raise UsageError(f"%%worker_safe takes one name, not {' '.join(names)!r}. {_USAGE}")
    if "--keep" in arguments and not (names and keep and all(map(str.isidentifier, keep))):
        raise UsageError(
            "--keep needs a file and the names of variables, as in: %%worker_safe pipeline --keep train_set"
        )
    if not cell.tree.body and not keep:
        raise UsageError("The %%worker_safe cell is empty. Put the classes and functions for workers below that line.")
    for name in names:
        if not name.isidentifier() or keyword.iskeyword(name):
            raise UsageError(f"{name!r} cannot be a module's name. Use letters, digits and _, with no .py.")
    return Mark(names[0] if names else None, tuple(dict.fromkeys(keep)))
