"""Definitions from a notebook, written by %%worker_safe.

The file is named after its text and checkpoints may refer to it: do not edit or rename
it.
"""

from __nbsafe__.from__main__f81b119432152fee import Base

OFFSET = 5


class Shifted(Base):
    def forward(self, x):
        return x * self.scale + OFFSET
