import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.models.hub import put, stand_in, use_local_cache

ROOT = Path(__file__).parents[2]


@pytest.fixture
def example(device):
    pytest.importorskip("laspy")
    pytest.importorskip("matplotlib").use("agg")
    if device.type != "cpu":
        pytest.skip("files are read onto the CPU")
    return runpy.run_path(ROOT / "examples/draw_features.py")


def test_the_colours_are_the_principal_components(example):
    hidden = torch.randn(3000, 3) * torch.tensor([9.0, 3, 1])
    features = hidden @ torch.linalg.qr(torch.randn(20, 3)).Q.T + 0.01 * torch.randn(3000, 20) + 5
    colours = example["principal_colours"](features)
    assert colours.min() == 0 and colours.max() == 1
    assert (torch.cat([hidden, colours], dim=1).T.corrcoef().diagonal(3).abs() > 0.98).all()


@pytest.mark.parametrize(("variant", "columns", "by_name"), [("sonata", 9, True), ("utonia", 3, False)])
def test_it_draws_a_scan(example, variant, columns, by_name, tmp_path, monkeypatch):
    from matplotlib.image import imread

    np.save(tmp_path / "scan.npy", torch.rand(2000, columns).double().numpy() * 0.4 + 100)
    file = put(stand_in(variant, 9), use_local_cache(tmp_path / "hub", monkeypatch)("facebook/sonata") / "sonata.pth")
    arguments = variant if by_name else file, tmp_path / "scan.npy", "--out", tmp_path / "out.png"
    monkeypatch.setattr(sys, "argv", ["draw_features.py", *map(str, arguments), "--variant", variant])
    example["main"]()
    pixels = imread(tmp_path / "out.png")[:, :, :3].reshape(-1, 3)
    coloured = pixels[pixels.min(1) < 0.99]
    assert np.linalg.eigvalsh(np.cov(coloured.T)).min() > 0.01  # The colours span all three axes.
