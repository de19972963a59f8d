"""State dicts and folders saved by a release load strictly, and give the outputs that they gave."""

from pathlib import Path

import pytest
import torch
from torch_geometric.data import Data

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
SMALL_PTV3 = {"channels": (6, 6), "depths": 2, "head_size": 6, "patch_size": 16, "mlp_ratio": 1}
BUILDERS_0_2 = {
    "cross": lambda: pg.CrossAttention(
        16, 2, source_dim=5, qkv_bias=True, neighborhood=pg.KNN(4), pos_encoding="distance"
    ),
    "cross block": lambda: pg.CrossAttentionBlock(16, 2, source_dim=5, qk_norm=True, layer_scale=0.5),
    "block options": lambda: pg.TransformerBlock(
        16, 2, 1, qk_norm=True, layer_scale=0.5, gated=True, norm=torch.nn.RMSNorm
    ),
    "edge encoding": lambda: pg.Attention(
        16, 2, neighborhood=pg.Radius(0.5, smooth=True), pos_encoding=pg.EdgeEncoding(16, torch.nn.Linear(3, 4), 4)
    ),
    "voxel conv": lambda: pg.VoxelConv(16, 3),
    "unet with offsets": lambda: pg.PointUNet(16, None, 0.2, (8, 8), 1, head_size=8, offsets=True),
    **{
        variant: lambda variant=variant: pg.PointTransformerV3(
            2, 3, 0.1, **SMALL_PTV3, decoder_channels=(6,), variant=variant
        )
        for variant in ("ptv3-1.5.1", "ptv3", "sonata", "utonia")
    },
    "litept": lambda: pg.PointTransformerV3(
        2, 3, 0.1, **SMALL_PTV3, decoder_channels=(6,), variant="litept", blocks=("conv", "attention")
    ),
}
RELEASES = {"0.1": BUILDERS, "0.2": BUILDERS_0_2}


@pytest.mark.parametrize(("release", "name"), [(release, name) for release in RELEASES for name in RELEASES[release]])
def test_a_releases_state_dict(release, name, device):
    stored = torch.load(Path(__file__).parent / f"stored/state_dicts_{release}.pt", map_location=device)[name]
    module = RELEASES[release][name]().eval()
    module.load_state_dict(stored["weights"], strict=True)
    out = module(stored["x"], **stored["keywords"])
    close(out if torch.is_tensor(out) else out.x, stored["out"])


@pytest.mark.parametrize("name", ["encoder", "unet", "ptv3", "volt"])
def test_a_saved_folder(name, device):
    folder = Path(__file__).parent / "stored/saved_format_1" / name
    stored = torch.load(folder.with_suffix(".pt"), map_location=device)
    model = pg.from_pretrained(folder, **{"act": torch.tanh} if name == "unet" else {})
    assert model.class_names == ("ground", "plant", "building") and model.license == "MIT"
    close(model(model.preprocess(Data(**stored["scan"]))), stored["out"])
