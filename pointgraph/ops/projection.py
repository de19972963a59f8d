"""A linear and an MLP on `(N, C)` rows, each with the norm before it and the dropout and residual after it."""

from collections.abc import Hashable, Sequence
from operator import attrgetter
from types import ModuleType

import torch
from torch import Tensor
from torch.nn import functional as F

from pointgraph import kernels
from pointgraph.kernels.elementwise import ACTIVATIONS, apply, draw_seeds, seeded_dropout
from pointgraph.kernels.errors import KernelError
from pointgraph.kernels.operands import Linears, Projection, Results
from pointgraph.kernels.operation import Operation
from pointgraph.runtime.modes import Modes, autocast_dtype, needs_grad
from pointgraph.runtime.operators import ORDINARY_TENSORS

_form = attrgetter("__class__", "dtype", "device", "layout")
Kept = dict[Hashable, ModuleType]
"""The kernels chosen for one `Linears`, each bound to its parameters. It must not outlive a change to those."""


def project(
    x: Tensor,
    linears: Linears,
    modes: Modes,
    residual: Tensor | None = None,
    row_scale: Tensor | None = None,
    pieces: int = 1,
    kept: Kept | None = None,
) -> Sequence[Tensor]:
    """`residual + row_scale * linears(x)`, its columns split into up to 3 `pieces`. Only one piece takes a residual."""
    kernel = form = None
    if kept is not None and not modes.is_watched:
        form = modes, _form(x), x.shape[1:], residual is x or (residual is not None and _form(residual))
        kernel = kept.get(form)
    width = (linears.weight if linears.out_weight is None else linears.out_weight).shape[0]
    rows_fit = residual is None or residual.shape == (x.shape[0], width)
    is_plain_call = row_scale is None and not linears.dropout_p and not linears.hidden_dropout_p
    if kernel and rows_fit and is_plain_call and not torch.is_grad_enabled() and kernel.infer:
        try:
            return kernel.infer(x, residual)
        except KernelError:
            pass  # The operation below meets it again, and goes on without the kernel.

    is_mlp, adds_input = linears.out_weight is not None, residual is x
    trains = not is_mlp or needs_grad(x, *linears[:4], linears.out_weight, linears.out_bias)
    other = None if adds_input else residual
    operands = Projection(x, *linears, other, adds_input, row_scale, modes.autocast_dtype, width, pieces, trains)
    if not modes.kernels or not rows_fit or (row_scale is not None and not _is_column(row_scale, x.shape[0])):
        kernel = None
    elif kernel is None and _is_consistent(operands):
        kernel = modes.kernels.projection.choose(operands)
        if kept is not None and form and (bound := _bind(kernel, operands)):
            kernel = kept[form] = bound
    if kernel and (linears.dropout_p or linears.hidden_dropout_p):
        rows, hidden = x.shape[0], linears.weight.shape[0]
        operands = operands._replace(
            seeds=draw_seeds((rows + width,), x) if linears.dropout_p else None,
            hidden_seeds=draw_seeds((rows + hidden,), x) if linears.hidden_dropout_p else None,
        )
    return (_mlp if is_mlp else _linear)(operands, kernel, modes)[1:]  # type: ignore[return-value]


def _is_column(row_scale: Tensor, rows: int) -> bool:
    return row_scale.shape == (rows, 1) and row_scale.dtype is torch.float32


def _bind(kernel: ModuleType | None, operands: Projection) -> ModuleType | None:
    """`kernel` for these parameters and any number of rows, if it offers that. `infer` then skips autograd too."""
    residual = operands.x if operands.residual is None else operands.residual
    are_ordinary = type(operands.x) in ORDINARY_TENSORS and type(residual) in ORDINARY_TENSORS
    return kernel.bind(operands) if kernel and hasattr(kernel, "bind") and are_ordinary else None


def add_branch(residual: Tensor | None, branch: Tensor, row_scale: Tensor | None) -> Tensor:
    """`residual + row_scale * branch`, in plain operations."""
    branch = branch if row_scale is None else (branch * row_scale).to(branch.dtype)
    return branch if residual is None else residual + branch


def _is_consistent(operands: Projection) -> bool:
    """Kernels trust shapes, types and devices, so whatever does not fit goes to torch, for its errors."""
    x, weight, out_weight = operands.x, operands.weight, operands.out_weight
    if x.dim() != 2 or x.layout is not torch.strided or weight.layout is not torch.strided:
        return False
    if out_weight is not None and out_weight.layout is not torch.strided:
        return False
    inputs, hidden, width, device = x.shape[1], weight.shape[0], operands.width, x.device
    dtype = x.dtype if operands.cast is None else torch.float32
    for tensor, shape in (
        (weight, (hidden, inputs)),
        (operands.bias, (hidden,)),
        (operands.norm_weight, (inputs,)),
        (operands.norm_bias, (inputs,)),
        (out_weight, (width, hidden)),
        (operands.out_bias, (width,)),
    ):
        if tensor is not None and (tensor.dtype is not dtype or tensor.shape != shape or tensor.device != device):
            return False
    if (residual := x if operands.adds_input else operands.residual) is not None:
        has_fitting_type = residual.dtype is dtype if operands.cast is None else residual.dtype is not torch.float64
        if not has_fitting_type or residual.device != device:
            return False
    return inputs > 0 and hidden > 0 and width > 0 and width % operands.pieces == 0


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
    out = _drop(out, operands.dropout_p, operands.seeds)
    out = add_branch(x if operands.adds_input else operands.residual, out, operands.row_scale)
    return [None, *([out] if operands.pieces == 1 else out.chunk(operands.pieces, dim=1))]


def _flops(operands: Projection) -> int:
    return (
        2
        * operands.x.shape[0]
        * (operands.weight.numel() + (0 if operands.out_weight is None else operands.out_weight.numel()))
    )


_linear = Operation("linear", Projection, kernels.projection, _plain, _flops)
_mlp = Operation("mlp", Projection, kernels.projection, _plain, _flops)
