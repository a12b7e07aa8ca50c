"""An `IterableDataset` that every worker goes through in full.

Each worker runs `__iter__` from the start, so with 2 workers every sample arrives twice. The rule is silent
if any code that workers run asks which worker it is, if the stream comes from a library's dataset or a shared
queue, and if every sample is drawn at random or the stream is random and endless. One of torch's DataPipes needs
`.sharding_filter()`.

Bad:

```python
class Numbers(IterableDataset):
    def __iter__(self):
        yield from range(4)

list(DataLoader(Numbers(), num_workers=2))
```

Good:

```python
class Numbers(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        start, step = (worker.id, worker.num_workers) if worker else (0, 1)
        yield from range(start, 4, step)

list(DataLoader(Numbers(), num_workers=2))
```
"""

from __future__ import annotations

import ast
import io
import sys
import types
from collections.abc import Iterator
from typing import Any

from nbsafe.base import introspect, origins
from nbsafe.base.findings import Finding
from nbsafe.base.introspect import class_attribute, code_names, is_a, is_function
from nbsafe.checks import syntax
from nbsafe.checks.subject import Subject
from nbsafe.graph import kinds
from nbsafe.syntax.statements import bound_names, last_name

NAME = "repeated-stream"
_KNOWS_ITS_WORKER = frozenset(
    {"get_worker_info", "split_by_worker", "sharding_filter", "current_process", "getpid", "pytorch_worker_info"}
)
_DRAWS = frozenset(
    {"rand", "randn", "randint", "randrange", "normal", "uniform", "choice", "choices", "multinomial", "integers"}
    | {"standard_normal", "gauss", "sample", "rand_like", "randn_like", "random"}
)
_REORDERS = frozenset({"shuffle", "permutation", "randperm"})


def check(subject: Subject) -> Iterator[Finding]:
    iterable = sys.modules["torch.utils.data"].IterableDataset
    if (
        subject.num_workers < 2
        or not is_a(subject.dataset, iterable)
        or _may_split(subject)
        or shares_one_position(subject)
    ):
        return
    streams = [node for node in subject.live_nodes() if is_a(node.obj, iterable)]
    methods = [(node, _iter_method(node.obj)) for node in streams]
    if any(not origins.is_users_code(method) and not _only_chains(method) for _, method in methods):
        return
    for node, method in methods:
        if origins.is_users_code(method) and not _draws_every_sample(method, subject):
            yield _finding(subject, node.path, introspect.short_name(node.obj), origins.place_of(method))
            return
    if _is_a_pipe(subject.dataset) and not any(origins.is_users_code(method) for _, method in methods):
        yield _finding(subject, streams[0].path, "DataPipe", "")


def _finding(subject: Subject, path: str, what: str, place: str) -> Finding:
    outcome = f"Each worker goes through all of it, so every sample arrives {subject.num_workers} times."
    fix = (
        "In __iter__, take worker = torch.utils.data.get_worker_info(), and yield only the items "
        "where i % worker.num_workers == worker.id."
    )
    if _is_a_pipe(subject.dataset):
        fix = "Add .sharding_filter() to the pipe, after any .shuffle() and before the slow steps."
    return Finding(NAME, "warning", path, what, outcome, f"{fix} Or use num_workers=1.", place)


def _is_a_pipe(obj: object) -> bool:
    return is_a(obj, sys.modules["torch.utils.data"].IterDataPipe)


def _iter_method(stream: object) -> Any:
    method = class_attribute(type(stream), "__iter__")
    # torch wraps that of every DataPipe.
    return introspect.instance_dict(method).get("__wrapped__", method) if _is_a_pipe(stream) else method


def _may_split(subject: Subject) -> bool:
    init = subject.roots.get(".worker_init_fn")
    if subject.reach.live_words & _KNOWS_ITS_WORKER:
        return True
    if is_function(init):
        # It is told the worker's number, and can leave it where `__iter__` looks.
        names = code_names(init.__code__)
        if (
            names.global_writes
            or names.attribute_writes
            or (names.words & {"environ", "get_worker_info"} and origins.is_users_code(init))
        ):
            return True
    return any(
        kinds.belongs_to_multiprocessing(type(node.obj))
        or class_attribute(type(node.obj), "apply_sharding") is not introspect.MISSING
        or (is_function(node.obj) and node.obj.__name__ in _KNOWS_ITS_WORKER)
        for node in subject.live_nodes()
    )


def _only_chains(method: object) -> bool:
    """Whether it is one of torch's own, which give every worker all that they are given."""
    return introspect.module_name(method).startswith("torch.utils.data.")


def shares_one_position(subject: Subject) -> bool:
    """Whether forked workers take turns at an unbuffered file, as they do without nbsafe, so that each record
    comes once.
    """
    is_stream = is_a(subject.dataset, sys.modules["torch.utils.data"].IterableDataset)
    if not is_stream or not subject.is_forked or subject.reach.live_words & {*_KNOWS_ITS_WORKER, "seek", "lseek"}:
        return False
    return (
        any(type(node.obj) is io.FileIO for node in subject.live_nodes()) or {"os", "read"} <= subject.reach.live_words
    )


def _draws_every_sample(method: types.FunctionType, subject: Subject) -> bool:
    """Whether it draws random numbers, and either never ends or yields from no loop over data."""
    if not subject.reach.live_words & (_DRAWS | _REORDERS) or (tree := syntax.tree_of(method)) is None:
        return False
    parts = list(ast.walk(tree))
    if any(map(_never_ends, parts)):
        return True
    if not subject.reach.live_words & _DRAWS or any(
        last_name(part) == "iter" for part in parts if isinstance(part, ast.Call)
    ):
        return False
    drawn = {
        syntax.word_of(part.targets[0])
        for part in parts
        if isinstance(part, ast.Assign) and _is_drawn(part.value, set())
    }
    for part in parts:
        if isinstance(part, ast.YieldFrom) and not _is_drawn(part.value, drawn):
            return False
        loops = part.generators if isinstance(part, ast.GeneratorExp) else [part] if isinstance(part, ast.For) else []
        inside = list(ast.walk(part))
        if isinstance(part, ast.GeneratorExp) or any(isinstance(inner, ast.Yield) for inner in inside if loops):
            read = {inner.id for inner in inside if isinstance(inner, ast.Name) and isinstance(inner.ctx, ast.Load)}
            if any(not read.isdisjoint(bound_names(loop.target)) and not _is_drawn(loop.iter, drawn) for loop in loops):
                return False
    return True


def _never_ends(node: ast.AST) -> bool:
    is_endless = isinstance(node, ast.While) and isinstance(node.test, ast.Constant) and bool(node.test.value)
    is_endless |= isinstance(node, ast.For) and last_name(node.iter) in ("count", "cycle")
    return is_endless and not any(isinstance(part, (ast.Break, ast.Return)) for part in ast.walk(node))


def _is_drawn(value: ast.expr, drawn: set[str]) -> bool:
    return any(
        syntax.word_of(part) in drawn or (isinstance(part, ast.Call) and last_name(part) in _DRAWS)
        for part in ast.walk(value)
    )
