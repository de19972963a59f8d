"""The network, and classifying a scan of any size with it."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import Data

from lidar.features import NUM_FEATURES, Features, turned
from lidar.task import Task
from pointgraph import PointUNet
from pointgraph.terrain import find_noise
from pointgraph.tiling import map_tiles

Settings = dict[str, float | list[int]]
SETTINGS: Settings = {
    "voxel_size": 0.3,
    "channels": [32, 48, 64, 96],
    "depths": [1, 1, 2, 2],
    "decoder_depths": 1,
    "head_size": 8,
    "stride": 2.4,
    "origin": 0.0,  # All tiles share one voxel grid, which no stray point moves.
}
_TILE_POINTS = 200_000  # Larger tiles are slower: the allocator maps their tensors afresh each time.


class Model(NamedTuple):
    network: PointUNet
    settings: Settings
    """The arguments of the network."""
    task: Task


def untrained(task: Task) -> Model:
    settings = {"in_channels": NUM_FEATURES + len(task.mean), "out_channels": len(task.classes), **SETTINGS}
    return Model(PointUNet(**settings), settings, task)


def classify(model: Model, scan: Data, views: int, progress: bool = False) -> tuple[Tensor, Tensor]:
    """Each point's class and the probability of it.

    Noise is kept from the model. It gets the task's `noise_label` and a probability of zero.
    """
    network, task = model.network.eval(), model.task
    labels, confidence = torch.full((len(scan.pos),), task.noise_label(), dtype=torch.int16), torch.zeros(len(scan.pos))
    is_kept = ~find_noise(scan.pos)
    if not is_kept.any():
        return labels, confidence
    kept = Data(pos=scan.pos[is_kept], returns=scan.returns[is_kept], fields=scan.fields[is_kept])
    features, device = Features(kept, task), next(network.parameters()).device

    def vote(rows: Tensor) -> Tensor:
        x, pos = features(rows).to(device), kept.pos[rows].to(device)
        # Each turn falls on another voxel grid.
        votes = sum(network(x, turned(pos, 2.4 * view, mirror=view % 2 == 1)).softmax(1) for view in range(views))
        return torch.column_stack((votes / views).max(1))

    overlap = max(3.0, 17 * (len(features.lowest) / len(kept.pos)) ** 0.5)  # The model looks further in a sparse scan.
    best = map_tiles(vote, kept.pos[:, :2], _TILE_POINTS, overlap, progress=progress)
    confidence[is_kept], labels[is_kept] = best[:, 0], best[:, 1].short()
    return labels, confidence
