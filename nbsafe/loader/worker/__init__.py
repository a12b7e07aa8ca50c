"""What runs inside a loader's worker, around torch's own loop."""
