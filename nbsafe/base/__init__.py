"""What every other part builds on: findings, settings, origins, patching, and safe looks at objects."""
