"""Changes to other people's code that can be undone, and that can wait for a module's import."""

from __future__ import annotations

import contextlib
import sys
import threading
import types
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from typing import Any, TypeVar

from nbsafe.base.introspect import MISSING

OnImport = Callable[[types.ModuleType], None]
Function = TypeVar("Function", bound=Callable[..., Any])


def unseen_by_warnings(function: Function) -> Function:
    """Make `warnings` pass over a wrapper's frames, so that a warning from inside names the same line as without it.

    It does so for a file whose name holds "importlib" and "_bootstrap", and there is no other way to ask for it.
    """
    function.__code__ = function.__code__.replace(co_filename="<nbsafe, hidden like importlib._bootstrap>")
    return function


class Patches:
    """A set of changes that are undone together, the latest first."""

    def __init__(self) -> None:
        self._undo = contextlib.ExitStack()
        self._watcher = _ImportWatcher()

    def on_undo(self, action: Callable[..., object], *args: Any) -> None:
        self._undo.callback(action, *args)

    def set(self, owner: object, name: str, value: object) -> None:
        before = vars(owner).get(name, MISSING)
        setattr(owner, name, value)

        def restore() -> None:
            # If another library has wrapped ours since, taking ours out would take theirs with it.
            if vars(owner).get(name) is not value:
                return
            if before is MISSING:
                delattr(owner, name)
            else:
                setattr(owner, name, before)

        self.on_undo(restore)

    def add_to(self, items: list[Any], item: object, *, first: bool = False) -> None:
        items.insert(0 if first else len(items), item)

        def remove() -> None:
            if item in items:
                items.remove(item)

        self.on_undo(remove)

    def when_imported(self, name: str, action: OnImport) -> None:
        """Run `action` on the module now, or as soon as something else has imported it."""
        if (module := sys.modules.get(name)) is not None:
            action(module)
            return
        self._wait_for(name).append(action)

    def before_import(self, name: str, action: Callable[[], None]) -> None:
        """Run `action` when the module begins to run. If it has been imported already, that is never."""
        if name not in sys.modules:
            self._wait_for(name)
            self._watcher.before.setdefault(name, []).append(action)

    def _wait_for(self, name: str) -> list[OnImport]:
        if self._watcher not in sys.meta_path:
            self.add_to(sys.meta_path, self._watcher, first=True)
        return self._watcher.waiting.setdefault(name, [])

    def undo(self) -> None:
        self._watcher.waiting.clear()
        self._watcher.before.clear()
        self._undo.close()


class _ImportWatcher:
    """A finder that finds nothing itself, and wraps the loaders of the modules that are waited for."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[OnImport]] = {}
        self.before: dict[str, list[Callable[[], None]]] = {}
        # Colab's finder for cv2 asks all the others too, and so comes back to this one.
        self._being_asked: set[tuple[int, str]] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: types.ModuleType | None = None
    ) -> ModuleSpec | None:
        question = threading.get_ident(), name
        if name not in self.waiting or question in self._being_asked:
            return None
        self._being_asked.add(question)
        try:
            finders = [each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec")]
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._being_asked.remove(question)
        if spec is not None and spec.loader is not None:
            spec.loader = _WatchedLoader(spec.loader, self)  # type: ignore[assignment]
        return spec


class _WatchedLoader:
    """Stands in for a loader until the module runs; the module itself only ever sees the real one."""

    def __init__(self, loader: Any, watcher: _ImportWatcher) -> None:
        self._loader, self._watcher = loader, watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._loader
        for first in self._watcher.before.pop(name, ()):
            first()
        self._loader.exec_module(module)
        for action in self._watcher.waiting.pop(name, ()):
            action(sys.modules[name])
