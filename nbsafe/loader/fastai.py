"""Keep the number of workers that the user gave to fastai.

On macOS, and in a notebook on Windows, fastai sets that number to 0 without a word, because stock workers would fail.
Where the user gave no number, fastai's own choice stays.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from nbsafe.base.patching import Patches
from nbsafe.base.settings import settings

_IS_DEFAULT = "_nbsafe_has_default_workers"


def install(patches: Patches) -> None:
    patches.when_imported("fastai.data.load", lambda module: _wrap(patches, module.DataLoader, _keep_count))
    patches.when_imported("fastai.data.core", lambda module: _wrap(patches, module.TfmdDL, _note_default))


def _wrap(patches: Patches, cls: Any, around: Callable[[Callable[[], None], Any, int | None], None]) -> None:
    stock = cls.__init__
    parameters = inspect.unwrap(stock).__code__.co_varnames[1:]

    @functools.wraps(stock)
    def build(self: Any, *args: Any, **options: Any) -> None:
        count = (dict(zip(parameters, args, strict=False)) | options).get("num_workers")
        around(functools.partial(stock, self, *args, **options), self, count)

    patches.set(cls, "__init__", build)


def _note_default(build: Callable[[], None], loader: Any, count: int | None) -> None:
    """Build a `TfmdDL`, which passes a number of its own on to its base if it is given none."""
    vars(loader)[_IS_DEFAULT] = count is None
    build()


def _keep_count(build: Callable[[], None], loader: Any, count: int | None) -> None:
    is_default = vars(loader).pop(_IS_DEFAULT, False)
    build()
    if count and not is_default and settings.repair:
        loader.fake_l.num_workers = count
