"""Definitions from a notebook, written by %%worker_safe layers.

Running that cell again replaces this file, unless the file has been edited.
"""
# nbsafe-sha256: a42650d9493b1923

import torch


class Doubling(torch.nn.Module):
    def forward(self, x):
        return 2 * x
