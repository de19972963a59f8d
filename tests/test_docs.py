"""Every code block in the README, the manual and the docstrings runs."""

import doctest
import importlib
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import pointgraph as pg
from tests.models.hub import put, stand_in, use_local_cache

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
            is_slow = re.search(r"torch\.compile|to_onnx|import peft", "".join(plain)) is not None
            yield pytest.param(plain, id=page.name, marks=[pytest.mark.slow] * is_slow)
        if plain != everything:
            yield pytest.param(everything, id=f"{page.name} with torch_cluster", marks=pytest.mark.cluster)


def provide_checkpoints(hub):
    """Small stand-ins for the files that the pages load."""
    sonata = pg.PointTransformerV3(9, None, 0.02, (16,) * 5, 1, variant="sonata")
    put(sonata.state_dict(), hub("facebook/sonata") / "sonata.pth")
    entry = pg.list_pretrained()["ptv3_scannet"]
    for path in hub(entry.repository) / entry.file, Path("model_best.pth"):
        put(stand_in("ptv3-1.5.1", 6, classes=20), path)


def provide_tiles():
    """Dark ground, and bright roofs above half of it."""
    import laspy

    for name in "a.laz", "b.laz", "new.laz":
        tile, (x, y) = laspy.create(point_format=3), (10 * torch.rand(2, 200)).numpy()
        tile.x, tile.y, tile.z = x, y, 4.0 * (x > 5)
        tile.red = tile.green = tile.blue = np.where(x > 5, 60_000, 5_000)
        tile.classification = np.where(x > 5, 6, 2) * (name != "new.laz")
        tile.write(name)


def check_fine_tuning(program, names):
    from pointgraph.io import read_las

    assert len(program[0].splitlines()) <= 25
    labelled = read_las("labelled.laz", ["classification"])
    assert (labelled.classification == torch.where(labelled.pos[:, 2] > 2, 6, 2)).float().mean() > 0.9
    assert pg.from_pretrained("tuned").predict(names["scans"][2]).argmax(1).equal(labelled.classification.long())
    released, merged = (pg.from_pretrained(source).state_dict() for source in ("sonata", "merged"))
    adapted = {key.split(".", 4)[-1] for key in released if not released[key].equal(merged[key])}
    assert adapted == {"attn.qkv.weight", "attn.proj.weight"}


@pytest.mark.parametrize("program", list(programs()))
def test_python_blocks(program, device, tmp_path, monkeypatch):
    if "pointgraph.io" in "".join(program):
        pytest.importorskip("laspy")
        if device.type != "cpu":
            pytest.skip("files are read onto the CPU")
    if "import plot" in "".join(program):
        pytest.importorskip("matplotlib").use("agg")
    for package in re.findall(r"import (vesin|lightning|peft)", "".join(program)):
        pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    if re.search(r"from_pretrained|from_checkpoint", "".join(program)):
        provide_checkpoints(use_local_cache(tmp_path / "hub", monkeypatch))
    if is_fine_tuning := '"new.laz"' in program[0]:
        provide_tiles()
    names = {}
    for block in program:
        exec(block, names)
    assert "torch" in names
    if is_fine_tuning:
        check_fine_tuning(program, names)


def test_commands_name_what_exists():
    text, makefile = "".join(page.read_text() for page in PAGES), (ROOT / "Makefile").read_text()
    assert all(f"\n{target}:" in makefile for target in re.findall(r"(?m)(?:^|`)make ([\w-]+)", text))
    assert all((ROOT / path).exists() for path in re.findall(r"(?:examples|docs)/[\w/-]+\.\w+", text))


@pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.stem)
def test_docstrings(source):
    module = importlib.import_module(".".join(source.relative_to(ROOT).with_suffix("").parts))
    failed, attempted = doctest.testmod(module, extraglobs={"torch": torch})
    assert attempted and not failed
