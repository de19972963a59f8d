"""The points that benchmarks run on. Real scans come from the folder that `POINTGRAPH_DATA` names."""

import os
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

SCANS = {
    "tile": "aerial/test_data_77050_627755_LA93_IGN69.laz",
    "tile 2": "aerial/test_data_77050_627760_LA93_IGN69.laz",
    "tile 3": "aerial/test_data_77055_627755_LA93_IGN69.laz",
    "tile 4": "aerial/test_data_77055_627760_LA93_IGN69.laz",
    "tile 5": "aerial/test_data_77060_627755_LA93_IGN69.laz",
    "tile 6": "aerial/test_data_77060_627760_LA93_IGN69.laz",
    "sparse aerial": "scans/test_semis_2023_0292_6833_LA93_IGN69.laz",
    "terrestrial": "scans/lone-star.copc.laz",
    "sweep": "scans/sweep.npy",
    "room": "scans/room.npy",
}


@cache
def points(source: str | int) -> Tensor:
    """A scan in file order (or shuffled, with that word after its name), or that many points of generated terrain."""
    generator = np.random.default_rng(0)
    if isinstance(source, int):
        side = (source / 30) ** 0.5
        xy = generator.uniform(0, side, (source, 2))
        xy = xy[np.lexsort((xy[:, 0], xy[:, 1] // 0.5))]  # Line by line, as a scanner goes.
        trees = generator.uniform(0, 10, source) * (np.sin(xy / 4).prod(1) > 0.4)
        xyz = np.column_stack([xy, np.sin(xy / 20).sum(1) + trees])
    elif "POINTGRAPH_DATA" not in os.environ:
        raise SystemExit("set POINTGRAPH_DATA to the folder of real scans; docs/development.md lists them")
    elif (path := Path(os.environ["POINTGRAPH_DATA"], SCANS[source.removesuffix(" shuffled")])).suffix == ".npy":
        xyz = np.load(path)
    else:
        import laspy

        xyz = laspy.read(path).xyz
    xyz = generator.permutation(xyz) if str(source).endswith(" shuffled") else xyz
    return torch.as_tensor(np.ascontiguousarray(xyz - xyz.min(0), np.float32))


def label(source: str | int) -> str:
    return f"{source:,} generated points" if isinstance(source, int) else source


def cloud_ids(count: int, smallest: int, largest: int, skewed: bool = False) -> Tensor:
    """The `batch` of `count` clouds whose sizes are spread evenly, or evenly in the logarithm."""
    spread = np.geomspace if skewed else np.linspace
    sizes = np.random.default_rng(0).permutation(spread(smallest, largest, count).round().astype(np.int64))
    return torch.repeat_interleave(torch.as_tensor(sizes))
