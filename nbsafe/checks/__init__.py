"""Live objects to findings, one rule a file."""
