"""The arithmetic of position encodings."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from pointgraph import kernels
from pointgraph.geometry.points import widest_float
from pointgraph.kernels.operands import Offsets, Results, Rotation, Turns
from pointgraph.kernels.operation import Operation
from pointgraph.patterns import Graph
from pointgraph.runtime.checks import check_device, check_float_tensor, require
from pointgraph.runtime.devices import outside_inference_mode
from pointgraph.runtime.modes import Modes, is_transformed


@dataclass(eq=False)
class EdgeEnds:
    """A graph and its points' `(N, D)` coordinates."""

    graph: Graph
    source_pos: Tensor
    target_pos: Tensor
    shift: Tensor | None = None
    """`(E, D)` added to each edge's source."""

    def offsets(self, dtype: torch.dtype) -> Tensor:
        """`(E, D)` from target to source, in `dtype` or float32. They are subtracted before they are narrowed."""
        (source, target), dtype = self.graph._edges, torch.promote_types(dtype, torch.float32)
        sources, targets = (pos.to(torch.promote_types(pos.dtype, dtype)) for pos in (self.source_pos, self.target_pos))
        offsets = sources.index_select(0, source.long()) - targets.index_select(0, target.long())
        return (offsets if self.shift is None else offsets + self.shift).to(dtype)


class Fade(NamedTuple):
    """What makes attention continuous as edges reach their cutoff."""

    bias: Tensor
    """`(E, 1)` the logarithm of each edge's envelope."""
    presence: Tensor
    """`(T, 1)` multiplies each query's result, since a softmax would give its last edge all the weight."""


def read_edge_shift(shift: Tensor, graph: Graph, dims: int | None) -> Tensor:
    """Return `shift`, which must be an offset for each edge, with `dims` columns if those are known."""
    check_device("edge_shift", check_float_tensor("edge_shift", shift), graph.query_clouds.device)
    if shift.dim() != 2 or shift.shape != (graph.num_edges, shift.shape[1] if dims is None else dims):
        shape = f"({graph.num_edges}, {dims or 'D'})"
        raise ValueError(f"`edge_shift` must have shape (edges, D) = {shape}, got {tuple(shift.shape)}")
    require(shift.isfinite().all(), "`edge_shift` holds NaN or infinity")
    return shift


def _plain_turns(operands: Turns) -> Results:
    pos, rates, dtype = operands
    axes = torch.arange(rates.shape[0], device=pos.device) % pos.shape[1]
    turns = pos.to(rates.dtype) @ torch.where(axes == torch.arange(pos.shape[1], device=pos.device)[:, None], rates, 0)
    angles = (turns - turns.round()).to(dtype) * (2 * torch.pi)
    return [torch.stack([angles.cos(), angles.sin()], dim=2)]


def plain_rotation(operands: Rotation) -> list[Tensor]:
    """See `Rotation`."""
    x, table = operands
    even, odd, cos, sin = x[:, :, 0::2], x[:, :, 1::2], table[:, :, 0::2], table[:, :, 1::2]
    return [torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=3).reshape(x.shape).to(x.dtype)]


def _plain_offsets(operands: Offsets) -> Results:
    pos, edges, length_scale, dtype = operands
    offsets = pos.index_select(0, edges[0]) - pos.index_select(0, edges[1])
    return [_lifted(offsets.to(torch.promote_types(dtype, torch.float32)) / length_scale).to(dtype)]


def _lifted(offsets: Tensor) -> Tensor:
    lifted = pad(offsets, (0, 1), value=1.0)
    unit = lifted * lifted.square().sum(1, keepdim=True).rsqrt()
    return torch.cat([unit, unit.square()], dim=1)


_turns = Operation("turns", Turns, kernels.turns, _plain_turns)
_rotation = Operation("rotate", Rotation, kernels.rotation, plain_rotation)
_offsets = Operation("offset_features", Offsets, kernels.offsets, _plain_offsets)


def _as_tensor(rates: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(rates, dtype=widest_float(device), device=device)


_kept_rates = lru_cache(maxsize=4096)(outside_inference_mode(_as_tensor))
"""Copying them from the host in each call would be a host sync, which a CUDA graph cannot capture."""


def turns(pos: Tensor, rates: list[float], dtype: torch.dtype) -> Tensor:
    """See `Turns`. The angles are too large for float32."""
    modes = kernels.read_modes(pos)
    is_lasting = not modes.is_watched and not is_transformed()
    operands = Turns(pos, (_kept_rates if is_lasting else _as_tensor)(tuple(rates), pos.device), dtype)
    (out,) = _turns(operands, getattr(modes.kernels, "turns", None), modes)  # Only GPUs have this kernel.
    assert out is not None
    return out


def rotate(x: Tensor, table: Tensor, modes: Modes) -> Tensor:
    """See `Rotation`."""
    kernel = modes.kernels and modes.kernels.rotation
    (out,) = _rotation(Rotation(x, table), kernel if kernel and x.dtype in kernel.DTYPES else None, modes)
    assert out is not None
    return out


def offset_features(ends: EdgeEnds, dims: int, length_scale: float, dtype: torch.dtype, modes: Modes) -> Tensor:
    """See `Offsets`. Coordinates are filled up to `dims` with zeros."""
    pos, edges, spare = ends.source_pos, ends.graph._edges, dims - ends.source_pos.shape[1]
    if spare < 0:
        raise ValueError(f"`pos` has {pos.shape[1]} columns; use RelativeEncoding(dim, pos_dim={pos.shape[1]})")
    if ends.shift is not None:
        return _lifted(pad(ends.offsets(dtype), (0, spare)) / length_scale).to(dtype)
    if ends.target_pos is not pos:
        pos, edges = torch.cat([pos, ends.target_pos]), torch.stack([edges[0], edges[1] + pos.shape[0]])
    pos = pos.to(torch.promote_types(pos.dtype, torch.promote_types(dtype, torch.float32)))
    kernel = modes.kernels and modes.kernels.offsets
    operands = Offsets(pad(pos, (0, spare)) if spare else pos, edges, length_scale, dtype)
    (out,) = _offsets(operands, kernel if kernel and dtype in kernel.DTYPES else None, modes)
    assert out is not None
    return out


def _squared_lengths(ends: EdgeEnds, unit: float, dtype: torch.dtype) -> Tensor:
    """`(E, 1)`. Torch's sum over a short last axis is several times slower than adding its columns."""
    first, *others = (ends.offsets(dtype) / unit).split(1, dim=1)
    total = first * first
    for column in others:
        total = total.addcmul(column, column)
    return total


def distance_features(ends: EdgeEnds, count: int, length_scale: float, dtype: torch.dtype) -> Tensor:
    """`(E, count)` Gaussians of each edge's length, mapped to between 0 and `count`."""
    squared = _squared_lengths(ends, length_scale, dtype)
    places = ((squared * count**2 + 0.25) / (squared + 1)).sqrt()  # The constant keeps the root smooth at zero.
    gaps = places - (torch.arange(count, dtype=places.dtype, device=places.device) + 0.5)
    # In place, since fresh memory costs more than the arithmetic. Subnormal numbers would slow every product.
    return gaps.pow_(2).clamp_max_(60).mul_(-0.5).exp_().to(dtype)


def fade(ends: EdgeEnds, cutoff: float, padding: Tensor | None, dtype: torch.dtype) -> Fade:
    """An edge of length `d` has the envelope `(1 - (d / cutoff)**2)**3`. One from `padding` has none."""
    (source, target), room = ends.graph.edge_index, 1 - _squared_lengths(ends, cutoff, dtype)
    is_shut = room <= 0 if padding is None else (room <= 0) | padding[source, None]
    room = room.masked_fill(is_shut, 1)
    envelope = room.pow(3).masked_fill(is_shut, 0)
    total = envelope.new_zeros(ends.target_pos.shape[0], 1).scatter_add(0, target[:, None], envelope)
    return Fade((3 * room.log()).masked_fill(is_shut, -torch.inf), 1 - (1 - total).clamp(min=0).pow(3))
