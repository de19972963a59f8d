"""Every code block in the README, the manual and the docstrings runs."""

import doctest
import importlib
import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCES = [path for path in sorted((ROOT / "pointgraph").rglob("*.py")) if ">>>" in path.read_text()]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


def programs():
    for page in PAGES:
        everything = blocks(page, "python")
        plain = [block for block in everything if "torch_cluster" not in block]
        if plain:
            is_slow = re.search(r"torch\.compile|to_onnx", "".join(plain)) is not None
            yield pytest.param(plain, id=page.name, marks=[pytest.mark.slow] * is_slow)
        if plain != everything:
            yield pytest.param(everything, id=f"{page.name} with torch_cluster", marks=pytest.mark.cluster)


@pytest.mark.parametrize("program", list(programs()))
def test_python_blocks(program, device, tmp_path, monkeypatch):
    if "pointgraph.io" in "".join(program):
        pytest.importorskip("laspy")
        if device.type != "cpu":
            pytest.skip("files are read onto the CPU")
    if "import plot" in "".join(program):
        pytest.importorskip("matplotlib").use("agg")
    for package in re.findall(r"import (vesin|lightning)", "".join(program)):
        pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in program:
        exec(block, names)
    assert "torch" in names


def test_commands_name_what_exists():
    text, makefile = "".join(page.read_text() for page in PAGES), (ROOT / "Makefile").read_text()
    assert all(f"\n{target}:" in makefile for target in re.findall(r"(?m)(?:^|`)make ([\w-]+)", text))
    assert all((ROOT / path).exists() for path in re.findall(r"(?:examples|docs)/[\w/-]+\.\w+", text))


@pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.stem)
def test_docstrings(source):
    module = importlib.import_module(".".join(source.relative_to(ROOT).with_suffix("").parts))
    failed, attempted = doctest.testmod(module, extraglobs={"torch": torch})
    assert attempted and not failed
