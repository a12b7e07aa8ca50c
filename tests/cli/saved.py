"""Notebook files for the checker's tests."""

import json

IMPORTS = """\
import functools, os, sys
import h5py, torch
from torch.utils.data import DataLoader, Dataset, Subset, random_split
from torchvision import datasets, transforms as T"""
LAMBDA_LOADER = "loader = DataLoader(range(4), num_workers=2, collate_fn=lambda rows: rows)"
ROWS = """\
class Rows(Dataset):
    def __init__(self, source=None):
        self.source = source"""


def document(*sources, metadata=None):
    cells = [
        {"cell_type": "code", "metadata": {}, "execution_count": None, "outputs": [], "source": s.splitlines(True)}
        for s in sources
    ]
    return {"nbformat": 4, "nbformat_minor": 5, "metadata": metadata or {}, "cells": cells}


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=1), encoding="utf-8")
    return str(path)
