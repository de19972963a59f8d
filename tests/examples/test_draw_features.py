import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.models.ptv3_cases import CASES, state_dict

ROOT = Path(__file__).parents[2]


@pytest.fixture
def example(device):
    pytest.importorskip("laspy")
    pytest.importorskip("matplotlib").use("agg")
    if device.type != "cpu":
        pytest.skip("files are read onto the CPU")
    return runpy.run_path(ROOT / "examples/draw_features.py")


def saved(name, in_channels, path):
    shapes = {
        key: [*shape[:-1], in_channels] if re.search(r"stem\.(conv|linear)\.weight", key) else shape
        for key, shape in CASES[name]["shapes"].items()
    }
    torch.save({"config": CASES[name]["config"], "state_dict": state_dict(shapes)}, path)
    return path


def test_the_colours_are_the_principal_components(example):
    hidden = torch.randn(3000, 3) * torch.tensor([9.0, 3, 1])
    features = hidden @ torch.linalg.qr(torch.randn(20, 3)).Q.T + 0.01 * torch.randn(3000, 20) + 5
    colours = example["principal_colours"](features)
    assert colours.min() == 0 and colours.max() == 1
    assert (torch.cat([hidden, colours], dim=1).T.corrcoef().diagonal(3).abs() > 0.98).all()


@pytest.mark.parametrize(("variant", "columns"), [("sonata", 9), ("utonia", 3)])
def test_it_draws_a_scan(example, variant, columns, tmp_path, monkeypatch):
    from matplotlib.image import imread

    np.save(tmp_path / "scan.npy", torch.rand(2000, columns).double().numpy() * 0.4 + 100)
    arguments = saved(variant, 9, tmp_path / "model.pth"), tmp_path / "scan.npy", "--out", tmp_path / "out.png"
    monkeypatch.setattr(sys, "argv", ["draw_features.py", *map(str, arguments), "--variant", variant])
    example["main"]()
    pixels = imread(tmp_path / "out.png")[:, :, :3].reshape(-1, 3)
    coloured = pixels[pixels.min(1) < 0.99]
    assert np.linalg.eigvalsh(np.cov(coloured.T)).min() > 0.01  # The colours span all three axes.


def test_the_manuals_functions(tmp_path):
    names = {}
    for block in re.findall(r"(?ms)^```python\n(.*?)^```", (ROOT / "docs/ptv3.md").read_text())[:2]:
        exec(block, names)
    scan = torch.rand(500, 3).double() + 6e6, torch.randint(256, (500, 3)), torch.randn(500, 3)
    labels = names["label"](saved("ptv3-1.5.1", 6, tmp_path / "model_best.pth"), *scan)
    assert labels.shape == (500,) and 1 < len(labels.unique()) <= 5
    assert names["describe"](saved("sonata", 9, tmp_path / "sonata.pth"), *scan).shape == (500, 64)
