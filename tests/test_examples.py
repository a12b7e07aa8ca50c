"""The examples in the README and the manual run, and print what the pages say. `...` stands for any text."""

import re

import pytest
from test_manual import ROOT, read

EXAMPLE = re.compile(r"(?<!<!-- not run -->\n)```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)
TASKS = ["workers", "magic", "bad-samples", "inside", "speed", "memory", "repeating"]


def words(text):
    return " ".join(re.sub(r"cell \d+", "cell N", text).split())


def run_examples(kernel, page):
    examples = EXAMPLE.findall(read(ROOT / page))
    assert any(output for _, output in examples)
    for source, output in examples:
        result = kernel.execute(source)
        shown = result.error or result.text
        assert not result.error or "Error" in output, f"{source}\n{result.text}"
        assert re.search(".*".join(map(re.escape, words(output).split("..."))), words(shown)), f"{source}\n{shown}"


@pytest.mark.parametrize("task", TASKS)
def test_a_page_of_the_manual(spawn, task):
    run_examples(spawn, f"docs/{task}.md")


@pytest.mark.own_kernel
def test_the_readme(new_kernel):
    run_examples(new_kernel(extension=False), "README.md")


def test_the_chinese_readme_has_the_same_examples():
    assert EXAMPLE.findall(read("README.zh-CN.md")) == EXAMPLE.findall(read("README.md"))
