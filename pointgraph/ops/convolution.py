"""Submanifold convolution: only occupied voxels are read, and only they get a result."""

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from pointgraph import kernels
from pointgraph.geometry.taps import Taps
from pointgraph.kernels.operands import Convolution, Results, precise_dtype
from pointgraph.kernels.operation import Operation
from pointgraph.ops.casts import cast_together
from pointgraph.runtime.checks import check_device, check_float_tensor, describe


def _plain(operands: Convolution) -> Results:
    """A line of taps at a time. Multiplying before gathering leaves autograd no gathered copy of `x` to keep."""
    x, table, weight, bias, size, _ = operands
    outputs, dtype = weight.shape[0], precise_dtype(x)
    padded = pad(x, (0, 0, 1, 0))  # An empty tap reads this first row of zeros.
    places = (table.long() + 1).unflatten(0, (-1, size)) * size + torch.arange(size, device=x.device)[:, None]
    lines = weight.transpose(0, 1).reshape(size * size, size * outputs, weight.shape[2])
    total = x.new_zeros((), dtype=dtype) if bias is None else bias.to(dtype)
    for line, place in zip(lines.unbind(), places.flatten(1).unbind(), strict=True):
        products = linear(padded, line).view(-1, outputs).index_select(0, place)
        total = total + products.view(size, x.shape[0], outputs).sum(0, dtype=dtype)
    return [total.to(x.dtype)]


def _flops(operands: Convolution) -> int:
    """As if every tap were occupied: the counter sees only shapes."""
    return 2 * operands.x.shape[0] * operands.weight.numel()


_convolution = Operation("convolve", Convolution, kernels.convolution, _plain, _flops)


def convolve(x: Tensor, taps: Taps, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`(N, out)` from `(N, in)` features and an `(out, k, k, k, in)` weight. See `VoxelConv`."""
    _check_shapes(x, taps, weight, bias)
    modes = kernels.read_modes(weight)
    if modes.autocast_dtype is not None and x.dtype is not torch.float64:
        x, weight, bias = cast_together(modes.autocast_dtype, x, weight, bias)  # type: ignore[assignment]
    for name, tensor in ("weight", weight), ("bias", bias):
        if tensor is not None and tensor.dtype != x.dtype:
            raise TypeError(f"`x` is {x.dtype} but `{name}` is {tensor.dtype}; convert one, or use autocast")
    operands = Convolution(x, taps._table, weight.flatten(1, 3), bias, taps.kernel_size, taps._schedule)
    kernel = modes.kernels.convolution if modes.kernels and taps._is_trusted else None
    (out,) = _convolution(operands, kernel if kernel and kernel.serves(operands) else None, modes)
    assert out is not None
    return out


def _check_shapes(x: Tensor, taps: Taps, weight: Tensor, bias: Tensor | None) -> None:
    if not isinstance(taps, Taps):
        raise TypeError(f"`taps` must be a `Taps`, got {describe(taps)}")
    size, device = taps.kernel_size, check_float_tensor("x", x).device
    check_device("weight", check_float_tensor("weight", weight), device)
    if weight.dim() != 5 or weight.shape[1:4] != (size, size, size) or not weight.numel():
        raise ValueError(
            f"the taps were prepared with `kernel_size` {size}, so `weight` must have shape "
            f"(out, {size}, {size}, {size}, in), got {tuple(weight.shape)}"
        )
    if x.dim() != 2 or x.shape[0] != taps.num_voxels or x.shape[1] != weight.shape[4]:
        raise ValueError(
            f"`x` must have shape ({taps.num_voxels}, {weight.shape[4]}), a row for each cell and a column for each "
            f"input channel, got {tuple(x.shape)}"
        )
    check_device("cells", taps._table, device)
    if bias is not None:
        check_device("bias", check_float_tensor("bias", bias), device)
        if bias.shape != weight.shape[:1]:
            raise ValueError(f"`bias` must have shape ({weight.shape[0]},), got {tuple(bias.shape)}")
