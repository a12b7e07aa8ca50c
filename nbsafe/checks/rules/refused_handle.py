"""A handle that cannot safely be opened again.

It is open for writing, has changes that are not committed, is a socket or a pipe, or its file was deleted or
replaced. A second opening could damage the file or read other data, so no worker starts. Under fork, where
workers inherit it, this is a warning.

Bad:

```python
class Logged(Dataset):
    def __init__(self):
        self.log = open("seen.txt", "w")
    def __len__(self):
        return 2
    def __getitem__(self, i):
        print(i, file=self.log)
        return i

list(DataLoader(Logged(), num_workers=2))
```

Good:

```python
with open("seen.txt", "w") as log:
    for batch in DataLoader(range(2), num_workers=2):
        print(batch, file=log)
```
"""

from __future__ import annotations

from collections.abc import Iterator

from nbsafe.base.findings import Finding
from nbsafe.checks.subject import Subject

NAME = "refused-handle"


def check(subject: Subject) -> Iterator[Finding]:
    return (subject.refusal(node, refusal) for node, refusal in subject.obstacles if refusal.rule == NAME)
