"""Reductions over groups of rows."""

import torch
from torch import Tensor

from pointgraph import kernels
from pointgraph.kernels.operands import Layout, Results, Segments, Unpooling, precise_dtype
from pointgraph.kernels.operation import Operation
from pointgraph.runtime.modes import has_values

REDUCTIONS = ("max", "mean", "sum")


def check_reduction(reduce: str) -> str:
    """Return `reduce`, which must name a reduction."""
    if reduce not in REDUCTIONS:
        raise ValueError(f"`reduce` must be one of {REDUCTIONS}, got {reduce!r}")
    return reduce


def reduce_segments(values: Tensor, index: Tensor, count: int, reduce: str, layout: Layout | None = None) -> Tensor:
    """Reduce `(N, C)` `values` to `(count, C)`, row `n` going to `index[n]`. Empty groups give zeros.

    A kernel takes short groups whose `layout` is given.
    """
    if has_values(values) and len(values) != len(index):  # Kernels check no bounds.
        raise ValueError(f"`x` must have a row for each of {len(index)} points, got {tuple(values.shape)}")
    modes = kernels.read_modes(values)
    if modes.kernels is None or layout is None:
        return _plain(values, index, count, reduce)
    out, _ = _reduce(Segments(values, index, layout.ptr, layout.order, reduce), modes.kernels.segments, modes)
    assert out is not None
    return out


def unpool(values: Tensor, index: Tensor, layout: Layout) -> Tensor:
    """`values[index]`, where `layout` groups the rows by `index`."""
    modes = kernels.read_modes(values)
    kernel = getattr(modes.kernels, "unpooling", None)  # Only GPUs have this kernel.
    kernel = kernel if kernel and values.shape[0] == layout.ptr.shape[0] - 1 else None
    (out,) = _unpool(Unpooling(values, index, *layout), kernel, modes)
    assert out is not None
    return out


def sorted_layout(index: Tensor, count: int) -> Layout:
    """The layout of rows whose `index` never falls."""
    return Layout(torch.searchsorted(index.contiguous(), torch.arange(count + 1, device=index.device)), None)


def _plain(values: Tensor, index: Tensor, count: int, reduce: str) -> Tensor:
    if reduce == "max" and not (has_values(values) and not len(values)):
        winners = _argmax(values.detach(), index, count)
        is_empty = winners[:, :1] == values.shape[0]
        return values.gather(0, winners.clamp_max_(values.shape[0] - 1)).masked_fill(is_empty, 0)
    wide = values.to(precise_dtype(values))
    total = wide.new_zeros(count, wide.shape[1]).scatter_add(0, index[:, None].expand_as(wide), wide)
    if reduce == "mean":
        total = total / index.new_zeros(count).scatter_add(0, index, torch.ones_like(index)).clamp(min=1)[:, None]
    return total.to(values.dtype)


def _plain_segments(operands: Segments) -> Results:
    return [_plain(operands.values, operands.segment, operands.ptr.shape[0] - 1, operands.reduce), None]


def _plain_unpooling(operands: Unpooling) -> Results:
    return [operands.values.index_select(0, operands.segment)]


_unpool = Operation("unpool", Unpooling, kernels.unpooling, _plain_unpooling)
_reduce = Operation("reduce_segments", Segments, kernels.segments, _plain_segments)


def _argmax(values: Tensor, index: Tensor, count: int) -> Tensor:
    """The first row that holds each group's maximum, NaN counting highest; N for an empty group."""
    values = values.to(precise_dtype(values))
    spread = index[:, None].expand_as(values)
    maxima = values.new_full((count, values.shape[1]), -torch.inf).scatter_reduce_(0, spread, values, "amax")
    # Torch reduces floats much faster than integers.
    dtype = torch.float32 if has_values(values) and len(values) <= 2**24 else torch.int64
    rows = torch.arange(values.shape[0], dtype=dtype, device=values.device)[:, None]
    rows = torch.where((values == maxima.index_select(0, index)) | values.isnan(), rows, values.shape[0])
    return rows.new_full(maxima.shape, values.shape[0]).scatter_reduce_(0, spread, rows, "amin").long()
