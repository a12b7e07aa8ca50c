"""An `IterableDataset` that every worker goes through in full.

Each worker runs `__iter__` from the start, so with 2 workers every sample arrives twice. The rule is silent
if any code that workers run asks which worker it is, if the stream comes from a library's dataset or a shared
queue, and if every sample is drawn at random.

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

import dis
import itertools
import sys
import types
from collections.abc import Iterator

from nbsafe import introspect, origins
from nbsafe.checks.subject import Subject
from nbsafe.findings import Finding
from nbsafe.graph import kinds
from nbsafe.introspect import class_attribute, code_names, is_a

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
    if subject.num_workers < 2 or not is_a(subject.dataset, iterable) or _may_split(subject):
        return
    streams = [node for node in subject.live_nodes() if is_a(node.obj, iterable)]
    methods = [(node, class_attribute(type(node.obj), "__iter__")) for node in streams]
    if any(not origins.is_users_code(method) and not _only_chains(method) for _, method in methods):
        return
    for node, method in methods:
        if origins.is_users_code(method) and not _draws_every_sample(method, subject):
            yield Finding(
                NAME,
                "warning",
                node.path,
                introspect.short_name(node.obj),
                f"Each worker goes through all of it, so every sample arrives {subject.num_workers} times.",
                "In __iter__, take worker = torch.utils.data.get_worker_info(), and yield only the items "
                "where i % worker.num_workers == worker.id. Or use num_workers=1.",
                origins.place_of(method),
            )
            return


def _may_split(subject: Subject) -> bool:
    init = subject.roots.get(".worker_init_fn")
    if subject.reach.live_words & _KNOWS_ITS_WORKER:
        return True
    if type(init) is types.FunctionType:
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
        or (type(node.obj) is types.FunctionType and node.obj.__name__ in _KNOWS_ITS_WORKER)
        for node in subject.live_nodes()
    )


def _only_chains(method: object) -> bool:
    return introspect.qualified_name(method) == "ChainDataset.__iter__"


def _draws_every_sample(method: types.FunctionType, subject: Subject) -> bool:
    """Whether it draws random numbers and goes through no data: no loop of it uses its variable."""
    words = subject.reach.live_words
    if not words & _DRAWS or words & _REORDERS:
        return False
    instructions = list(dis.get_instructions(method))
    after_loops = [following for this, following in itertools.pairwise(instructions) if this.opname == "FOR_ITER"]
    if any(not following.opname.startswith("STORE") for following in after_loops):
        return False
    names = [
        name
        for i in instructions
        if "LOAD" in i.opname
        for name in (i.argval if type(i.argval) is tuple else [i.argval])
    ]
    passes_on = any(i.opname == "GET_YIELD_FROM_ITER" for i in instructions) or "iter" in method.__code__.co_names
    return not passes_on and not any(
        following.argval in names or type(following.argval) is tuple for following in after_loops
    )
