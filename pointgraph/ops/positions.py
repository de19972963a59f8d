"""The arithmetic of position encodings. Eager CPU calls that need no gradient for `pos` run on kernels."""

from typing import Any

import torch
from torch import Tensor

from pointgraph import kernels
from pointgraph.geometry.points import widest_float
from pointgraph.modes import is_eager_cpu, needs_plain_backward
from pointgraph.patterns import Graph


def _has_kernel(geometry: Tensor, dtype: torch.dtype) -> bool:
    return is_eager_cpu(geometry) and not geometry.requires_grad and dtype != torch.float16


def turns(pos: Tensor, rates: list[list[float]], dtype: torch.dtype) -> Tensor:
    """`(N, P, 2)`: the cosine and sine of `pos @ rates`, whose angles are too large for float32."""
    wide = widest_float(pos.device)
    angles = pos.to(wide) @ torch.tensor(rates, dtype=wide, device="cpu").to(pos.device, non_blocking=True)
    if dtype != wide:
        angles = (angles - (angles / (2 * torch.pi)).round() * (2 * torch.pi)).to(dtype)
    return torch.stack([angles.cos(), angles.sin()], dim=2)


def rotate(x: Tensor, table: Tensor) -> Tensor:
    """Turn the pairs of channels of `(N, h, d)` `x` by `(N, 1 or h, d)` interleaved cosines and sines."""
    if is_eager_cpu(x) and _has_kernel(table, x.dtype):
        return _Rotate.apply(x, table)
    return _rotate(x, table[:, :, 0::2], table[:, :, 1::2])


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    even, odd = x[:, :, 0::2], x[:, :, 1::2]
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=3).reshape(x.shape).to(x.dtype)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, table: Tensor) -> Tensor:
        ctx.save_for_backward(table)
        return kernels.cpu.positions.rotate(x, table, 1.0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (table,) = ctx.saved_tensors
        if needs_plain_backward(grad):
            return _rotate(grad, table[:, :, 0::2], -table[:, :, 1::2]), None
        return kernels.cpu.positions.rotate(grad, table, -1.0), None


def offset_features(pos: Tensor, graph: Graph, length_scale: float, dtype: torch.dtype) -> Tensor:
    """`(E, 2 D + 2)`: the unit vector along (offset / `length_scale`, 1), then its squares."""
    precise = torch.promote_types(dtype, torch.float32)
    pos = pos.to(torch.promote_types(pos.dtype, precise) if pos.is_floating_point() else widest_float(pos.device))
    if _has_kernel(pos, dtype):
        return kernels.cpu.positions.offset_features(pos, graph._edges, length_scale, dtype)
    edge_index = graph.edge_index
    offsets = (pos.index_select(0, edge_index[0]) - pos.index_select(0, edge_index[1])).to(precise) / length_scale
    lifted = torch.nn.functional.pad(offsets, (0, 1), value=1.0)
    unit = lifted * lifted.square().sum(1, keepdim=True).rsqrt()
    return torch.cat([unit, unit.square()], dim=1).to(dtype)
