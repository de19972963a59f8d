"""Convolution whose kernel is its stride, and its inverse. Each finer voxel is multiplied by one tap's weights."""

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from pointgraph import kernels
from pointgraph.geometry.segments import reduce_segments
from pointgraph.geometry.strides import StridedTaps
from pointgraph.kernels.operands import Layout, Results
from pointgraph.kernels.operation import Operation
from pointgraph.kernels.strided_operands import StridedConvolution
from pointgraph.runtime.checks import check_device, check_float_tensor
from pointgraph.runtime.modes import autocast_dtype

_TILES_PER_TAP = 4  # More would mean less padding, but more copies of the weights.


def _multiply_by_tap(x: Tensor, weight: Tensor, tap: Tensor) -> Tensor:
    """`weight[:, tap[n]] @ x[n]` for each row, as one batched matmul.

    The rows are sorted into equal tiles that each have one tap. Shapes alone decide how many, so there is no host sync.
    """
    (count, inputs), taps = x.shape, weight.shape[1]
    tiles, height = (_TILES_PER_TAP + 1) * taps, count // (_TILES_PER_TAP * taps) + 2
    sizes = tap.new_zeros(taps).scatter_add(0, tap, torch.ones_like(tap))
    spans = (sizes + (height - 1)) // height
    tile_taps = (torch.arange(tiles, device=x.device)[:, None] >= spans.cumsum(0)[:-1]).sum(1)
    padding = spans * height - sizes
    ranks = torch.empty_like(tap).scatter(0, tap.argsort(), torch.arange(count, device=x.device))
    places = ranks + (padding.cumsum(0) - padding).index_select(0, tap)
    tiled = x.new_zeros(tiles * height, inputs).index_put((places,), x).view(tiles, height, inputs)
    products = tiled @ weight.transpose(0, 1).index_select(0, tile_taps).transpose(1, 2)
    return products.flatten(0, 1).index_select(0, places)


def _plain(operands: StridedConvolution, is_trusted: bool = True) -> Results:
    x, weight, bias, tap, parent, ptr, order, is_inverse = operands
    out = _multiply_by_tap(x.index_select(0, parent) if is_inverse else x, weight, tap)
    if not is_inverse:
        out = reduce_segments(out, parent, ptr.shape[0] - 1, "sum", Layout(ptr, order) if is_trusted else None)
    return [out if bias is None else out + bias]


def _flops(operands: StridedConvolution) -> int:
    return 2 * operands.tap.shape[0] * operands.weight.shape[0] * operands.weight.shape[2]


_convolution = Operation("convolve_strided", StridedConvolution, kernels.strided, _plain, _flops)


def convolve_strided(x: Tensor, taps: StridedTaps, weight: Tensor, bias: Tensor | None, is_inverse: bool) -> Tensor:
    """See `StridedVoxelConv` and `InverseVoxelConv`, whose `weight` is `(out, stride, stride, stride, in)`."""
    _check_shapes(x, taps, weight, bias, is_inverse)
    x, weight = x.to(autocast_dtype(x) or x.dtype), weight.to(autocast_dtype(weight) or weight.dtype)
    bias = None if bias is None else bias.to(autocast_dtype(bias) or bias.dtype)
    for name, tensor in ("weight", weight), ("bias", bias):
        if tensor is not None and tensor.dtype != x.dtype:
            raise TypeError(f"`x` is {x.dtype} but `{name}` is {tensor.dtype}; convert one, or use autocast")
    modes, voxels = kernels.read_modes(x), taps._voxels
    indices = taps._tap, voxels.index, voxels.ptr, voxels.order
    operands = StridedConvolution(x, weight.flatten(1, 3), bias, *indices, is_inverse)
    kernel = getattr(modes.kernels, "strided", None)  # Only CPUs have this kernel.
    (out,) = _convolution(operands, kernel, modes) if taps._is_trusted else _plain(operands, is_trusted=False)
    assert out is not None
    return out


def _check_shapes(x: Tensor, taps: StridedTaps, weight: Tensor, bias: Tensor | None, is_inverse: bool) -> None:
    size, device = taps.stride, check_float_tensor("x", x).device
    check_device("weight", check_float_tensor("weight", weight), device)
    check_device("cells", taps._tap, device)
    if weight.dim() != 5 or weight.shape[1:4] != (size, size, size) or not weight.numel():
        raise ValueError(
            f"the taps were prepared with `stride` {size}, so `weight` must have shape "
            f"(out, {size}, {size}, {size}, in), got {tuple(weight.shape)}"
        )
    rows, kind = (taps.num_coarse, "coarser voxel") if is_inverse else (taps.num_voxels, "cell")
    if x.dim() != 2 or guard_or_false(x.shape[0] != rows) or x.shape[1] != weight.shape[4]:
        raise ValueError(
            f"`x` must have shape ({rows}, {weight.shape[4]}), a row for each {kind} and a column for each input "
            f"channel, got {tuple(x.shape)}"
        )
    torch._check(x.shape[0] == rows)  # A compiled graph learns the number of coarser voxels only as it runs.
    if bias is not None:
        check_device("bias", check_float_tensor("bias", bias), device)
        if bias.shape != weight.shape[:1]:
            raise ValueError(f"`bias` must have shape ({weight.shape[0]},), got {tuple(bias.shape)}")
