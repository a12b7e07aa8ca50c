"""`%%worker_safe`, and its comment form.

The magic's line is turned into the comment, so IPython runs the body as the plain cell that it is.
`notebook/statements.py` sees the comment, and gives the cell its sidecar.
"""

from __future__ import annotations

import itertools
import keyword
import re
from typing import Any

from IPython.core.error import UsageError

from nbsafe.notebook.commands import add_magic
from nbsafe.origins import MARKER_COMMENT, Cell
from nbsafe.patching import Patches
from nbsafe.sidecar import store
from nbsafe.sidecar.marking import MarkedCell

_MAGIC = re.compile(r"%%worker_safe(?P<arguments>\s.*)?$")
_USAGE = "Write %%worker_safe, or %%worker_safe NAME."


def install(patches: Patches, shell: Any) -> None:
    patches.add_to(shell.input_transformers_cleanup, _magic_to_comment)

    def worker_safe(line: str, cell: str) -> None:
        """Run the cell, and write what it defines and builds to a module that workers and scripts can import.

        Usage::

            %%worker_safe [NAME]

        The cell runs as a plain cell does. The module goes to `__nbsafe__/` beside the notebook, or with
        NAME to `NAME.py`, for scripts and torchrun. It also gets the statements of other cells
        that these need. The comment `# nbsafe: worker_safe [NAME]` does the same as this magic.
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


def _arguments(cell: Cell) -> list[str] | None:
    """Return the arguments of a cell's mark, or None if it is not marked."""
    markers = (MARKER_COMMENT.match(line.rstrip()) for line in _heading(cell.source.split("\n")))
    return next(((marker["arguments"] or "").partition("#")[0].split() for marker in markers if marker), None)


def begin(cell: Cell, cell_id: str | None = None) -> MarkedCell | None:
    """Return None for a cell that is not marked.

    A mistaken first line raises UsageError, and a file that may not be replaced raises SidecarError.
    """
    if "worker_safe" not in cell.source or (arguments := _arguments(cell)) is None:
        return None
    if option := next((argument for argument in arguments if argument.startswith("-")), None):
        raise UsageError(f"%%worker_safe has no option {option}. {_USAGE}")
    if len(arguments) > 1:
        raise UsageError(f"%%worker_safe takes one name, not {' '.join(arguments)!r}. {_USAGE}")
    if not cell.tree.body:
        raise UsageError("The %%worker_safe cell is empty. Put the classes and functions for workers below that line.")
    for name in arguments:
        if not name.isidentifier() or keyword.iskeyword(name):
            raise UsageError(f"{name!r} cannot be a module's name. Use letters, digits and _, with no .py.")
        store.check_name(name)
    return MarkedCell(cell, arguments[0] if arguments else None, cell_id)
