"""What the authors' classes gave (see `tests/data/README.md`), with weights drawn from each key's name."""

import gzip
import json
import math
import zlib
from pathlib import Path

import numpy as np
import torch

from pointgraph.models.ptv3 import PointTransformerV3

DATA = Path(__file__).parents[1] / "data"
LISTS = json.loads(gzip.decompress((DATA / "ptv3.json.gz").read_bytes()))
CASES = LISTS["cases"]
VARIANTS = ["ptv3-1.5.1", "ptv3", "sonata", "utonia", "litept"]


def draw(key, shape):
    """Weights at which every branch matters. NumPy keeps `RandomState`'s stream the same in all versions."""
    noise = torch.tensor(np.random.RandomState(zlib.crc32(key.encode())).standard_normal(shape), device="cpu").float()
    if key.endswith("num_batches_tracked"):
        return torch.tensor(7, device="cpu")
    if key.endswith("inv_freq"):
        return 10 ** -(torch.arange(shape[0], device="cpu") / shape[0])
    if key.endswith("running_var"):
        return (0.3 * noise).exp()
    if len(shape) > 1:
        return noise / math.sqrt(math.prod(shape[1:]))
    return 0.2 * noise + key.endswith(("weight", "gamma"))


def state_dict(shapes):
    return {key: draw(key, tuple(shape)) for key, shape in shapes.items()}


def stored(name):
    with np.load(DATA / "ptv3.npz") as arrays:
        array = torch.tensor(arrays[name])
    return array if array.is_floating_point() else array.long()


def voxels():
    """`x`, `pos`, `batch` and `cells` of five clouds of 170 to 3 voxels, whose side is 0.25."""
    return [stored(name) for name in ("x", "pos", "batch", "cells")]


def checkpoint(name):
    return {"config": dict(CASES[name]["config"]), "state_dict": state_dict(CASES[name]["shapes"])}


def load(name, **settings):
    return PointTransformerV3.from_checkpoint(checkpoint(name), CASES[name]["variant"], voxel_size=0.25, **settings)
