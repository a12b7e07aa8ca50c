"""`%nbsafe` and its commands."""

from __future__ import annotations

import ast
import importlib
import inspect
import re
import sys
import traceback
from collections.abc import Callable
from typing import Any

from IPython.core.error import TryNext, UsageError
from IPython.display import display

import nbsafe
from nbsafe.base.findings import BadArgument
from nbsafe.base.origins import notebook
from nbsafe.base.patching import Patches
from nbsafe.base.reporting import without_own_frames
from nbsafe.sidecar import registry, store

# The commands that take a loader, each with its options and what reads their values.
_TOOLS: dict[str, dict[str, Callable[[str], object]]] = {
    "check": {},
    "scan": {},
    "compare": {"--batches": int},
    "profile": {"--seconds": float},
    "tune": {"--seconds": float, "--workers": lambda text: [int(count) for count in text.split(",")]},
}
COMMANDS = (*_TOOLS, "workers", "stop", "clean", "help")


def install(patches: Patches, shell: Any) -> None:
    @without_own_frames
    def nbsafe(line: str) -> Any:
        """Look at the notebook's loaders, workers and sidecars.

        Usage::

            %nbsafe                               the start method, the loaders and the sidecars
            %nbsafe check [LOADER]                what would go wrong with workers, and the fix
            %nbsafe compare LOADER [--batches N]  load with and without workers, and compare
            %nbsafe compare NAME                  import a named sidecar as a script would, and compare
            %nbsafe scan LOADER                   load every sample once, and list the bad ones
            %nbsafe profile LOADER [--seconds S]  split a sample's time among its steps
            %nbsafe tune LOADER [--seconds S] [--workers 0,2,4]
                                                  measure worker counts, and recommend one
            %nbsafe workers                       the warm workers, and why any was retired
            %nbsafe stop                          end the idle workers
            %nbsafe clean [--yes]                 list unused sidecars; with --yes, delete them
            %nbsafe help                          this text

        LOADER is any expression. Without it, the loader that was built or run last is taken.
        Options are under `%config NbSafe`.
        """
        result = _run(shell, line)
        if result is not None and _would_go_unseen():
            display(result)
        return result

    add_magic(patches, shell, nbsafe, "line")
    shell.set_hook("complete_command", _complete, str_key="%nbsafe")
    patches.on_undo(shell.strdispatchers["complete_command"].strs.pop, "%nbsafe", None)


def add_magic(patches: Patches, shell: Any, function: Callable[..., Any], kind: str) -> None:
    # The line is Python, in which `{name}` and `$name` must not be filled in.
    vars(function)["_ipython_magic_no_var_expand"] = True
    shell.register_magic_function(function, kind)
    patches.on_undo(shell.magics_manager.magics[kind].pop, function.__name__, None)
    patches.on_undo(vars(shell.magics_manager.user_magics).pop, function.__name__, None)


def _would_go_unseen() -> bool:
    """Whether the magic stands by itself before the cell's last line, where IPython shows no result."""
    stack = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))
    file, line = next((place for place in stack if place[0] in notebook.cell_numbers), (None, 0))
    tree = next((cell.tree for cell in reversed(notebook.cells) if cell.filename == file), None)
    statements = [node for node in ast.walk(tree) if isinstance(node, ast.Expr)] if tree else []
    return any(node.lineno == line and tree and node is not tree.body[-1] for node in statements)


def _overview() -> Any:
    """Import the overview late, since it needs most of the package and `%load_ext` should be quick."""
    return importlib.import_module("nbsafe.notebook.overview")


def _run(shell: Any, line: str) -> Any:
    command, _, rest = re.sub("^(-h|--help)$", "help", line.strip()).partition(" ")
    rest = rest.strip()
    if command in _TOOLS:
        return _run_on_loader(shell, command, rest)
    if command and command not in COMMANDS:
        raise UsageError(f"%nbsafe has no command {command!r}. Its commands are: {', '.join(COMMANDS)}.")
    if command == "help":
        return print(inspect.cleandoc(shell.find_line_magic("nbsafe").__doc__).replace("Usage::\n\n", ""))
    if command == "clean" and rest in ("", "--yes"):
        return _overview().clean(is_confirmed=bool(rest))
    if rest:
        raise UsageError(f"%nbsafe {command} does not take {rest!r}. See %nbsafe?")
    return getattr(_overview(), command or "status")()


def _run_on_loader(shell: Any, command: str, text: str) -> Any:
    options = {}
    while found := re.search(r"(?:^|\s)(--[\w-]+)(?:[= ]+(\S+))?", text):
        try:
            options[found[1][2:]] = _TOOLS[command][found[1]](found[2])
        except (KeyError, TypeError, ValueError):
            raise UsageError(f"%nbsafe {command} does not take {found[0].strip()!r}. See %nbsafe?") from None
        text = text[: found.start()] + text[found.end() :]
    file = text.strip().removesuffix(".py")
    if (
        command == "compare"
        and (registry.named(file) or store.is_named_sidecar(file))
        and not _overview().is_loader(shell.user_ns.get(text.strip()))
    ):
        return importlib.import_module("nbsafe.tools.compare_module").compare_module(file)
    if text.strip():
        try:
            targets = [shell.ev(text.strip())]
        except Exception as error:
            raise UsageError(f"%nbsafe {command}: {error}") from None
        if command == "check":
            targets = _overview().loaders_in(targets[0]) or targets
    else:
        targets = list(_overview().named_loaders().values())
        targets = [target for target in targets if target.num_workers or command != "check"] or targets
        if command != "check" or not targets:
            latest = _overview().waiting.latest_loader()
            targets = targets[-1:] if latest is None else [latest]
        if not targets:
            raise UsageError(f"There is no DataLoader now. Build one, or name a dataset: %nbsafe {command} train_set")
    try:
        results = [getattr(nbsafe, command)(target, **options) for target in targets]
    except BadArgument as error:
        raise UsageError(f"%nbsafe {command}: {error}") from None
    if len(results) > 1:
        display(*results)
        return None
    return results[0]


def _complete(shell: Any, event: Any) -> list[str]:
    words = event.text_until_cursor.split()[1 : -1 if event.symbol else None]
    if not words:
        return list(COMMANDS)
    if words[0] not in _TOOLS:
        raise TryNext
    return list(filter(str.isidentifier, _overview().named_loaders()))
