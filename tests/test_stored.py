"""State dicts saved by a release load strictly, and give the outputs that they gave."""

from pathlib import Path

import pytest
import torch

import pointgraph as pg
from tests import cases
from tests.reference import close

NAMES = ["block-rope", "block-relative", "block-edge_dim", "block-conv", "conv-edges", "unet-ragged"]
NAMES += ["encoder-ragged", "encoder_layer-ragged", "decoder-ragged"]
BUILDERS = {name: lambda name=name: cases.build(name) for name in NAMES} | {
    "point encoder": lambda: pg.PointEncoder(
        16, 3, 0.2, (16, 16), 1, head_size=8, neighborhoods=[pg.KNN(4), pg.Global()]
    ),
    "patches": lambda: pg.PatchEmbedding(16, 8, 3, 4),
    "fourier": lambda: pg.FourierEmbedding(8),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_release_0_1(name, device):
    stored = torch.load(Path(__file__).parent / "stored/state_dicts_0.1.pt", map_location=device)[name]
    module = BUILDERS[name]().eval()
    module.load_state_dict(stored["weights"], strict=True)
    out = module(stored["x"], **stored["keywords"])
    close(out if torch.is_tensor(out) else out.x, stored["out"])
