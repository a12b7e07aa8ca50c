"""In a child: IPython's `display`, which sends its objects to the notebook. `plt.show()` ends in it too."""

from __future__ import annotations

import base64
import importlib
import io
from collections.abc import Callable
from typing import Any

# It is given an object's forms by their MIME types, and their metadata. A child's `Output` sets it.
send: Callable[[dict[str, Any], dict[str, Any]], None] | None = None


def display(*objects: Any, raw: bool = False, metadata: dict[str, Any] | None = None, **unused: object) -> None:
    for obj in objects:
        if send is None:
            print(obj)
        elif not raw and not any(name.startswith(("_repr_", "savefig")) for name in dir(type(obj))):
            send({"text/plain": repr(obj)}, {})  # Importing IPython takes a second.
        elif raw:
            send(obj, metadata or {})
        else:
            forms, described = importlib.import_module("IPython.core.formatters").DisplayFormatter().format(obj)
            if hasattr(type(obj), "savefig"):
                obj.savefig(picture := io.BytesIO(), format="png", bbox_inches="tight")
                forms["image/png"] = base64.b64encode(picture.getvalue()).decode()
            send(forms, described | (metadata or {}))
