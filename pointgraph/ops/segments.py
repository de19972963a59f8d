"""Reductions over groups of rows."""

import torch
import torch_geometric.typing
from torch import Tensor

from pointgraph.modes import has_values, is_transformed

REDUCTIONS = ("max", "mean", "sum")


def check_reduction(reduce: str) -> str:
    """Return `reduce`, which must name a reduction."""
    if reduce not in REDUCTIONS:
        raise ValueError(f"`reduce` must be one of {REDUCTIONS}, got {reduce!r}")
    return reduce


def reduce_segments(values: Tensor, index: Tensor, count: int, reduce: str) -> Tensor:
    """Reduce `(N, C)` `values` to `(count, C)`, row `n` going to `index[n]`. Empty groups give zeros."""
    wide = values.to(torch.promote_types(values.dtype, torch.float32))
    if reduce == "max" and not (has_values(values) and not len(values)):
        winners = _argmax(wide.detach(), index, count)
        return values.gather(0, winners.clamp(max=values.shape[0] - 1)).masked_fill(winners == values.shape[0], 0)
    total = wide.new_zeros(count, wide.shape[1]).scatter_add(0, index[:, None].expand_as(wide), wide)
    if reduce == "mean":
        total = total / index.new_zeros(count).scatter_add(0, index, torch.ones_like(index)).clamp(min=1)[:, None]
    return total.to(values.dtype)


def _argmax(values: Tensor, index: Tensor, count: int) -> Tensor:
    """The first row that holds each group's maximum, NaN counting highest; N for an empty group."""
    limits = torch.finfo(values.dtype)
    # torch_scatter skips NaN and anything that does not beat the lowest finite number.
    values = values.nan_to_num(nan=torch.inf, posinf=limits.max).clamp_(min=limits.min * (1 - limits.eps))
    # PyG has tried to import it, and warned if it is broken. Many builds of it are for the CPU alone.
    if torch_geometric.typing.WITH_TORCH_SCATTER and values.is_cpu and has_values(values) and not is_transformed():
        return torch_geometric.typing.torch_scatter.scatter_max(values, index, 0, dim_size=count)[1]
    spread = index[:, None].expand_as(values)
    maxima = values.new_full((count, values.shape[1]), -torch.inf).scatter_reduce_(0, spread, values, "amax")
    # Torch reduces floats much faster than integers.
    dtype = torch.float32 if has_values(values) and len(values) <= 2**24 else torch.int64
    rows = torch.arange(values.shape[0], dtype=dtype, device=values.device)[:, None]
    rows = torch.where(values == maxima.index_select(0, index), rows, values.shape[0])
    return rows.new_full(maxima.shape, values.shape[0]).scatter_reduce_(0, spread, rows, "amin").long()
