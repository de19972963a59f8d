"""The arithmetic of position encodings."""

import torch
from torch import Tensor

from pointgraph import kernels
from pointgraph.geometry.points import widest_float
from pointgraph.kernels.operands import Offsets, Results, Rotation, Turns
from pointgraph.ops.define import Operation
from pointgraph.patterns import Graph


def _plain_turns(operands: Turns) -> Results:
    pos, rates, dtype = operands
    axes = torch.arange(rates.shape[0], device=pos.device) % pos.shape[1]
    turns = pos.to(rates.dtype) @ torch.where(axes == torch.arange(pos.shape[1], device=pos.device)[:, None], rates, 0)
    angles = (turns - turns.round()).to(dtype) * (2 * torch.pi)
    return [torch.stack([angles.cos(), angles.sin()], dim=2)]


def _plain_rotation(operands: Rotation) -> Results:
    x, table = operands
    even, odd, cos, sin = x[:, :, 0::2], x[:, :, 1::2], table[:, :, 0::2], table[:, :, 1::2]
    return [torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=3).reshape(x.shape).to(x.dtype)]


def _plain_offsets(operands: Offsets) -> Results:
    pos, edges, length_scale, dtype = operands
    offsets = pos.index_select(0, edges[0]) - pos.index_select(0, edges[1])
    offsets = offsets.to(torch.promote_types(dtype, torch.float32)) / length_scale
    lifted = torch.nn.functional.pad(offsets, (0, 1), value=1.0)
    unit = lifted * lifted.square().sum(1, keepdim=True).rsqrt()
    return [torch.cat([unit, unit.square()], dim=1).to(dtype)]


_turns = Operation("turns", Turns, kernels.turns, _plain_turns)
_rotation = Operation("rotate", Rotation, kernels.rotation, _plain_rotation)
_offsets = Operation("offset_features", Offsets, kernels.offsets, _plain_offsets)


def turns(pos: Tensor, rates: list[float], dtype: torch.dtype) -> Tensor:
    """See `Turns`. The angles are too large for float32."""
    on_host = torch.tensor(rates, dtype=widest_float(pos.device), device="cpu")
    (out,) = _turns(Turns(pos, on_host.to(pos.device, non_blocking=True), dtype), _turns.find_kernel(pos))
    assert out is not None
    return out


def rotate(x: Tensor, table: Tensor) -> Tensor:
    """See `Rotation`."""
    kernel = _rotation.find_kernel(x)
    (out,) = _rotation(Rotation(x, table), kernel if kernel and x.dtype in kernel.DTYPES else None)
    assert out is not None
    return out


def offset_features(pos: Tensor, graph: Graph, length_scale: float, dtype: torch.dtype) -> Tensor:
    """See `Offsets`."""
    pos = pos.to(torch.promote_types(pos.dtype, torch.promote_types(dtype, torch.float32)))
    kernel = _offsets.find_kernel(pos)
    operands = Offsets(pos, graph._edges, length_scale, dtype)
    (out,) = _offsets(operands, kernel if kernel and dtype in kernel.DTYPES else None)
    assert out is not None
    return out
