"""Samples whose tensors have different dtypes in the same field.

In a worker, torch allocates the batch in the first sample's dtype. Then uint8 beside float64 raises
`input types can't be cast to the desired output type Byte`, float32 beside float64 loses precision, and
int32 beside int64 wraps. nbsafe gives the result that one process gives, but the batch's dtype still depends
on which samples meet.

Bad:

```python
samples = [{"mask": torch.zeros(2, dtype=torch.uint8)}, {"mask": torch.ones(2, dtype=torch.float64)}]
list(DataLoader(samples, batch_size=2, num_workers=2))
```

Good:

```python
samples = [{"mask": torch.zeros(2, dtype=torch.float64)}, {"mask": torch.ones(2, dtype=torch.float64)}]
list(DataLoader(samples, batch_size=2, num_workers=2))
```
"""

from __future__ import annotations

from nbsafe.base.findings import Finding

NAME = "mixed-dtypes"


def finding(field: str, dtypes_by_sample: str, result: str) -> Finding:
    return Finding(
        NAME,
        "warning",
        f"sample{field}",
        dtypes_by_sample,
        f"This batch was made {result}, as it would be without workers. Other batches may get another dtype.",
        f"Return one dtype from __getitem__, for example with torch.as_tensor(value, dtype=torch.{result}).",
    )
