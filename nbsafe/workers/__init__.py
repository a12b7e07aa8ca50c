"""Warm processes: start, lend, reset, retire; their output and their crashes."""
