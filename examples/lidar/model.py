"""The network, its checkpoint, and classifying a scan of any size with it."""

import pickle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data

from lidar.features import NUM_FEATURES, features, turned
from lidar.scans import CLASS_NAMES, InputError, atomically
from pointgraph import PointUNet
from pointgraph.tiling import map_tiles

FORMAT = 1
_VIEWS = 4  # Each turn of a tile falls on another voxel grid, and the views vote.
SETTINGS: dict[str, Any] = {
    "in_channels": NUM_FEATURES,
    "out_channels": len(CLASS_NAMES),
    "voxel_size": 0.3,
    "channels": [32, 48, 64, 96],
    "depths": [1, 1, 2, 2],
    "decoder_depths": 1,
    "head_size": 8,
    "stride": 2.4,
}


def save(model: PointUNet, folder: Path) -> None:
    """Write the checkpoint in one step, so that an interrupted run leaves the last one whole."""
    with atomically(folder / "model.pt") as temporary:
        torch.save({"format": FORMAT, "settings": SETTINGS, "weights": model.state_dict()}, temporary)


def load(folder: Path, device: torch.device) -> PointUNet:
    """The model that `save` wrote."""
    path = folder / "model.pt"
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except (RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise InputError(f"{path} is damaged or not a checkpoint") from error
    if not isinstance(checkpoint, dict) or checkpoint.get("format") != FORMAT:
        raise InputError(f"{path} is not a checkpoint of this example in format {FORMAT}")
    model = PointUNet(**checkpoint["settings"])
    model.load_state_dict(checkpoint["weights"])
    return model.to(device)


def classify(model: PointUNet, scan: Data, device: torch.device, progress: bool = False) -> Tensor:
    """`(N,)` classes, worked out on overlapping tiles."""

    def classify_tile(rows: Tensor) -> Tensor:
        pos, returns = scan.pos[rows] - scan.pos[rows[0]], scan.returns[rows]
        views = (turned(pos, 2.4 * view, mirror=view % 2 == 1) for view in range(_VIEWS))
        votes = [model(features(view, returns).to(device), view.to(device)).softmax(1) for view in views]
        return torch.stack(votes).sum(0).argmax(1).byte()

    model.eval()
    return map_tiles(classify_tile, scan.pos[:, :2], max_points=400_000, overlap=20.0, progress=progress)
