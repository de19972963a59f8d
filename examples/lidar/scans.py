"""Scans as the model sees them."""

from pathlib import Path

import torch
from torch import Tensor
from torch_geometric.data import Data

from lidar.task import HIGH_NOISE, LOW_NOISE, InputError
from pointgraph.io import read_las
from pointgraph.io.files import open_scan
from pointgraph.io.reading import Units
from pointgraph.io.units import UnitsError
from pointgraph.terrain.cells import lowest_points
from pointgraph.terrain.planes import nearest_rows

_RETURNS = ["return_number", "number_of_returns"]
_FIRST_FORMAT_WITH_HIGH_NOISE = 6
_UNIT_OPTIONS = "--metres-per-unit, and --vertical-metres-per-unit if heights differ"


def scans_in(path: Path) -> list[Path]:
    """The LAS and LAZ files in a folder, or the file itself."""
    if not path.is_dir():
        return [path]
    found = sorted(each for each in path.glob("[!.]*") if each.suffix.lower() in (".las", ".laz"))
    if not found:
        raise InputError(f"{path} holds no LAS or LAZ files")
    return found


def read_scan(path: Path, features: list[str], units: Units) -> Data:
    """`pos` in metres, `row` in the file, ASPRS `code`, `returns` (number and count) and the `fields` asked for."""
    try:
        data = read_las(path, ["classification", *_RETURNS, *features], metres_per_unit=units)
    except UnitsError as error:
        raise InputError(str(error).replace("`metres_per_unit`", _UNIT_OPTIONS)) from error
    fields = torch.column_stack([torch.empty(len(data.pos), 0), *(data[name].float() for name in features)])
    returns = torch.column_stack([data[name] for name in _RETURNS])
    return Data(pos=data.pos, row=data.row, code=data.classification, returns=returns, fields=fields)


def noise_codes(path: Path, pos: Tensor, is_noise: Tensor) -> Tensor:
    """The ASPRS code of each stray point: high noise above the ground, if the format has that class, else low."""
    with open_scan(path) as scan:
        has_high_noise = scan.standard.id >= _FIRST_FORMAT_WITH_HIGH_NOISE
    strays = pos[is_noise]
    codes = torch.full((len(strays),), LOW_NOISE, dtype=torch.uint8)
    if has_high_noise and 0 < len(strays) < len(pos):
        lowest = lowest_points(pos[~is_noise], 1.0).lowest
        under = lowest[nearest_rows(lowest, strays, 1)[:, 0]]
        codes[strays[:, 2] > under[:, 2]] = HIGH_NOISE
    return codes
