import pytest


def pytest_itemcollected(item):
    if item.path.name in (
        "corrupt-and-slow.ipynb",
        "imagefolder-lambda.ipynb",
        "less-memory.ipynb",
        "to-torchrun.ipynb",
    ):
        item.add_marker(pytest.mark.ecosystem)
