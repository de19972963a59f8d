"""Submanifold convolution as a matmul that gathers its rows, and skips the taps that a tile of them lacks.

Each result has one writer, so there are no atomics.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointgraph.kernels.cuda import launch
from pointgraph.kernels.cuda.kernel_map import Schedule, empty_schedule, fill_table, make_schedule, tile_rows
from pointgraph.kernels.cuda.launch import block, has_tensor_cores, packed, product_precision
from pointgraph.kernels.cuda.partial_sums import add_up
from pointgraph.kernels.operands import Convolution, Gradients, Results

__all__ = ["allocate", "backward", "empty_schedule", "fill_table", "forward", "make_schedule", "serves"]
allocate = Convolution.allocate
_LEAST_DEPTH = 1024  # Taps x channels in one partial sum of the output.
_LEAST_SHARE = 1024  # Voxels in one partial sum of the weight's gradient.


class Tiling(NamedTuple):
    side: int
    """The most channels of the result along one side of a tile."""
    step: int
    """The most terms that one step adds: channels in the output, and voxels in the weight's gradient."""
    stages: int
    """A list names a part of the table, which names the features. Each is read ahead, and gets a third of these."""


TILINGS = {"_convolve": Tiling(128, 64, 7), "_sum_outer_products": Tiling(128, 64, 7)}
"""For 16-bit numbers. float32's three matmuls leave room for half the side and half the step."""


class _Shape(NamedTuple):
    taps: int
    inputs: int
    outputs: int
    precision: str | None
    rows: int
    """Of a tile of the schedule."""
    height: int
    width: int
    step: int


@triton.jit(do_not_specialize=["count", "splits"])
def _convolve(
    x,  # (count, inputs)
    schedule,
    weight,  # (outputs, taps, inputs), or (inputs, taps, outputs) if IS_BACKWARD
    bias,  # (outputs,) or None
    out,  # (splits, count, outputs)
    count,
    splits,
    IS_BACKWARD: tl.constexpr,
    S: tl.constexpr,
):
    across: tl.constexpr = (S.outputs + S.width - 1) // S.width
    steps: tl.constexpr = (S.inputs + S.step - 1) // S.step
    program, count = tl.program_id(0), count.to(tl.int64)
    tile, split = (program // across // splits).to(tl.int64), program // across % splits
    place, column = tile * S.rows + tl.arange(0, S.rows), (program % across * S.width + tl.arange(0, S.width))[None, :]
    listed = schedule.taps_of_tile + tile * (1 + S.taps)
    parts, total = tl.load(listed) * steps, tl.full([S.rows, S.width], 0, tl.float32)
    share = tl.cdiv(parts, splits)
    for part in range(split * share, tl.minimum(split * share + share, parts)):
        tap, channel = tl.load(listed + 1 + part // steps), part % steps * S.step + tl.arange(0, S.step)
        source = tl.load(schedule.table + tap * count + place, place < count, -1).to(tl.int64)[:, None]
        features = tl.load(x + source * S.inputs + channel[None, :], (source >= 0) & (channel[None, :] < S.inputs), 0)
        if IS_BACKWARD:
            cells = (channel[:, None].to(tl.int64) * S.taps + (S.taps - 1 - tap)) * S.outputs + column
        else:
            cells = (column.to(tl.int64) * S.taps + tap) * S.inputs + channel[:, None]
        factors = tl.load(weight + cells, (channel[:, None] < S.inputs) & (column < S.outputs), 0)
        total = tl.dot(features, factors, total, input_precision=S.precision)
    if bias is not None:
        total += tl.load(bias + column, (column < S.outputs) & (split == 0), 0).to(tl.float32)
    row = split * count + tl.load(schedule.order + place, place < count, 0)
    is_real = (place[:, None] < count) & (column < S.outputs)
    tl.store(out + row[:, None] * S.outputs + column, total.to(out.dtype.element_ty), is_real)


@triton.jit(do_not_specialize=["count", "stride", "share"])
def _sum_outer_products(
    x,  # (count, inputs)
    schedule,
    grad_out,  # (count, outputs)
    sums,  # (splits, outputs, taps, inputs), each split being `share` of the tiles that have the tap
    count,
    stride,  # Between the taps' lists of tiles.
    share,
    S: tl.constexpr,
):
    across: tl.constexpr = (S.inputs + S.width - 1) // S.width
    down: tl.constexpr = (S.outputs + S.height - 1) // S.height
    steps: tl.constexpr = S.rows // S.step
    program = tl.program_id(0)
    channel = (program % across * S.width + tl.arange(0, S.width))[None, :]
    output = program // across % down * S.height + tl.arange(0, S.height)
    tap, split = (program // (across * down) % S.taps).to(tl.int64), program // (across * down * S.taps)
    listed, total = schedule.tiles_of_tap + tap * stride, tl.full([S.height, S.width], 0, tl.float32)
    for part in range(split * share * steps, tl.minimum(split * share + share, tl.load(listed)) * steps):
        place = tl.load(listed + 1 + part // steps).to(tl.int64) * S.rows + part % steps * S.step + tl.arange(0, S.step)
        source = tl.load(schedule.table + tap * count + place, place < count, -1).to(tl.int64)[:, None]
        row = tl.load(schedule.order + place, place < count, 0).to(tl.int64)[:, None]
        features = tl.load(x + source * S.inputs + channel, (source >= 0) & (channel < S.inputs), 0)
        upstream = tl.load(
            grad_out + row * S.outputs + output[None, :], (source >= 0) & (output[None, :] < S.outputs), 0
        )
        total = tl.dot(tl.trans(upstream), features, total, input_precision=S.precision)
    own = ((split.to(tl.int64) * S.outputs + output[:, None]) * S.taps + tap) * S.inputs + channel
    tl.store(sums + own, total.to(sums.dtype.element_ty), (output[:, None] < S.outputs) & (channel < S.inputs))


def serves(operands: Convolution) -> bool:
    """Whether the tensor cores can do it."""
    return operands.x.dtype is not torch.float64 and has_tensor_cores(operands.x.device)


def _side(size: int, most: int, dtype: torch.dtype) -> int:
    """Of a tile that covers `size`."""
    return block(min(size, most // 2 if dtype is torch.float32 else most), 16)


@lru_cache(maxsize=1024)
def _output_shape(dtype: torch.dtype, taps: int, inputs: int, outputs: int, rows: int, tiling: Tiling) -> _Shape:
    step = _side(inputs, min(tiling.step, 32) if inputs % 64 == 32 else tiling.step, dtype)
    width = _side(outputs, tiling.side, dtype)
    return _Shape(taps, inputs, outputs, product_precision(dtype), rows, rows, width, step)


def _run(x: Tensor, schedule: Schedule, weight: Tensor, bias: Tensor | None, out: Tensor, is_backward: bool) -> None:
    (count, outputs), tiling = out.shape, TILINGS["_convolve"]
    shape = _output_shape(x.dtype, weight.shape[1], x.shape[1], outputs, tile_rows(count), tiling)
    programs = -(-count // shape.rows) * -(-outputs // shape.width)
    splits = max(min(launch.PROGRAMS_TO_FILL // max(programs, 1), shape.taps * shape.inputs // _LEAST_DEPTH), 1)
    target = out if splits == 1 else out.new_empty((splits, count, outputs), dtype=torch.float32)
    arguments = x, schedule, packed(weight), packed(bias), target, count, splits, is_backward, shape
    launch.launch(
        _convolve, programs * splits, x, *arguments, num_warps=shape.rows // 16, num_stages=tiling.stages, maxnreg=255
    )
    if splits > 1:
        add_up(target, out)


def _schedule(operands: Convolution) -> Schedule:
    """Taps that were prepared where this kernel was not in use have none."""
    return Schedule._make(map(Tensor.contiguous, operands.schedule or make_schedule(operands.table)))


def forward(operands: Convolution, results: Sequence[Tensor]) -> None:
    _run(packed(operands.x), _schedule(operands), operands.weight, operands.bias, results[0], is_backward=False)


@lru_cache(maxsize=1024)
def _gradient_shape(dtype: torch.dtype, outputs: int, taps: int, inputs: int, rows: int, tiling: Tiling) -> _Shape:
    is_aligned = inputs % 8 == outputs % 8 == 0  # Else each element takes a load, and an address, of its own.
    step = min(tiling.step if is_aligned and dtype is not torch.float32 else max(tiling.step // 2, 16), rows)
    height, width = _side(outputs, tiling.side, dtype), _side(inputs, tiling.side, dtype)
    return _Shape(taps, inputs, outputs, product_precision(dtype), rows, height, width, step)


def _weight_gradient(x: Tensor, schedule: Schedule, grad_out: Tensor, weight: Tensor) -> Tensor:
    count, tiling, grad = x.shape[0], TILINGS["_sum_outer_products"], weight.new_empty(weight.shape)
    shape = _gradient_shape(x.dtype, *weight.shape, tile_rows(count), tiling)
    programs = shape.taps * -(-shape.outputs // shape.height) * -(-shape.inputs // shape.width)
    # Twice as many as fill the GPU: most taps are in under half of the tiles, so their later splits have no work.
    splits = max(min(-(-2 * launch.PROGRAMS_TO_FILL // programs), count // _LEAST_SHARE), 1)
    sums = grad if splits == 1 else grad.new_empty((splits, *grad.shape), dtype=torch.float32)
    share = -(-count // (splits * shape.rows))
    arguments = x, schedule, grad_out, sums, count, schedule.tiles_of_tap.stride(0), share, shape
    warps = 8 if shape.height * shape.width > 64 * 128 else 4
    launch.launch(
        _sum_outer_products, splits * programs, x, *arguments, num_warps=warps, num_stages=tiling.stages, maxnreg=255
    )
    if splits > 1:
        add_up(sums, grad)
    return grad


def backward(operands: Convolution, saved: Results, grad_results: Sequence[Tensor], wanted: list[str]) -> Gradients:
    """The gradient of `x` is a convolution too, with the taps reversed and the weights transposed."""
    x, weight, schedule = operands.x, operands.weight, _schedule(operands)
    grad_out, grads = grad_results[0].contiguous(), {}
    if "x" in wanted:
        grads["x"] = x.new_empty(x.shape)
        _run(grad_out, schedule, weight, None, grads["x"], is_backward=True)
    if "weight" in wanted:
        grads["weight"] = _weight_gradient(packed(x), schedule, grad_out, weight)
    if "bias" in wanted:
        grads["bias"] = grad_out.sum(0)
    return grads
