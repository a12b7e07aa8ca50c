"""What the rules look at: a loader or a dataset, and all that its workers would get."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from nbsafe.base import compat, introspect, origins
from nbsafe.base.findings import BadArgument, Finding
from nbsafe.base.introspect import instance_dict, is_a
from nbsafe.base.reductions import Refusal
from nbsafe.base.settings import settings
from nbsafe.checks import fixes
from nbsafe.checks.first_use import is_opened_on_first_use
from nbsafe.checks.refusals import place_of, recognisable, refused, warning_at
from nbsafe.graph.walk import Node, Reach
from nbsafe.transport import obstacles
from nbsafe.transport.reach import reach_of

# Samplers stay in the kernel.
CROSSING = ("dataset", "collate_fn", "worker_init_fn")
_READ_BY_NBSAFE = (*CROSSING, "num_workers", "persistent_workers", "_dataset_kind", "_iterator")
_KIND_OF_A_STREAM = 1
# Set on the loaders that the tools make for themselves.
TRIAL = "_nbsafe_is_trial"
# Set on those that give a sample up after `stall_seconds`.
GIVES_UP = "_nbsafe_gives_up"
ELSEWHERE = "on Windows, macOS and Python 3.14"


@dataclass
class Subject:
    """A loader or a dataset, with all that can be reached from the parts that its workers get."""

    name: str
    loader: Any
    roots: dict[str, Any]
    reach: Reach
    start_method: str
    num_workers: int
    # The ids of objects that pickling really met, though they lie behind a `__getstate__`.
    met: set[int] = field(default_factory=set)
    # True for `nbsafe.check`, whose user also wants to hear what would go wrong on other platforms.
    is_asked_for: bool = False

    @classmethod
    def of(cls, target: object, *, exhaustive: bool = False) -> Subject:
        if is_loader(target):
            loader, name = loader_in(target, "check"), origins.name_of(target, "the DataLoader")
            roots = {f".{part}": instance_dict(loader).get(part) for part in CROSSING}
            workers = workers_of(loader)
        else:
            name = origins.name_of(target, "the dataset")
            loader, roots, workers = None, {name.removeprefix("the "): target}, 2
        return cls(name, loader, roots, reach_of(roots, exhaustive=exhaustive), start_method(loader), workers)

    @property
    def dataset(self) -> Any:
        return next(iter(self.roots.values()))

    @property
    def loader_in_code(self) -> str:
        return in_code(self.name)

    @property
    def dataset_in_code(self) -> str:
        return origins.name_of(self.dataset, f"{self.loader_in_code}.dataset")

    @property
    def is_stream(self) -> bool:
        return is_stream(self.loader) or is_a(self.dataset, sys.modules["torch.utils.data"].IterableDataset)

    def update_command(self, *changes: str) -> str:
        return f"`{fixes.imports_for('nbsafe')}nbsafe.update({', '.join([self.loader_in_code, *changes])})`"

    @property
    def is_forked(self) -> bool:
        return self.start_method == "fork"

    def live_nodes(self) -> Iterator[Node]:
        return (node for node in self.reach.nodes if not node.is_dormant)

    def crossing_nodes(self) -> Iterator[Node]:
        """Yield the nodes that are sure to be pickled."""
        return (node for node in self.live_nodes() if not node.is_guarded or id(node.obj) in self.met)

    @functools.cached_property
    def obstacles(self) -> list[tuple[Node, Refusal]]:
        found = [(node, refusal) for node in self.crossing_nodes() if (refusal := obstacles.foreseen(node.obj))]
        return [(node, refusal) for node, refusal in found if self.made_again(node) is None]

    def made_again(self, node: Node) -> object | None:
        """Return the object of which this is a part, if the dataset opens that on first use and a look at a sample has
        done so. A handle that may have emptied its file, or has changes pending, does not count.
        """
        refusal = obstacles.foreseen(node.obj)
        if refusal and not obstacles.may_be_opened_again(node.obj, refusal):
            return None
        return whole.obj if is_opened_on_first_use(whole := recognisable(node), self.reach) else None

    def repair(self, rule: str, node: Node, what: str, done: str, fix: str) -> Finding:
        """Make the finding for something that stock spawn cannot send, and nbsafe can."""
        if not settings.repair:
            outcome = f"Workers {ELSEWHERE} cannot be given it, and NbSafe.repair is off."
            return warning_at(node, rule, what, (outcome), (fix))
        outcome = f"Forked workers inherit it, but {ELSEWHERE} it needs nbsafe." if self.is_forked else done
        return Finding(rule, "repair", node.path, what, outcome, fix, place_of(node))

    def refusal(self, node: Node, refusal: Refusal) -> Finding:
        finding = refused(node, refusal)
        if not self.is_forked:
            return finding
        outcome = f"{refusal.reason} Forked workers inherit it, but {ELSEWHERE} workers would not start."
        return Finding(finding.rule, "warning", finding.path, finding.what, outcome, finding.fix, finding.place)


def in_code(name: str) -> str:
    """Return a loader's name for a line to paste. If it has none, `loader` would not do: that may be another one."""
    return name if name.isidentifier() else "your_loader"


def is_loader(obj: object) -> bool:
    module = sys.modules.get("torch.utils.data.dataloader")
    return is_a(_unwrapped(obj), getattr(module, "DataLoader", ()))


def as_data_loader(given: Any) -> Any:
    """Return what torch's iterator was given, if it is a DataLoader. If not, return one with the same parts.

    The iterator takes any object that has a DataLoader's attributes, and fastai gives it one of its own.
    """
    cls: Any = sys.modules["torch.utils.data.dataloader"].DataLoader
    if is_a(given, cls):
        return given
    loader = cls.__new__(cls)
    vars(loader).update({name: getattr(given, name, None) for name in _READ_BY_NBSAFE})
    vars(loader)["_DataLoader__multiprocessing_context"] = getattr(given, "multiprocessing_context", None)
    return loader


def is_stream(loader: object) -> bool:
    """Whether workers iterate the loader's dataset, and are given no indices."""
    return instance_dict(loader).get("_dataset_kind") == _KIND_OF_A_STREAM


def _unwrapped(loader: object) -> object:
    """Return the loader that does the work, which accelerate's loaders wrap."""
    return instance_dict(loader).get("base_dataloader", loader)


def is_trial(loader: object) -> bool:
    return TRIAL in instance_dict(loader)


def loader_in(target: object, caller: str) -> Any:
    if not is_loader(target):
        raise BadArgument(f"nbsafe.{caller} needs a DataLoader, not {type(target).__name__}")
    return _unwrapped(target)


def workers_of(loader: object) -> int:
    count = instance_dict(_unwrapped(loader)).get("num_workers", 0)
    return int(count) if introspect.package_name(count) in ("builtins", "numpy") and count else 0


def start_method(loader: object = None) -> str:
    context = instance_dict(loader).get("_DataLoader__multiprocessing_context")
    if context is not None and type(name := introspect.attribute(context, "_name")) is str:
        return name
    return compat.default_start_method()
