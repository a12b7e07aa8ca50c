"""One rule a file. A file's docstring is the rule's page in the manual, and its examples run as tests."""

from __future__ import annotations

from types import ModuleType

from nbsafe.checks.rules import (
    cannot_cross,
    copied_generator,
    gpu_tensor,
    heavy_dataset,
    lambdas,
    lossy_pickle,
    lost_cache,
    lost_writes,
    mixed_dtypes,
    notebook_definition,
    open_handle,
    rebound_dataset,
    rebound_sampler,
    redefined_class,
    refused_handle,
    repeated_stream,
    stale_workers,
    uncarried_state,
)

RULES: dict[str, ModuleType] = {
    rule.NAME: rule
    for rule in (
        lambdas,
        open_handle,
        refused_handle,
        cannot_cross,
        gpu_tensor,
        notebook_definition,
        repeated_stream,
        copied_generator,
        redefined_class,
        mixed_dtypes,
        rebound_sampler,
        rebound_dataset,
        stale_workers,
        uncarried_state,
        lossy_pickle,
        lost_cache,
        lost_writes,
        heavy_dataset,
    )
}
