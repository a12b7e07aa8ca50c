"""Keep `np.nan` the object that it is.

Pickle makes a new float of every NaN. Then `value is np.nan` is false, and a dict that has it as a key never
finds it. Asking about every object slows pickling, so it is done only for a pickle that turns out to hold a NaN.
"""

from __future__ import annotations

import importlib
import io
import math
import pickle
import re
import struct
import sys
from collections.abc import Iterable
from typing import Any

_PICKLED = re.compile(re.escape(pickle.BINFLOAT + struct.pack(">d", math.nan)))


def homes() -> dict[int, str]:
    return {id(sys.modules[name].nan): name for name in ("math", "numpy") if name in sys.modules}


def may_be_in(pickled: Any) -> bool:
    return _PICKLED.search(pickled) is not None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, home: str) -> Any:
        return importlib.import_module(home).nan


def loads(pickled: Any, buffers: Iterable[Any] = ()) -> Any:
    return _Unpickler(io.BytesIO(pickled), buffers=buffers).load()
