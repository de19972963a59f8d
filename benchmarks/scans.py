"""Files, noise and ground. The peers are what users would call instead, and their methods differ from ours."""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import laspy
import numpy as np
import pysmrf
import torch
from scipy.spatial import KDTree

from benchmarks.inputs import SCANS, points
from benchmarks.timing import Contest
from pointgraph import io, terrain


def _path(scan: str) -> Path:
    return Path(os.environ["POINTGRAPH_DATA"], SCANS[scan])


def read(scan: str) -> Contest:
    return Contest(partial(io.read_las, _path(scan)), {"laspy": lambda: laspy.read(_path(scan)).xyz})


def write(scan: str) -> Contest:
    rows, folder = io.read_las(_path(scan)).row, tempfile.TemporaryDirectory()
    codes = torch.randint(2, 7, rows.shape)

    def with_laspy() -> None:
        data = laspy.read(_path(scan))
        data.classification[rows.numpy()] = codes.numpy()
        data.write(Path(folder.name, "theirs.laz"))

    def ours() -> None:
        io.write_labels(_path(scan), Path(folder.name, "ours.laz"), codes, rows)

    return Contest(ours, {"laspy": with_laspy})


def noise(scan: str) -> Contest:
    def statistical(xyz: np.ndarray) -> np.ndarray:
        spacing = KDTree(xyz).query(xyz, 9, workers=torch.get_num_threads())[0].mean(1)
        return spacing > spacing.mean() + 2 * spacing.std()

    peers = {"SciPy, by the 8 nearest": partial(statistical, points(scan).numpy())}
    return Contest(partial(terrain.find_noise, points(scan)), peers, (2, None))


def ground(scan: str) -> Contest:
    peers = {"pysmrf": partial(pysmrf.classify, *points(scan).double().numpy().T, cellsize=1, windows=18)}
    return Contest(partial(terrain.height_above_ground, points(scan)), peers, (2, None))


_CALLS = {"read_las": read, "write_labels": write, "find_noise": noise, "height_above_ground": ground}
CONTESTS: dict[str, Callable[[], Contest]] = {
    f"`{name}`, {scan}": partial(make, scan) for name, make in _CALLS.items() for scan in ("tile", "sparse aerial")
}
