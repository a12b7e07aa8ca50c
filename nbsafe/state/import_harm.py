"""Whether running the top level of one of the user's modules again could destroy something.

The text shows a branch that was not taken, and a write by compiled code. The kernel's own import shows what the
text hides, such as a write deep inside a library. Either is enough.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Iterator

from nbsafe import origins
from nbsafe.history import chance, effects, harm
from nbsafe.introspect import instance_dict

# What each module's latest import was seen to do, in words. A child learns it from its parent.
seen: dict[str, str] = {}
# The shared random generators that each module's latest import seeded or drew from.
streams_moved: dict[str, set[str]] = {}


@contextlib.contextmanager
def watching(name: str, file: str) -> Iterator[None]:
    """Note what the import in this block does to files and generators, and whether it runs a program."""
    streams = chance.Streams()
    with effects.watching() as found:
        yield
    streams_moved[name] = streams.moved()
    # A first import may make what a reload only finds, so nothing is ever taken back.
    if found.has_written:
        seen[name] = f"{os.path.basename(file)} wrote {found.written[0]} as it was imported"
    elif found.has_run_a_program:
        seen[name] = f"{os.path.basename(file)} ran another program as it was imported"


def of(name: str) -> str:
    """Say why an imported module must not run again, naming its file. It is empty if the module may."""
    known = origins.module_text(name)
    return (known and _in_text(name, known)) or seen.get(name, "")


@functools.cache
def _in_text(name: str, known: origins.ModuleText) -> str:
    tree = origins.parse(known.text)  # type: ignore[arg-type]
    statement = harm.harmful_statement(tree, instance_dict(sys.modules[name]))
    if statement is None:
        return ""
    return f"{os.path.basename(known.path)}, line {statement.lineno}, could change files if it ran again"
