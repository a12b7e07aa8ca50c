"""The loaders that a notebook builds, each judged when it is used, since that is when its workers start."""

from __future__ import annotations

from dataclasses import dataclass

from nbsafe.cli.flow.crossing import crossing
from nbsafe.cli.flow.extension import Extension
from nbsafe.cli.flow.values import (
    NONE,
    Arguments,
    Collection,
    Constant,
    Definition,
    Handle,
    Instance,
    Value,
    options,
)
from nbsafe.cli.flow.verdicts import verdict_on
from nbsafe.cli.results import Place, StaticFinding

_PARAMETERS = (
    *("dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "num_workers", "collate_fn"),
    *("pin_memory", "drop_last", "timeout", "worker_init_fn", "multiprocessing_context"),
)
_FORK = Constant("fork")


@dataclass
class _Loader:
    place: Place
    extension_when_built: Extension
    name: str = ""
    is_judged: bool = False


class Loaders:
    def __init__(self) -> None:
        self.extension = Extension()
        self.start_method: Value = Constant("spawn")
        self._loaders: dict[Instance, _Loader] = {}
        # One cause is told once, however many loaders share it.
        self._findings: dict[tuple[Place, str, str], StaticFinding] = {}

    @property
    def findings(self) -> list[StaticFinding]:
        return sorted(self._findings.values())

    def build(self, loader: Instance, arguments: Arguments) -> None:
        loader.attributes.update(arguments.named(_PARAMETERS))
        self._loaders[loader] = _Loader(arguments.place, self.extension)

    def name(self, value: Value, name: str) -> None:
        for option in options(value):
            if isinstance(option, Instance) and option in self._loaders:
                self._loaders[option].name = self._loaders[option].name or name

    def use(self, value: Value) -> None:
        for option in options(value):
            if isinstance(option, Instance) and option in self._loaders:
                self._judge(option, [self.extension])

    def hand_over(self, value: Value) -> None:
        """Code that the checker cannot see gets `value`, and is taken to use the loaders in it."""
        self.use(value)
        for item in value.items.values() if isinstance(value, Collection) else ():
            self.use(item)

    def judge_the_unused(self) -> None:
        """Their use may lie anywhere after they were built, so they have the benefit of the doubt."""
        for loader, record in self._loaders.items():
            if not record.is_judged:
                self._judge(loader, [record.extension_when_built, self.extension])

    def _judge(self, loader: Instance, extensions: list[Extension]) -> None:
        record = self._loaders[loader]
        record.is_judged = True
        if not self._spawns_workers(loader):
            return
        for path, value, _ in crossing(loader):
            assert isinstance(value, (Definition, Handle))
            verdicts = [verdict_on(value, extension) for extension in extensions]
            if all(verdicts) and (verdict := verdicts[-1]):
                rule, what, outcome, fix = verdict
                path = (record.name or "DataLoader(...)") + path
                finding = StaticFinding(value.place, rule, what, path, record.place, outcome, fix)
                self._findings.setdefault((value.place, rule, what), finding)

    def _spawns_workers(self, loader: Instance) -> bool:
        context = loader.attributes.get("multiprocessing_context", NONE)
        if _FORK in options(self.start_method if context == NONE else context):
            return False
        counts = [
            count.value for count in options(loader.attributes.get("num_workers", NONE)) if isinstance(count, Constant)
        ]
        return any(isinstance(count, (int, float)) and count >= 1 for count in counts)
