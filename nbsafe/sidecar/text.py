"""Write a plan out as a module that a person would be glad to read."""

from __future__ import annotations

import ast
import functools
import textwrap
from dataclasses import dataclass

from nbsafe.sidecar import kept, store
from nbsafe.sidecar.plain_values import listed, quoted
from nbsafe.sidecar.planning import Group, Plan
from nbsafe.sidecar.quoting import Line, Quoter, plain
from nbsafe.syntax.imports import Import, import_lines
from nbsafe.syntax.statements import without

_WIDTH = 88
_listed = functools.partial(listed, width=_WIDTH)

_REFUSAL = """
    if name in _LEFT_OUT:
        raise ImportError(_LEFT_OUT[name])
"""
_FIRST_USE = """
    if name in _LOADERS:
        try:
            return _LOADERS[name]()[name]
        except AttributeError as error:  # Python would take this for a missing name.
            raise ImportError(f"{name} could not be made: {error}") from error
"""
_NO_SUCH_NAME = """
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
"""
_NAMING = """
def _importable(function, name):
    \"""Let pickle find a closure by this name.\"""
    function.__module__, function.__qualname__ = __name__, name
    return function
"""
# In an unnamed file, lazy statements run in the module's own namespace, and a function's globals may be lazy too.
_LAZY_GLOBALS = """
import builtins as _builtins


class _Builtins(dict):
    def __missing__(self, name):
        if name not in {names!r}:
            raise KeyError(name)
        return __getattr__(name)


__builtins__ = _Builtins(vars(_builtins))
"""
_RUNNING = """
def _run(names, source):
    try:
        exec(source, globals())
    except BaseException:
        for half_made in names:
            globals().pop(half_made, None)
        raise
    return globals()
"""
# For each generator: how to import it, and how to have it put back. torch's seed also goes to the GPUs.
_PUTTING_BACK = {
    "<random>": ("import random", "stack.callback(random.setstate, random.getstate())"),
    "<numpy>": ("import numpy", "stack.callback(numpy.random.set_state, numpy.random.get_state())"),
    "<torch>": (
        "import torch",
        "if torch.cuda.is_initialized():\n"
        "    stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())\n"
        "stack.callback(torch.cuda.manual_seed_all, torch.initial_seed())\n"
        "stack.callback(torch.set_rng_state, torch.get_rng_state())",
    ),
}
_KEEPING = """
@contextlib.contextmanager
def _random_state_kept():
    \"""Put the importer's random generators back afterwards.\"""
{imports}
    with contextlib.ExitStack() as stack:
{callbacks}
        yield
"""


@dataclass
class Text:
    """A sidecar's source, with the cell and line that each of its lines came from."""

    source: str
    origins: dict[int, tuple[int, int]]
    # The environment variables that a script needs, each with the name of the secret that it stands for, if any.
    variables: dict[str, str]
    # The value of each of those that stands for a secret.
    secrets: dict[str, str]


def render(plan: Plan, name: str | None, reasons: dict[str, str]) -> Text:
    """Write a plan out. `reasons` has the message for each name that the file lacks."""
    return _Writer(plan, name, reasons).text(name)


class _Writer:
    """Collects blocks of lines, each with the number of blank lines that it wants around it."""

    def __init__(self, plan: Plan, name: str | None, reasons: dict[str, str]) -> None:
        self._plan, self._quoter, self._name, self._reasons = plan, Quoter(plan), name, reasons
        self._imports = plan.imports | {Import(module, what, what) for what, module in plan.borrowed.items()}
        self._blocks: list[tuple[list[Line], int]] = []
        self._loaders: dict[str, str] = {}
        self._add_helpers()
        self._add_flat_steps()
        for group in plan.on_first_use:
            self._add_loader(group)
        self._add_getattr()

    def _add(self, text: str, gap: int = 2) -> None:
        self._blocks.append((plain(text), gap))

    def _add_helpers(self) -> None:
        plan = self._plan
        lazy = {name for group in plan.on_first_use for name in group.names}
        if plan.is_named and lazy:
            offered = [quoted(name) for name in plan.wanted if name in plan.held and name.isidentifier()]
            self._add("# ruff: noqa: F822\n" + _listed("__all__ = [", offered, "]"), 1)
        written = (without(step.statement.node, step.omitted) for step in plan.steps if "display" in step.uses)
        displays = "display" in plan.read_later or any("display(" in ast.unparse(node) for node in written)
        if displays and "display" not in plan.held.keys() | plan.missing.keys():
            self._add("display = print  # Only a notebook has display().", 1)
        if self._quoter.lacking:
            self._imports.add(Import("sys", "", "sys"))
            self._add("_this_module = sys.modules[__name__]", 1)
        if not plan.is_named and (asked := plan.read_later & (lazy | plan.missing.keys())):
            self._add(_LAZY_GLOBALS.format(names=sorted(asked)))
        if not plan.is_named and plan.on_first_use:
            self._add(_RUNNING)
        if any(step.kept_in for step in plan.steps):
            self._imports |= {Import(module, "", module) for module in ("functools", "pathlib", "pickle")}
            self._add(kept.LOADER.format(folder=quoted(f"{self._name}.data")))
        if any(group.closures for group in (plan.on_import, *plan.on_first_use)):
            self._add(_NAMING)
        if streams := sorted({stream for step in plan.steps for stream in step.draws}):
            self._imports.add(Import("contextlib", "", "contextlib"))
            imports, callbacks = zip(*map(_PUTTING_BACK.__getitem__, streams), strict=True)
            # An import at the top may already have given the module this name.
            imports = tuple(line for line in imports if line not in import_lines(self._imports))
            text = _KEEPING.format(imports=_indented(imports, 1), callbacks=_indented(callbacks, 2))
            self._add(text.replace('"""\n\n', '"""\n'))

    def _add_flat_steps(self) -> None:
        group = self._plan.on_import
        drawing = [number for number, step in enumerate(group.steps) if step.draws]
        inside = range(drawing[0], drawing[-1] + 1) if drawing else range(0)
        for number, step in enumerate(group.steps):
            if number in inside[:1]:
                self._add("with _random_state_kept():", 0)
            for lines in self._quoter.moved_lambdas(step, is_indented=number in inside):
                self._blocks.append((lines, 2))
            self._blocks.append((self._quoter.as_written(step, is_indented=number in inside), 2 * step.is_definition))
        self._add("\n".join(self._ending(group, deletes=True)), 0)

    def _ending(self, group: Group, *, deletes: bool) -> list[str]:
        lines = [f"{given} = _importable({path}, {quoted(given)})" for given, path in group.closures.items()]
        if deletes and group.outdated:
            lines.append(f"del {', '.join(group.outdated)}  # This is not what the notebook has.")
        return lines

    def _add_loader(self, group: Group) -> None:
        plan, body = self._plan, []
        names = [name for name in dict.fromkeys([*group.names, *group.closures]) if name.isidentifier()]
        if plan.is_named:
            names = [name for name in names if name in plan.wanted or not _is_temporary(name, plan)]
        wanted = [name for name in names if name in plan.wanted]
        function = (
            f"_load_{(wanted or names or [str(len(self._blocks))])[0]}" if len(plan.on_first_use) > 1 else "_load"
        )
        self._loaders |= dict.fromkeys(names, function)
        for step in group.steps:
            self._blocks += [(lines, 2) for lines in self._quoter.moved_lambdas(step, is_indented=False)]
            body += self._quoter.as_written(step, is_indented=plan.is_named)
        ending = self._ending(group, deletes=not plan.is_named)
        if plan.is_named:
            spelled_out = _listed("return {", [f"{quoted(name)}: {name}" for name in names], "}")
            ending.append("return locals()" if "\n" in spelled_out else spelled_out)
            body += plain(_indented(ending, 1))
        else:
            source = [(f"        {line + chr(10)!r}", origin) for line, origin in body + plain("\n".join(ending))]
            body = [*plain(f"    return _run(\n        {names + group.outdated!r},"), *source, *plain("    )")]
        self._imports.add(Import("functools", "", "functools"))
        kept = "@_random_state_kept()\n" if any(step.draws for step in group.steps) else ""
        self._blocks.append((plain(f"@functools.cache\n{kept}def {function}():") + body, 2))

    def _add_getattr(self) -> None:
        missing, parts = self._reasons, []
        if self._loaders:
            self._add(_listed("_LOADERS = {", [f"{quoted(n)}: {f}" for n, f in self._loaders.items()], "}"), 0)
            parts.append(_FIRST_USE)
        if missing:
            reasons = [f"{quoted(name)}: {_wrapped(missing[name])}" for name in sorted(missing)]
            self._add(_listed("_LEFT_OUT = {", reasons, "}"), 0)
            parts.append(_REFUSAL)
        if parts:
            purpose = "Make the data when it is first asked for" if self._loaders else "Say why a name is not here"
            body = "".join(part.rstrip() for part in (*parts, _NO_SUCH_NAME))
            self._add(f'def __getattr__(name):\n    """{purpose}."""{body}')

    def text(self, name: str | None) -> Text:
        variables = dict.fromkeys(sorted(name for step in self._plan.steps for name in step.variables), "")
        variables |= self._quoter.variables
        if any("os.environ" in line for block, _ in self._blocks for line, _ in block) and variables:
            self._imports.add(Import("os", "", "os"))
        blocks = [block for block in [(plain("\n".join(import_lines(self._imports))), 1), *self._blocks] if block[0]]
        lines: list[Line] = []
        gap_before = 1
        for block, gap in blocks:
            is_comment = block[0][0].lstrip().startswith("#")
            if not lines:
                lines.append(("", None))
            elif not lines[-1][0].endswith(":"):
                lines += [("", None)] * max(gap, gap_before, is_comment)
            lines += block
            gap_before = gap
        header, body = _header(name, variables), "".join(f"{line}\n" for line, _ in lines)
        source = store.sealed(header, body) if name else header + body
        offset = source.count("\n") - len(lines) + 1
        return Text(
            source,
            {offset + at: origin for at, (_, origin) in enumerate(lines) if origin},
            variables,
            {name: text for text, name in self._quoter.variable_of.items()},
        )


def _is_temporary(name: str, plan: Plan) -> bool:
    return name in plan.held and plan.held[name][0].statement.is_temporary(name)


def _header(name: str | None, variables: dict[str, str]) -> str:
    if name:
        text = f"Written by %%worker_safe {name}. Running one of its cells again replaces this file."
    else:
        text = "Written by %%worker_safe. Checkpoints may name this file: do not edit or rename it."
    if variables:
        text += "\n\n" + textwrap.fill(f"It needs these environment variables: {', '.join(variables)}.", _WIDTH) + "\n"
    return f'"""{text}"""\n'


def _indented(texts: list[str] | tuple[str, ...], depth: int) -> str:
    return textwrap.indent("\n".join(texts), "    " * depth)


def _wrapped(message: str) -> str:
    parts = textwrap.wrap(message, _WIDTH - 12, drop_whitespace=False, replace_whitespace=False, expand_tabs=False)
    return "(\n" + "".join(f"    {quoted(part)}\n" for part in parts) + ")"
