"""What users call: `check`, `compare`, `tune`, `update` and `per_worker`."""
