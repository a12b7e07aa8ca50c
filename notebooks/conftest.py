import pytest


def pytest_itemcollected(item):
    if item.path.name == "imagefolder-lambda.ipynb":
        item.add_marker(pytest.mark.ecosystem)
