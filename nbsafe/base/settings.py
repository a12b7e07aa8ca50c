"""The options in force. `%config NbSafe` writes them; everything else reads them."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class Settings:
    """The options with their defaults. `notebook/options.py` describes each."""

    repair: bool = True
    reuse_workers: bool = True
    idle_seconds: float = 600.0
    max_output_lines: int = 1000
    max_worker_deaths: int = 3
    stall_seconds: float = 30.0
    fork_warm_workers: bool = True
    seed_batches: bool = False
    import_modules: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()


settings = Settings()
