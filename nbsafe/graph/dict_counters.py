"""Until Python 3.13 a dict counts its changes in its own struct. Reading that is far quicker than comparing it."""

from __future__ import annotations

import ctypes
import sys

ARE_KEPT = sys.version_info < (3, 13) and sys.maxsize > 1 << 32
# All of the address space as 64-bit words. Only the counters of dicts that the reader holds may be read.
WORDS = memoryview((ctypes.c_char * (sys.maxsize >> 12 << 3)).from_address(0)).cast("B").cast("Q")
# The counter's place in a dict, in bytes.
OFFSET = object.__basicsize__ + 8
