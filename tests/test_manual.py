"""The manual agrees with the code."""

import re
import runpy
from pathlib import Path

import pytest

import nbsafe
from nbsafe.base.settings import Settings
from nbsafe.notebook.commands import COMMANDS

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("README*.md"), ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")]


def read(path):
    return (ROOT / path).read_text(encoding="utf-8")


def test_the_rules_page_is_current():
    assert read("docs/rules.md") == runpy.run_path(str(ROOT / "docs" / "write_rules.py"))["page"]()


def test_every_option_command_and_public_name_is_described():
    wanted = [f"| `{name}` |" for name in vars(Settings())]
    wanted += [f"`%nbsafe {command}" for command in COMMANDS] + [f"`nbsafe.{name}" for name in nbsafe.__all__]
    assert [text for text in wanted if text not in read("docs/api.md")] == []


def test_the_architecture_page_names_every_part():
    parts = {
        path.stem + "/" * path.is_dir()
        for path in (ROOT / "nbsafe").iterdir()
        if not path.name.startswith(("_", "py."))
    }
    layers = re.findall(r"(?m)^\| (`.*?) \|", read("docs/architecture.md").split("## Layers")[1].split("##")[0])
    assert set(re.findall(r"`(.*?)`", " ".join(layers))) == parts


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"(?s)```.*?```", "", read(page))
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", read(linked))
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], anchor
