"""A generated town, so that the example runs without a download."""

from pathlib import Path

import laspy
import numpy as np


def write_town(path: Path, seed: int, side: float = 60.0, density: float = 10.0) -> None:
    """Write a labelled aerial scan of houses and trees on gentle hills."""
    rng = np.random.default_rng(seed)
    count = int(side**2 * density)
    xy = rng.uniform(0, side, (count, 2))
    z = np.sin(xy[:, 0] / 17 + seed) + np.cos(xy[:, 1] / 23) + rng.normal(0, 0.02, count)
    code, number, echoes = np.full(count, 2), np.ones(count, int), np.ones(count, int)
    for centre in rng.uniform(0, side, (int(side**2 / 500), 2)):
        half = rng.uniform(3, 7, 2)
        offset = np.abs(xy - centre)
        if (roof := (offset < half).all(1) & (code == 2)).any():
            z[roof] = z[roof].mean() + rng.uniform(3, 8) + rng.uniform(0, 0.7) * (half[0] - offset[roof, 0])
            code[roof] = 6
    for centre in rng.uniform(0, side, (int(side**2 / 150), 2)):
        reach, height = rng.uniform(1.5, 4), rng.uniform(4, 13)
        bulge = 1 - np.square(xy - centre).sum(1) / reach**2
        under = (bulge > 0) & (code == 2)
        leaves = under & (rng.random(count) < 0.75)
        z[leaves] += height * (0.5 + 0.5 * np.sqrt(bulge[leaves]) * rng.uniform(0.3, 1, leaves.sum()))
        code[leaves], echoes[under], number[under & ~leaves], number[leaves] = 5, 2, 2, 1

    scan = laspy.create(point_format=6, file_version="1.4")
    scan.x, scan.y, scan.z = xy[:, 0], xy[:, 1], z
    scan.classification, scan.return_number, scan.number_of_returns = code, number, echoes
    path.parent.mkdir(parents=True, exist_ok=True)
    scan.write(path)
