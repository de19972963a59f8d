"""Reductions over groups of rows, on `torch_scatter` where it is installed and safe.

Its backward gives wrong second derivatives without a word, so nothing that needs a gradient passes through it.
"""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch
from torch import Tensor

REDUCTIONS = ("max", "mean", "sum")


def check_reduction(reduce: str) -> str:
    """Return `reduce`, which must name a reduction."""
    if reduce not in REDUCTIONS:
        raise ValueError(f"`reduce` must be one of {REDUCTIONS}, got {reduce!r}")
    return reduce


@cache
def _torch_scatter() -> ModuleType | None:
    return import_module("torch_scatter") if find_spec("torch_scatter") else None


def reduce_segments(values: Tensor, index: Tensor, count: int, reduce: str) -> Tensor:
    """Reduce `(N, C)` `values` to `(count, C)`, row `n` going to `index[n]`. Empty groups give zeros."""
    wide = values.to(torch.promote_types(values.dtype, torch.float32))
    if reduce == "max" and len(values):
        winners = _argmax(wide.detach(), index, count)
        return values.gather(0, winners.clamp(max=len(values) - 1)).masked_fill(winners == len(values), 0)
    total = _sum(wide, index, count)
    if reduce == "mean":
        total = total / torch.bincount(index, minlength=count).clamp(min=1)[:, None]
    return total.to(values.dtype)


def _sum(values: Tensor, index: Tensor, count: int) -> Tensor:
    if not values.requires_grad and not torch.compiler.is_compiling() and (library := _torch_scatter()):
        return library.scatter_sum(values, index, 0, dim_size=count)
    return values.new_zeros(count, values.shape[1]).scatter_add(0, index[:, None].expand_as(values), values)


@torch.compiler.disable
def _argmax(values: Tensor, index: Tensor, count: int) -> Tensor:
    """The first row that holds each group's maximum, NaN counting highest; N for an empty group."""
    limits = torch.finfo(values.dtype)
    # torch_scatter skips NaN and anything that does not beat the lowest finite number.
    values = values.nan_to_num(nan=torch.inf, posinf=limits.max).clamp_(min=limits.min * (1 - limits.eps))
    if library := _torch_scatter():
        return library.scatter_max(values, index, 0, dim_size=count)[1]
    spread = index[:, None].expand_as(values)
    maxima = values.new_full((count, values.shape[1]), -torch.inf).scatter_reduce_(0, spread, values, "amax")
    # Torch reduces floats much faster than integers.
    dtype = torch.float32 if len(values) <= 2**24 else torch.int64
    rows = torch.arange(len(values), dtype=dtype, device=values.device)[:, None]
    rows = torch.where(values == maxima.index_select(0, index), rows, len(values))
    return rows.new_full(maxima.shape, len(values)).scatter_reduce_(0, spread, rows, "amin").long()
