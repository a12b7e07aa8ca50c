"""Written by %%worker_safe. Checkpoints may name this file: do not edit or rename it."""

import torch


class Base(torch.nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps
