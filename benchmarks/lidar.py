"""The LiDAR example's `predict` on ten million points."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import laspy

from benchmarks.inputs import SCANS

_EXAMPLES = Path(__file__).parents[1] / "examples"
_SAVE_UNTRAINED = """
import pathlib, sys
from lidar import model
model.save(model.PointUNet(**model.SETTINGS), pathlib.Path(sys.argv[1]))
"""
_COPIES_ACROSS, _TILE_SIDE = 11, 50


def _write_mosaic(path: Path) -> int:
    tile = laspy.read(Path(os.environ["POINTGRAPH_DATA"], SCANS["tile"]))
    x, y = tile.xyz[:, :2].T
    with laspy.open(path, "w", header=tile.header) as writer:
        for east, north in product(range(_COPIES_ACROSS), repeat=2):
            tile.x, tile.y = x + east * _TILE_SIDE, y + north * _TILE_SIDE
            writer.write_points(tile.points)
        return writer.header.point_count


def figures() -> Iterator[tuple[str, str]]:
    with tempfile.TemporaryDirectory() as folder:
        count = _write_mosaic(source := Path(folder, "mosaic.laz"))
        subprocess.run([sys.executable, "-c", _SAVE_UNTRAINED, folder], cwd=_EXAMPLES, check=True)
        command = [sys.executable, _EXAMPLES / "segment_lidar.py", "predict", folder, source, Path(folder, "out.laz")]
        started = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        raise SystemExit("predict failed")
    minutes, gigabytes = (time.perf_counter() - started) / 60, usage.ru_maxrss * 1024 / 1e9
    yield f"`predict`, {count / 1e6:.1f}M points", f"{minutes:.1f} min, {gigabytes:.1f} GB for the whole process"
