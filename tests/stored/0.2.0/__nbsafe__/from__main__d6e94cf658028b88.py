"""Definitions from a notebook, written by %%worker_safe.

The file is named after its text and checkpoints may refer to it: do not edit or rename
it.
"""

import torch


class Base(torch.nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps
