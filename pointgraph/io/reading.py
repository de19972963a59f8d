"""From a LAS or LAZ file to a `Data` object."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch_geometric.data import Data

from pointgraph.io.errors import FilePath, ScanError
from pointgraph.io.extra_bytes import UNDESCRIBED, Points
from pointgraph.io.files import Scan, open_scan
from pointgraph.io.units import read_units
from pointgraph.runtime.checks import check_length

Units = float | tuple[float | None, float | None] | None
_Reader = Callable[[Points], NDArray]
_WIDER: dict[np.dtype, type] = {np.dtype(np.uint16): np.int32, np.dtype(np.uint32): np.int64}


def read_las(path: FilePath, fields: Sequence[str] = (), *, metres_per_unit: Units = None) -> Data:
    """Read a LAS or LAZ file, without the points that it marks as withheld.

    Args:
        path: The file.
        fields: Dimensions to load, standard or extra, by laspy's names: `"classification"`, `"intensity"`, `"red"`.
        metres_per_unit: One number, or a horizontal and a vertical one. What is not given comes from the file's WKT
            or GeoTIFF keys. A file that names no units is in metres, and heights without one take the horizontal unit.

    Returns:
        `pos`, `(N, 3)` in float64 metres; `row`, each point's place in the file; and each field under its name.
            Unsigned fields of 16 and 32 bits are widened, as torch can do little with them. An extra dimension that
            has a no-data value comes as floats, with NaN in its place.

    Raises:
        ScanError: The file is damaged, is in degrees or in units that cannot be told, or lacks a field.
    """
    if isinstance(fields, str) or {"pos", "row"} & set(fields):
        raise ValueError(f"`fields` must be a list of dimensions other than 'pos' and 'row', got {fields!r}")
    with open_scan(path) as scan:
        readers, scale = {name: _reader(scan, name) for name in fields}, _scale(scan, metres_per_unit)
        nothing = np.empty((0, scan.point_size), np.uint8)
        pieces, start = [_columns(scan, nothing, readers, scale, 0)], 0
        for points in scan.chunks():
            pieces.append(_columns(scan, points, readers, scale, start))
            start += len(points)
    data = Data()
    for name in list(pieces[0]):
        data[name] = torch.from_numpy(np.concatenate([piece.pop(name) for piece in pieces]))
    if not data.pos.sum().isfinite():
        raise ScanError(f"{path} is damaged: its scales or offsets are not finite")
    return data


def _reader(scan: Scan, name: str) -> _Reader:
    """The function that takes one dimension out of the points."""
    if name in scan.standard.dimension_names:
        return lambda points: np.asarray(scan.standard_view(points)[name])
    readers = [(dimension.name, dimension.read) for dimension in scan.extra_dimensions]
    described = scan.extra_dimensions[-1].end if scan.extra_dimensions else scan.standard.size
    if described < scan.point_size:
        rest = described if described + 1 == scan.point_size else slice(described, None)
        readers.append((UNDESCRIBED, lambda points: points[:, rest]))
    matches = [reader for each, reader in readers if each == name]
    if len(matches) > 1:
        raise ScanError(f"{scan.path} has {len(matches)} dimensions named '{name}'; rename all but one")
    if not matches:
        names = [*scan.standard.dimension_names, *(each for each, _ in readers)]
        raise ScanError(f"{scan.path} has no dimension '{name}'; it has {', '.join(names)}")
    return matches[0]


def _scale(scan: Scan, given: Units) -> list[float]:
    horizontal, vertical = read_units(scan, *(given if isinstance(given, Sequence) else (given, given)))
    return [check_length("metres_per_unit", size) for size in (horizontal, horizontal, vertical)]


def _columns(
    scan: Scan, points: Points, readers: Mapping[str, _Reader], scale: list[float], start: int
) -> dict[str, NDArray[np.generic]]:
    standard = scan.standard_view(points)
    kept = np.flatnonzero(np.asarray(standard.withheld) == 0)
    columns = {"pos": np.stack([standard.x, standard.y, standard.z], axis=1)[kept] * scale, "row": start + kept}
    for name, reader in readers.items():
        values = reader(points)[kept]
        columns[name] = values.astype(_WIDER.get(values.dtype, values.dtype), copy=False)
    return columns
