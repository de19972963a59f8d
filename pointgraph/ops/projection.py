"""A linear and an MLP on `(N, C)` rows, each with the norm before it and the dropout and residual after it."""

from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from pointgraph import kernels
from pointgraph.kernels.elementwise import ACTIVATIONS, apply, draw_seeds, seeded_dropout
from pointgraph.kernels.operands import Projection, Results
from pointgraph.kernels.operation import Operation
from pointgraph.runtime.modes import autocast_dtype, needs_grad

Maybe = Tensor | None


class Affine(NamedTuple):
    """`x @ weight.T + bias`."""

    weight: Tensor
    bias: Tensor | None = None


class Norm(NamedTuple):
    """Layer norm, or RMS norm unless it `centres`. With no `eps` there is none."""

    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float | None = None
    centres: bool = True


class Residual(NamedTuple):
    """What becomes of a branch: `x + row_scale * dropout(branch)`. Any part may be absent."""

    x: Tensor | None = None
    row_scale: Tensor | None = None
    """`(N, 1)` float32, for stochastic depth."""
    dropout_p: float = 0.0

    def add(self, branch: Tensor, seeds: Tensor | None = None) -> Tensor:
        """The sum, in plain operations."""
        branch = _drop(branch, self.dropout_p, seeds)
        branch = branch if self.row_scale is None else (branch * self.row_scale).to(branch.dtype)
        return branch if self.x is None else self.x + branch


NO_NORM, NO_RESIDUAL = Norm(), Residual()


def linear(
    x: Tensor, affine: Affine, *, norm: Norm = NO_NORM, residual: Residual = NO_RESIDUAL, pieces: int = 1
) -> list[Tensor]:
    """`residual.add(affine(norm(x)))`, its columns split into up to 3 `pieces`. Only one piece takes a residual."""
    shared = _shared_operands(x, affine, norm, residual)
    return _run(_linear, Projection(*shared, affine.weight.shape[0], pieces, centres=norm.centres))


def mlp(
    x: Tensor,
    first: Affine,
    activation: str,
    dropout_p: float,
    second: Affine,
    *,
    norm: Norm = NO_NORM,
    residual: Residual = NO_RESIDUAL,
) -> Tensor:
    """`residual.add(second(dropout(activation(first(norm(x))))))`, for one of `ACTIVATIONS`."""
    trains = needs_grad(x, *first, *second, norm.weight, norm.bias)
    shared, (weight, bias) = _shared_operands(x, first, norm, residual), second
    operands = Projection(
        *shared, weight.shape[0], 1, activation, dropout_p, weight, bias, trains=trains, centres=norm.centres
    )
    return _run(_mlp, operands)[0]


def _shared_operands(
    x: Tensor, affine: Affine, norm: Norm, residual: Residual
) -> tuple[Tensor, Tensor, Maybe, Maybe, Maybe, float | None, Maybe, bool, Maybe, float, torch.dtype | None]:
    added, row_scale, dropout_p = residual
    return x, *affine, *norm[:3], None if added is x else added, added is x, row_scale, dropout_p, autocast_dtype(x)


def _run(operation: Operation[Projection], operands: Projection) -> list[Tensor]:
    kernel: ModuleType | None = operation.find_kernel(x := operands.x)
    if kernel is None or not _is_consistent(operands) or not kernel.serves(operands):
        kernel = None
    elif operands.dropout_p or operands.hidden_dropout_p:
        seeds = draw_seeds((x.shape[0] + operands.width,), x) if operands.dropout_p else None
        hidden_seeds = draw_seeds((x.shape[0] + operands.weight.shape[0],), x) if operands.hidden_dropout_p else None
        operands = operands._replace(seeds=seeds, hidden_seeds=hidden_seeds)
    return [piece for piece in operation(operands, kernel)[1:] if piece is not None]


def _is_matrix(tensor: Tensor) -> bool:
    return tensor.dim() == 2 and tensor.layout is torch.strided


def _is_consistent(operands: Projection) -> bool:
    """Kernels trust shapes, types and devices, so whatever does not fit goes to torch, for its errors."""
    x, weight, out_weight = operands.x, operands.weight, operands.out_weight
    if not _is_matrix(x) or not _is_matrix(weight) or (out_weight is not None and not _is_matrix(out_weight)):
        return False
    (rows, inputs), hidden, width = x.shape, weight.shape[0], operands.width
    shapes = (hidden, inputs), (hidden,), (inputs,), (inputs,), (width, hidden), (width,)
    dtype, device = x.dtype if operands.cast is None else torch.float32, x.device
    for tensor, shape in zip((*operands[1:5], out_weight, operands.out_bias), shapes, strict=True):
        if tensor is not None and (tensor.dtype is not dtype or tensor.shape != shape or tensor.device != device):
            return False
    residual, row_scale = x if operands.adds_input else operands.residual, operands.row_scale
    if residual is not None and (residual.shape != (rows, width) or residual.device != device):
        return False
    return (
        (row_scale is None or (row_scale.shape == (rows, 1) and row_scale.dtype is torch.float32))
        and min(inputs, hidden, width) > 0
        and width % operands.pieces == 0
    )


def _drop(x: Tensor, p: float, seeds: Tensor | None) -> Tensor:
    if seeds is None:
        return F.dropout(x, p) if p else x
    return seeded_dropout(x, seeds[: x.shape[0]], seeds[x.shape[0] :], p)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, cast: torch.dtype | None) -> Tensor:
    if cast is None or autocast_dtype(x) is cast:  # Autocast itself casts each weight only once.
        return F.linear(x, weight, bias)
    return F.linear(x.to(cast), weight.to(cast), None if bias is None else bias.to(cast))


def _plain(operands: Projection) -> Results:
    out = x = operands.x
    if operands.norm_eps is not None:
        out = x if operands.cast is None or operands.norm_weight is None else x.to(operands.norm_weight.dtype)
        if operands.centres:
            out = F.layer_norm(out, x.shape[-1:], operands.norm_weight, operands.norm_bias, operands.norm_eps)
        else:
            out = F.rms_norm(out, x.shape[-1:], operands.norm_weight, operands.norm_eps)
    out = _product(out, operands.weight, operands.bias, operands.cast)
    if operands.out_weight is not None:
        out = _drop(apply(ACTIVATIONS[operands.activation][0], out), operands.hidden_dropout_p, operands.hidden_seeds)
        out = _product(out, operands.out_weight, operands.out_bias, operands.cast)
    residual = Residual(x if operands.adds_input else operands.residual, operands.row_scale, operands.dropout_p)
    out = residual.add(out, operands.seeds)
    return [None, *([out] if operands.pieces == 1 else out.chunk(operands.pieces, dim=1))]


def _flops(operands: Projection) -> int:
    return (
        2
        * operands.x.shape[0]
        * (operands.weight.numel() + (0 if operands.out_weight is None else operands.out_weight.numel()))
    )


_linear = Operation("linear", Projection, kernels.projection, _plain, _flops)
_mlp = Operation("mlp", Projection, kernels.projection, _plain, _flops)
