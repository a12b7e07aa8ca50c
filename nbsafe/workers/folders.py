"""The temporary folder of each worker."""

from __future__ import annotations

import os
import secrets
import shutil
import sys
import tempfile

_LONGEST_PARENT = 60
_not_removed: set[str] = set()


def name_folder() -> str:
    """Choose a worker's temporary folder. The kernel names it, and so can remove it however the worker ends."""
    try:
        parent = tempfile.gettempdir()
    except FileNotFoundError:  # every candidate is full
        parent = "/tmp"
    # A socket's path has room for about 100 bytes.
    fits = sys.platform == "win32" or len(os.fsencode(parent)) < _LONGEST_PARENT
    return os.path.join(parent if fits else "/tmp", f"nbsafe-{secrets.token_hex(6)}")


def remove_folders(*folders: str) -> None:
    """Remove these, and any that could not be removed earlier, as when the kernel was out of descriptors."""
    for folder in (*folders, *_not_removed):
        shutil.rmtree(folder, ignore_errors=True)
        _not_removed.discard(folder)
        if os.path.exists(folder):
            _not_removed.add(folder)
