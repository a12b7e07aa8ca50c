"""A tensor or model on a GPU that the dataset or `collate_fn` can reach.

Forked workers cannot use CUDA once the notebook has. Spawned workers each take a CUDA context of their own,
and on Windows sharing a tensor has zeroed the notebook's copy, so there no worker starts.

Bad (needs a GPU):

```python
features = torch.ones(4, 2, device="cuda")
list(DataLoader(TensorDataset(features), num_workers=2))
```

Good:

```python
features = torch.ones(4, 2)
device = "cuda" if torch.cuda.is_available() else "cpu"
[batch.to(device) for (batch,) in DataLoader(TensorDataset(features), num_workers=2)]
```
"""

from __future__ import annotations

import sys
from collections.abc import Iterator

from nbsafe.base import introspect
from nbsafe.base.findings import Finding
from nbsafe.base.introspect import is_tensor
from nbsafe.checks import fixes
from nbsafe.checks.refusals import place_of
from nbsafe.checks.subject import Subject
from nbsafe.graph.walk import Node
from nbsafe.transport import obstacles

NAME = "gpu-tensor"


def check(subject: Subject) -> Iterator[Finding]:
    reported = set()
    for node in subject.live_nodes():
        if not (device := obstacles.on_a_device(node.obj)):
            continue
        models = [link for link in node.lineage() if introspect.is_a(link.obj, sys.modules["torch"].nn.Module)]
        holder = models[-1] if models else node
        if id(holder) in reported:
            continue
        reported.add(id(holder))
        what = f"{'model' if models else 'tensor'} on {device}"
        refusal = obstacles.device_refusal(device)
        if subject.is_forked:
            outcome = "A forked worker cannot use the GPU once the notebook has, and fails when it touches this."
        else:
            outcome = refusal.reason if refusal else "Each worker takes its own share of the GPU's memory to use it."
        is_error = refusal is not None and not subject.is_forked and not node.is_guarded
        fix = obstacles.GPU_FIX + (f" Here that is `{command}`." if (command := _code_to_move(holder)) else "")
        yield Finding(NAME, "error" if is_error else "warning", holder.path, what, outcome, fix, place_of(holder))


def _code_to_move(node: Node) -> str:
    """Return a line that moves a tensor or model to the CPU, or nothing if no such line would be safe."""
    parent = node.parent
    if parent and introspect.is_a(parent.obj, tuple):
        are_tensors = type(parent.obj) is tuple and all(map(is_tensor, parent.obj))
        it = fixes.expression_of(parent) if are_tensors and parent.step in ("attribute", "global") else ""
        return it and f"{it} = tuple(each.cpu() for each in {it})"
    it = fixes.expression_of(node)
    if is_tensor(node.obj):
        return it and f"{it} = {it}.cpu()"
    # A model moves in place, and the notebook may be training this very one. So it is copied, and a global is left.
    return f"{fixes.imports_for('copy')}{it} = copy.deepcopy({it}).cpu()" if it and node.step != "global" else ""
