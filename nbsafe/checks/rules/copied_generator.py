"""A random generator that every worker gets a copy of.

torch gives each worker new seeds for `torch.rand`, `np.random.rand` and `random.random`, but not for a
generator object. Its copies draw the same numbers in every worker, and again in every epoch. The rule is
silent if code that workers run seeds or replaces the generator, if only `__init__` uses it, and if it is used
only under a test such as `if self.train:` that is false for this dataset. A library's pipeline is reported only if
one of its steps is random, and a generator deep inside a library's object, as in Faker, once a worker draws from it.

Bad:

```python
class Noise(Dataset):
    def __init__(self):
        self.rng = np.random.default_rng(0)
    def __len__(self):
        return 2
    def __getitem__(self, i):
        return self.rng.random()

list(DataLoader(Noise(), num_workers=2))
```

Good:

```python
class Noise(Dataset):
    def __init__(self):
        self.rng = np.random.default_rng(0)
    def __len__(self):
        return 2
    def __getitem__(self, i):
        return self.rng.random()

def reseed(worker_id):
    worker = get_worker_info()
    worker.dataset.rng = np.random.default_rng(worker.seed)

list(DataLoader(Noise(), num_workers=2, worker_init_fn=reseed))
```
"""

from __future__ import annotations

import ast
import functools
import sys
from collections.abc import Callable, Iterator

from nbsafe import introspect, origins
from nbsafe.checks import fixes, syntax
from nbsafe.checks.refusals import place_of, recognisable
from nbsafe.checks.subject import Subject
from nbsafe.findings import Finding
from nbsafe.graph import kinds
from nbsafe.graph.walk import Node
from nbsafe.introspect import code_names, instance_dict
from nbsafe.settings import settings
from nbsafe.state import scope

NAME = "copied-generator"
_MOST_HOLDERS, _MOST_SEEDED = 32, 3
# Those of albumentations and of MONAI.
_SEEDERS = ("set_random_seed", "set_random_state")
_RESEEDS = frozenset({"seed", "manual_seed", "set_state", "setstate", "bit_generator", "spawn", *_SEEDERS})


def check(subject: Subject) -> Iterator[Finding]:
    if not (outcome := _outcome(subject)):
        return
    running_for = functools.cache(functools.partial(_running_for_holders, subject))
    found: dict[Node, tuple[str, str]] = {}
    for node in subject.live_nodes():
        if not (code := kinds.seeding_code(node.obj)) or _is_harmless(node, subject, running_for):
            continue
        what = "random generator"
        # A pipeline has a generator in each step, and one method that seeds them all.
        for link in list(node.lineage()):
            if method := next((name for name in _SEEDERS if callable(introspect.attribute(link.obj, name))), None):
                node, what = link, f"{introspect.short_name(link.obj)} with random generators"
                code = f"{{it}}.{method}({{seed}} % 2**32)"
        found[node] = what, code
    function = _function_that_seeds({node: code for node, (_, code) in found.items()}, subject)
    for node, (what, code) in found.items():
        seeding = code.format(it="it", seed="torch.utils.data.get_worker_info().seed")
        fix = (
            f"Run `{function}`, and pass `worker_init_fn=seed_generators` to the DataLoader."
            if function
            else f"Seed it in a worker_init_fn, as in {seeding}."
        )
        if what == "random generator":
            fix += " Or draw from torch.rand or np.random.rand, which torch seeds for each worker."
        yield Finding(NAME, "warning", node.path, what, outcome, fix, place_of(node))


def _function_that_seeds(codes: dict[Node, str], subject: Subject) -> str:
    """A worker_init_fn for all of them, since a loader takes only one. Empty if it cannot be written."""
    roots = {next(iter(subject.roots)): "worker.dataset"}
    places = [fixes.expression_of(node, roots) for node in codes]
    earlier = subject.roots.get(".worker_init_fn")
    earlier_name = "" if earlier is None else origins.name_of(earlier, "")
    is_chained = earlier is None or earlier_name not in ("", "seed_generators")
    if not 0 < len(places) <= _MOST_SEEDED or not all(places) or not is_chained:
        return ""
    # Workers' seeds are consecutive numbers, so those of one worker's generators lie far apart.
    seeds = ["worker.seed", *(f"(worker.seed + {1000 * number})" for number in range(1, len(places)))]
    steps = [
        f"{fixes.imports_for('torch')}worker = torch.utils.data.get_worker_info()",
        *(code.format(it=it, seed=seed) for code, it, seed in zip(codes.values(), places, seeds, strict=True)),
        *[f"{earlier_name}(number)"] * bool(earlier_name),
    ]
    return f"def seed_generators(number): {'; '.join(steps)}"


def _is_harmless(node: Node, subject: Subject, running_for: Callable[[str], list[syntax.Running]]) -> bool:
    named = next((link for link in node.lineage() if link.step in ("attribute", "member", "global", "closure")), None)
    if named is None or named.parent is None:
        return False
    name = str(named.label).rpartition(".")[2]
    owner = named.parent.obj
    if (
        named.step == "attribute"
        and not origins.is_users_code(type(owner))
        and introspect.package_name(owner) not in ("types", "functools")
    ):
        return _library_sees_to_it(named, subject)
    is_named = any(name in code_names(function.__code__).words for function in subject.reach.live_functions)
    if not is_named:
        is_member = named.step in ("attribute", "member") and name.isidentifier()
        return is_member and introspect.package_name(owner) != "functools"
    if all(_is_reseeded(name, running) for running in running_for(name)):
        return True
    # The user's code may also name a step on the way to it only where this dataset's flags keep it from going.
    steps = {str(link.label) for link in node.lineage() if _is_users_name(link)} & subject.reach.live_words
    return any(not any(running.users_of(step) for running in running_for(step)) for step in steps)


def _is_users_name(link: Node) -> bool:
    if link.step == "attribute" and link.parent is not None:
        return origins.is_users_code(type(link.parent.obj))
    return link.step in ("member", "global")


def _running_for_holders(subject: Subject, name: str) -> list[syntax.Running]:
    """For each of the user's objects that has this attribute, or for all of them if it is no attribute."""
    own = [node.obj for node in subject.live_nodes() if origins.is_users_code(type(node.obj))]
    holders = [obj for obj in own if introspect.attribute(obj, name) is not introspect.MISSING] or own
    owners = holders if 0 < len(holders) <= _MOST_HOLDERS else [None]
    return [syntax.Running(owner, subject.reach.live_functions) for owner in owners]


def _is_reseeded(name: str, running: syntax.Running) -> bool:
    """Also if nothing that can run uses it."""
    for function in (users := running.users_of(name)):
        names = code_names(function.__code__)
        if function not in running.nodes:
            if name in names.attribute_writes | names.global_writes or names.words & _RESEEDS:
                return True
            continue
        for node in running.nodes[function]:
            is_stored = isinstance(getattr(node, "ctx", None), ast.Store) and syntax.word_of(node) == name
            if is_stored and (isinstance(node, ast.Attribute) or name in names.global_writes):
                return True
            if _seeds_an_object(node, name):
                return True
    return not users


def _seeds_an_object(node: ast.AST, name: str) -> bool:
    """Not `np.random.seed(...)` or `torch.manual_seed(...)`, which seed the process."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _RESEEDS:
        return syntax.word_of(node.func.value) not in {"random", "torch", "cuda"} - {name}
    return syntax.word_of(node) == "bit_generator"


def _library_sees_to_it(named: Node, subject: Subject) -> bool:
    """For a generator inside a library's object, such as a random transform."""
    assert named.parent is not None
    if not callable(named.parent.obj) or not subject.reach.live_words.isdisjoint(_SEEDERS):
        return True
    holders = [n.obj for n in subject.live_nodes() if instance_dict(n.obj).get(named.label) is named.obj]
    if not any(_draws_from(holder, named.label) for holder in holders):
        return True
    package = introspect.package_name(named.parent.obj)
    init = subject.roots.get(".worker_init_fn")
    # MONAI's loader, for one, brings a worker_init_fn that seeds its transforms.
    if package in (
        introspect.package_name(getattr(init, "func", init) if type(init) is functools.partial else init),
        introspect.package_name(subject.loader),
    ):
        return True
    classes = [type(link.obj) for link in named.lineage() if introspect.package_name(link.obj) == package]
    return any(
        "get_worker_info" in code_names(method.__code__).words
        for holder in classes
        for cls in introspect.mro(holder)
        if introspect.package_name(cls) not in sys.stdlib_module_names
        for method in introspect.methods(cls)
    )


def _draws_from(step: object, name: str) -> bool:
    """Whether calling a library's step uses its generator for more than the test `rng.random() < self.p` where
    p is 0 or 1.
    """
    methods = {m.__name__: m for cls in reversed(introspect.mro(type(step))) for m in introspect.methods(cls)}
    called = [
        method
        for cls in introspect.mro(type(step))
        for method in introspect.methods(cls)
        if method.__name__ in ("__call__", "forward")
    ]
    for method in called:
        words = code_names(method.__code__).words
        called += [
            methods[word]
            for word in sorted(words & methods.keys())
            if methods[word] not in called and word not in _SEEDERS
        ]
        if name in words:
            parts = list(ast.walk(tree)) if (tree := syntax.tree_of(method)) else []
            certain = [p for p in parts if isinstance(p, ast.Compare) and _is_certain(step, p.comparators[0])]
            excused = {inner for part in certain for inner in ast.walk(part)}
            if not parts or any(syntax.word_of(part) == name and part not in excused for part in parts):
                return True
    return False


def _is_certain(step: object, bound: ast.expr) -> bool:
    chance = instance_dict(step).get(syntax.word_of(bound)) if isinstance(bound, ast.Attribute) else None
    return introspect.is_exactly(chance, int, float) and chance in (0, 1)


def to_watch(subject: Subject) -> list[tuple[object, Finding]]:
    """Generators inside libraries' objects, of which only a run can tell whether samples come from them."""
    if (
        NAME in settings.ignore
        or any("seed" in word for word in subject.reach.live_words)
        or not (outcome := _outcome(subject))
    ):
        return []
    found: dict[int, tuple[object, Finding]] = {}
    classes: dict[int, list[object]] = {}
    for node in subject.live_nodes():
        cls = type(node.obj)
        if callable(node.obj) or origins.is_users_code(cls) or scope.is_foundation(introspect.package_name(cls)):
            continue
        if id(cls) not in classes:  # A forked worker also copies a generator that the class has.
            classes[id(cls)] = [
                v
                for base in introspect.mro(cls)
                for v in introspect.class_dict(base).values()
                if subject.is_forked and kinds.is_generator(v)
            ]
        own = [value for value in instance_dict(node.obj).values() if kinds.is_generator(value)]
        for generator in own or classes[id(cls)]:
            whole = recognisable(node)
            fix = (
                "In a worker_init_fn, seed it with torch.utils.data.get_worker_info().seed, as its "
                "library's manual says."
            )
            what = f"{introspect.short_name(whole.obj)} with a random generator"
            found.setdefault(
                id(generator), (generator, Finding(NAME, "warning", whole.path, what, outcome, fix, place_of(whole)))
            )
    return [entry for key, entry in found.items() if key not in kinds.of_the_process()]


def _outcome(subject: Subject) -> str:
    is_persistent = instance_dict(subject.loader).get("persistent_workers") is True
    repeats = ["every worker"] * (subject.num_workers > 1) + ["every epoch"] * (not is_persistent)
    return f"It is copied with its state, so it draws the same numbers in {' and '.join(repeats)}." if repeats else ""
