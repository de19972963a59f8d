"""Reading and writing LAS and LAZ files."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import laspy
import lazrs
import numpy as np
import pyproj
import torch
from torch import Tensor
from torch_geometric.data import Data

CLASS_NAMES = ("ground", "vegetation", "building")
ASPRS_CODES = (2, 5, 6)
UNSCORED = -1
_CLASS_OF_CODE = {2: 0, 3: 1, 4: 1, 5: 1, 6: 2}


class InputError(Exception):
    """Something that the user can put right."""


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """A temporary name that becomes `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def read_scan(path: Path) -> laspy.LasData:
    """The whole file, or an error that says what is wrong with it."""
    if path.stat().st_size == 0:
        raise InputError(f"{path} is empty")
    try:
        with laspy.open(path) as reader:
            promised, scan = reader.header.point_count, reader.read()
    except (laspy.LaspyException, lazrs.LazrsError, ValueError) as error:
        raise InputError(f"{path} is truncated, damaged or not a LAS file: {error}") from error
    if len(scan.points) < promised:
        raise InputError(f"{path} is truncated: it holds {len(scan.points):,} of its {promised:,} points")
    if not promised:
        raise InputError(f"{path} is empty: it holds no points")
    return scan


def _metres_per_unit(scan: laspy.LasData) -> list[float]:
    """For x, y and z. A file that names no coordinate system is taken to be in metres."""
    try:
        crs = scan.header.parse_crs()
    except pyproj.exceptions.CRSError as error:
        raise InputError(f"the scan's coordinate system is unreadable; pass --metres-per-unit ({error})") from error
    if crs is not None and crs.is_geographic:
        raise InputError("the scan's coordinates are degrees; project them first")
    units = [1.0] if crs is None else [axis.unit_conversion_factor for axis in crs.axis_info]
    return [units[0], units[0], units[-1]]


def points_of(scan: laspy.LasData, metres_per_unit: float | None) -> Data:
    """All that the model sees: `pos` in metres, and each point's (return number, number of returns)."""
    pos = scan.xyz
    pos *= metres_per_unit or _metres_per_unit(scan)
    returns = np.stack([scan.return_number, scan.number_of_returns], axis=1)
    return Data(pos=torch.from_numpy(pos).contiguous(), returns=torch.from_numpy(returns))


def read_labelled(path: Path, metres_per_unit: float | None) -> Data:
    """A scan with its classes as `y`."""
    scan = read_scan(path)
    data = points_of(scan, metres_per_unit)
    table = torch.tensor([_CLASS_OF_CODE.get(code, UNSCORED) for code in range(256)])
    data.y = table[torch.from_numpy(np.array(scan.classification, dtype=np.int64))]
    if (data.y == UNSCORED).all():
        raise InputError(f"{path} has no labels to learn from: no point has an ASPRS class from 2 to 6")
    return data


def write_classified(scan: laspy.LasData, classes: Tensor, path: Path) -> None:
    """Write `scan` with new classes."""
    scan.classification = np.array(ASPRS_CODES, np.uint8)[classes.numpy(force=True)]
    for records in (scan.header.vlrs, scan.header.evlrs or []):  # A COPC index points at bytes that are about to move.
        records[:] = [record for record in records if record.user_id != "copc"]
    with atomically(path) as temporary:
        scan.write(temporary)
