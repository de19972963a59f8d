"""The kernel map of a convolution whose kernel is its stride: each voxel lies under one tap of one coarser voxel."""

import copy
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad

from pointgraph.geometry.taps import _CELL_DTYPES, _MAX_KEY, _number_cells, _refuse_repeats
from pointgraph.geometry.voxels import Voxels
from pointgraph.inputs.clouds import Clouds
from pointgraph.runtime.checks import check_count, describe
from pointgraph.runtime.devices import Movable, outside_inference_mode
from pointgraph.runtime.operators import index_operator, unknown_size


class StridedTaps(Movable):
    """The kernel map that a `StridedVoxelConv` and its `InverseVoxelConv` can share.

    It has no weights, so it can be built in a `DataLoader` worker. Using it needs no host sync.

    Args:
        cells: `(N, 3)` integers of any sign, in any order. A cell that occurs twice in one cloud is an error.
        batch: `(N,)` cloud ids, in any order.
        stride: The coarser voxels are `cells // stride`.

    Example:
        >>> StridedTaps(torch.tensor([[0, 0, 0], [0, 0, 1], [-5, 2, 9]]), stride=2)
        StridedTaps(voxels=3, coarse=2, stride=2)
    """

    @outside_inference_mode
    def __init__(self, cells: Tensor, batch: Tensor | None = None, stride: int = 2) -> None:
        if not isinstance(cells, Tensor) or cells.dtype not in _CELL_DTYPES or cells.layout != torch.strided:
            raise TypeError(f"`cells` must be a tensor of integers, got {describe(cells)}")
        if cells.dim() != 2 or cells.shape[1] != 3:
            raise ValueError(f"`cells` must have shape (N, 3), got {tuple(cells.shape)}")
        clouds = Clouds(batch, cells.shape[0], cells.device)
        self._stride = check_count("stride", stride)
        # Kernels trust these indices: hand out only copies.
        self._tap, self._cells, *fields = find_strided_taps(cells, None if clouds.is_single else clouds.batch, stride)
        self._voxels, self._is_trusted = Voxels(*fields), True

    @property
    def stride(self) -> int:
        """The kernel's side."""
        return self._stride

    @property
    def num_voxels(self) -> int:
        """Number of the finer voxels."""
        return self._tap.shape[0]

    @property
    def num_coarse(self) -> int:
        """Number of the coarser voxels."""
        return self._cells.shape[0]

    def coarse(self) -> tuple[Tensor, Voxels]:
        """The coarser voxels' cells, and how the finer voxels pool into them."""
        return self._cells.clone(), Voxels(*[field.clone() for field in self._voxels])

    def _on_device(self, device: torch.device) -> "StridedTaps":
        moved = copy.copy(self)
        moved._tap, moved._cells = self._tap.to(device), self._cells.to(device)
        moved._voxels = Voxels(*[field.to(device) for field in self._voxels])
        return moved

    def tensors(self) -> dict[str, Tensor]:
        """The inputs of an exported model. `"tap"` and `"index"` are each finer voxel's tap and coarser voxel."""
        cells, voxels = self.coarse()
        return {"tap": self._tap.clone(), "cells": cells, **voxels._asdict()}

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> "StridedTaps":
        """For export: taps of this stride from the `tensors` of any others. They are unchecked, so no kernel runs."""
        taps = StridedTaps.__new__(StridedTaps)
        taps._stride, taps._tap, taps._cells = self._stride, tensors["tap"], tensors["cells"]
        taps._voxels, taps._is_trusted = Voxels(*[tensors[name] for name in Voxels._fields]), False
        return taps

    def __repr__(self) -> str:
        return f"StridedTaps(voxels={self.num_voxels}, coarse={self.num_coarse}, stride={self.stride})"


def _empty_taps(cells: Tensor, coarse: int) -> list[Tensor]:
    count = cells.shape[0]
    shapes = (count,), (coarse, 3), (count,), (coarse,), (coarse,), (coarse + 1,), (count,)
    return [cells.new_zeros(shape, dtype=torch.long) for shape in shapes]


@index_operator(lambda cells, *_: _empty_taps(cells, unknown_size()))
def find_strided_taps(cells: Tensor, batch: Tensor | None, stride: int) -> list[Tensor]:
    """Each voxel's tap, among which z varies fastest; the coarser cells; and the fields of their `Voxels`."""
    if not len(cells):
        return _empty_taps(cells, 0)
    clouds, cells, volume = Clouds(batch, len(cells), cells.device), cells.long(), stride**3
    is_power_of_two = stride.bit_count() == 1  # Integer division is many times slower than a shift.
    coarse = cells >> stride.bit_length() - 1 if is_power_of_two else cells // stride
    x, y, z = cells.sub(coarse, alpha=stride).unbind(1)
    tap = z.add(y, alpha=stride).add_(x, alpha=stride**2)
    keys = _number_cells(coarse, clouds, reach=0)[0]
    if (highest := int(keys.max())) >= _MAX_KEY // volume:
        keys, highest = keys.unique(return_inverse=True)[1], len(keys)
    fine_keys, order = _sort(tap.add(keys, alpha=volume), (highest + 1) * volume)
    _refuse_repeats(fine_keys, order, cells)
    keys = keys.index_select(0, order)
    is_first = pad(keys[1:] != keys[:-1], (1, 1), value=True)
    ptr, numbers = is_first.nonzero()[:, 0], is_first[:-1].cumsum(0).sub_(1)
    first, index = order.index_select(0, ptr[:-1]), torch.empty_like(order).scatter_(0, order, numbers)
    return [tap, coarse.index_select(0, first), index, first, clouds.batch.index_select(0, first), ptr, order]


def _sort(keys: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """A stable sort of keys below `limit`. NumPy is several times faster, on keys that carry their rows."""
    bits = len(keys).bit_length()
    if not keys.is_cpu or limit << bits >= _MAX_KEY:
        return keys.sort(stable=True)
    packed = torch.arange(len(keys), device="cpu").add_(keys, alpha=1 << bits)
    packed.numpy().sort()
    return packed >> bits, packed & (1 << bits) - 1
