"""`%config NbSafe`."""

from __future__ import annotations

import sys
from typing import Any

import traitlets
from traitlets.config import Configurable

from nbsafe.base.introspect import package_of
from nbsafe.base.patching import Patches
from nbsafe.base.settings import Settings, settings
from nbsafe.state.witness import witness


class NbSafe(Configurable):
    """Options of the nbsafe extension."""

    repair = traitlets.Bool(
        Settings.repair,
        help="Send notebook code, handles and state to workers. If off, only sidecars and warnings remain.",
    ).tag(config=True)
    reuse_workers = traitlets.Bool(
        Settings.reuse_workers, help="Keep worker processes alive between epochs. If off, every epoch starts new ones."
    ).tag(config=True)
    idle_seconds = traitlets.Float(
        Settings.idle_seconds, min=0, help="How long an idle worker waits for the next epoch before it ends."
    ).tag(config=True)
    max_output_lines = traitlets.Int(
        Settings.max_output_lines, min=0, help="How many printed lines of an epoch's workers are shown."
    ).tag(config=True)
    max_worker_deaths = traitlets.Int(
        Settings.max_worker_deaths, min=0, help="How many dead workers are replaced in one epoch. With 0, none is."
    ).tag(config=True)
    stall_seconds = traitlets.Float(
        Settings.stall_seconds,
        min=0,
        help="How long a batch is awaited before a stuck worker's stack is shown, or scan gives up. 0 is never.",
    ).tag(config=True)
    fork_warm_workers = traitlets.Bool(
        Settings.fork_warm_workers,
        help="On Linux, fork warm workers from one clean process. If off, each is spawned, as on Windows and macOS.",
    ).tag(config=True)
    seed_batches = traitlets.Bool(
        Settings.seed_batches,
        help="Seed each batch by its position, so that a run is the same with any number of workers.",
    ).tag(config=True)
    import_modules = traitlets.List(
        traitlets.Unicode(), help="Your own modules or packages that workers import, in place of getting a copy."
    ).tag(config=True)
    ignore = traitlets.Union(
        [traitlets.List(traitlets.Unicode()), traitlets.Unicode()],
        default_value=[],
        help="Names of rules to turn off. 'rule:path' turns off one finding.",
    ).tag(config=True)

    @traitlets.validate("ignore")
    def _known_rules(self, proposal: Any) -> list[str]:
        from nbsafe.checks.rules import RULES

        value = proposal["value"]
        names = (
            ([value] if ":" in value else value.replace(",", " ").split()) if isinstance(value, str) else list(value)
        )
        for name in names:
            if name.partition(":")[0] not in RULES:
                # `%config` has stored it already, and would apply it again with every later option.
                self.config.NbSafe.pop("ignore", None)
                raise traitlets.TraitError(f"nbsafe has no rule {name!r}. Its rules are: {', '.join(RULES)}.")
        return names

    @traitlets.validate("import_modules")
    def _whole_packages(self, proposal: Any) -> list[str]:
        return [package_of(name.removesuffix(".py")) for name in proposal["value"]]

    @traitlets.observe(*vars(Settings()))
    def _apply(self, change: Any) -> None:
        before = settings.import_modules
        setattr(settings, change["name"], tuple(change["new"]) if type(change["new"]) is list else change["new"])
        if change["name"] == "import_modules":
            witness.start_over({*before} ^ {*change["new"]})
        if (module := sys.modules.get("nbsafe.workers.pool")) is None:
            return
        if not (settings.repair and settings.reuse_workers):
            module.pool.stop("reuse was turned off")
        elif change["name"] in ("fork_warm_workers", "import_modules"):
            module.pool.stop(f"{change['name']} was changed")


def install(patches: Patches, shell: Any) -> None:
    patches.on_undo(vars(settings).update, vars(Settings()))
    options = NbSafe(parent=shell)
    patches.add_to(shell.configurables, options)
    # `%config` applies a copy, and `%reload_ext` should find the options as they were.
    options.observe(lambda change: shell.config.NbSafe.update({change["name"]: change["new"]}), list(vars(Settings())))
