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

_SAVE_UNTRAINED = """
import pathlib, sys
from lidar import checkpoints, model, task
checkpoints.save(model.untrained(task.Task(task.DEFAULT_CLASSES)), pathlib.Path(sys.argv[1]))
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


def _time_predict(source: Path) -> tuple[float, float]:
    """Seconds and peak gigabytes of the whole process."""
    root = Path(__file__).parents[1]
    folder, place = source.parent, {"cwd": root / "examples", "env": os.environ | {"PYTHONPATH": str(root)}}
    subprocess.run([sys.executable, "-c", _SAVE_UNTRAINED, folder], check=True, **place)
    command = [sys.executable, "segment_lidar.py", "predict", folder]
    tile = Path(os.environ["POINTGRAPH_DATA"], SCANS["tile"]).absolute()
    subprocess.run([*command, tile, folder / "out.laz"], check=True, capture_output=True, **place)  # Compiles kernels.
    started = time.perf_counter()
    process = subprocess.Popen([*command, source, folder / "out.laz"], stdout=subprocess.DEVNULL, **place)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("predict failed")
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e9


def figures() -> Iterator[tuple[str, str]]:
    with tempfile.TemporaryDirectory() as folder:
        count = _write_mosaic(source := Path(folder, "mosaic.laz"))
        seconds, gigabytes = _time_predict(source)
        yield f"`predict`, {count / 1e6:.1f}M points", f"{seconds:.0f} s, {gigabytes:.1f} GB for the whole process"
