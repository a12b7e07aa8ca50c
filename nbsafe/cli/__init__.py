"""The `nbsafe` command: notebook files to findings, with nothing run and torch never imported."""
