"""Scans as the model sees them."""

from pathlib import Path

import torch
from torch_geometric.data import Data

from lidar.task import InputError
from pointgraph.io import read_las
from pointgraph.io.reading import Units

_RETURNS = ["return_number", "number_of_returns"]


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
    data = read_las(path, ["classification", *_RETURNS, *features], metres_per_unit=units)
    fields = torch.column_stack([torch.empty(len(data.pos), 0), *(data[name].float() for name in features)])
    returns = torch.column_stack([data[name] for name in _RETURNS])
    return Data(pos=data.pos, row=data.row, code=data.classification, returns=returns, fields=fields)
