"""From a LAS or LAZ file to a `Data` object."""

from collections.abc import Sequence

import laspy
import numpy as np
import pyproj
import torch
from numpy.typing import NDArray
from torch_geometric.data import Data

from pointgraph.io.files import FilePath, ScanError, chunks, open_scan
from pointgraph.io.units import read_units
from pointgraph.runtime.checks import check_length

Units = float | tuple[float | None, float | None] | None
_WIDER: dict[np.dtype, type] = {np.dtype(np.uint16): np.int32, np.dtype(np.uint32): np.int64}


def read_las(path: FilePath, fields: Sequence[str] = (), *, metres_per_unit: Units = None) -> Data:
    """Read a LAS or LAZ file, without the points that it marks as withheld.

    Args:
        path: The file.
        fields: Dimensions to load, standard or extra, by laspy's names: `"classification"`, `"intensity"`, `"red"`.
        metres_per_unit: One number, or a horizontal and a vertical one. What is not given comes from the file's WKT
            or GeoTIFF keys. A file that names no units is in metres.

    Returns:
        `pos`, `(N, 3)` in float64 metres; `row`, each point's place in the file; and each field under its name.
            Unsigned fields of 16 and 32 bits are widened, as torch can do little with them.

    Raises:
        ScanError: The file is damaged, is in degrees, or lacks a field.
    """
    if isinstance(fields, str) or {"pos", "row"} & set(fields):
        raise ValueError(f"`fields` must be a list of dimensions other than 'pos' and 'row', got {fields!r}")
    with open_scan(path) as reader:
        names = list(reader.header.point_format.dimension_names)
        if missing := [name for name in fields if name not in names]:
            raise ScanError(f"{path} has no dimension '{missing[0]}'; it has {', '.join(names)}")
        scale = _scale(reader.header, path, metres_per_unit)
        nothing = laspy.ScaleAwarePointRecord.zeros(0, header=reader.header)
        pieces, start = [_columns(nothing, fields, scale, 0)], 0
        for points in chunks(reader, path):
            pieces.append(_columns(points, fields, scale, start))
            start += len(points)
    data = Data()
    for name in list(pieces[0]):
        data[name] = torch.from_numpy(np.concatenate([piece.pop(name) for piece in pieces]))
    if not data.pos.sum().isfinite():
        raise ScanError(f"{path} is damaged: its scales or offsets are not finite")
    return data


def _scale(header: laspy.LasHeader, path: FilePath, given: Units) -> list[float]:
    horizontal, vertical = given if isinstance(given, Sequence) else (given, given)
    if horizontal is None or vertical is None:
        try:
            stated = read_units(header)
        except pyproj.exceptions.CRSError as error:
            raise ScanError(
                f"{path} has an unreadable coordinate system; give the metres per unit ({error})"
            ) from error
        except ValueError as error:
            raise ScanError(f"{path}: {error}") from error
        horizontal = stated[0] if horizontal is None else horizontal
        vertical = stated[1] if vertical is None else vertical
    return [check_length("metres_per_unit", size) for size in (horizontal, horizontal, vertical)]


def _columns(
    points: laspy.ScaleAwarePointRecord, fields: Sequence[str], scale: list[float], start: int
) -> dict[str, NDArray[np.generic]]:
    kept = np.flatnonzero(np.asarray(points.withheld) == 0)
    columns = {"pos": np.stack([points.x, points.y, points.z], axis=1)[kept] * scale, "row": start + kept}
    for name in fields:
        values = np.asarray(points[name])[kept]
        columns[name] = values.astype(_WIDER.get(values.dtype, values.dtype), copy=False)
    return columns
