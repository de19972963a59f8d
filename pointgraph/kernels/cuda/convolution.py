"""Submanifold convolution as a matrix product that gathers its rows. Nothing is scattered, so there are no atomics."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointgraph.kernels.cuda import launch
from pointgraph.kernels.cuda.launch import block, has_tensor_cores, packed, product_precision
from pointgraph.kernels.operands import Convolution, Gradients, Results

_PLACES = 128  # Of a program that searches.
_PROGRAMS = 512  # Enough to fill a large GPU.
_LEAST_SHARE = 1024  # Voxels in one partial sum of the weight's gradient.
_STAGES = 5  # The table is read ahead of the features that it names, so each of the two gets half.
allocate = Convolution.allocate


@triton.jit(do_not_specialize=["count", "halvings", "x_step", "y_step"])
def _match_lines(table, keys, order, count, halvings, x_step, y_step, SIZE: tl.constexpr, PLACES: tl.constexpr):
    """The taps of one line along z have consecutive keys, so one binary search finds them all."""
    program = tl.program_id(0).to(tl.int64)
    line, own = program % (SIZE * SIZE), program // (SIZE * SIZE) * PLACES + tl.arange(0, PLACES)
    shift = (line // SIZE - SIZE // 2) * x_step + (line % SIZE - SIZE // 2) * y_step - SIZE // 2
    wanted, row = tl.load(keys + own, own < count, 0) + shift, tl.load(order + own, own < count, 0)
    place = tl.zeros([PLACES], tl.int64)
    for halving in range(halvings):
        ahead = place + (1 << (halvings - 1 - halving))
        is_below = (ahead <= count) & (tl.load(keys + ahead - 1, ahead <= count, 0) < wanted)
        place = tl.where(is_below, ahead, place)
    for step in tl.static_range(SIZE):
        is_found = (place < count) & (tl.load(keys + place, place < count, 0) == wanted + step)
        source = tl.load(order + place, is_found, -1).to(tl.int32)
        tl.store(table + (line * SIZE + step) * count + row, source, own < count)
        place += is_found.to(tl.int64)


def fill_table(table: Tensor, keys: Tensor, order: Tensor, x_step: int, y_step: int, size: int) -> None:
    """See `find_taps`. `keys` are sorted and distinct, and `order` has their rows."""
    count = len(keys)
    arguments = table, keys, order, count, count.bit_length(), x_step, y_step, size, _PLACES
    launch.launch(_match_lines, triton.cdiv(count, _PLACES) * size * size, keys, *arguments)


@triton.jit(do_not_specialize=["count"])
def _convolve(
    x,  # (count, DEPTH)
    table,  # (TAPS, count)
    weight,  # (WIDTH, TAPS, DEPTH), or (DEPTH, TAPS, WIDTH) if IS_BACKWARD
    bias,  # (WIDTH,) or None
    out,  # (count, WIDTH)
    count,
    TAPS: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    IS_BACKWARD: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
):
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    steps: tl.constexpr = (DEPTH + STEP - 1) // STEP
    program = tl.program_id(0).to(tl.int64)
    row = program // across * ROWS + tl.arange(0, ROWS)
    column = (program % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for part in range(TAPS * steps):
        tap, channel = part // steps, part % steps * STEP + tl.arange(0, STEP)
        source = tl.load(table + tap * count.to(tl.int64) + row, row < count, -1).to(tl.int64)[:, None]
        features = tl.load(x + source * DEPTH + channel[None, :], (source >= 0) & (channel[None, :] < DEPTH), 0)
        if IS_BACKWARD:
            cells = (channel[:, None].to(tl.int64) * TAPS + (TAPS - 1 - tap)) * WIDTH + column
        else:
            cells = (column * TAPS + tap) * DEPTH + channel[:, None]
        factors = tl.load(weight + cells, (channel[:, None] < DEPTH) & (column < WIDTH), 0)
        total = tl.dot(features, factors, total, input_precision=PRECISION)
    if bias is not None:
        total += tl.load(bias + column, column < WIDTH, 0).to(tl.float32)
    is_real = (row[:, None] < count) & (column < WIDTH)
    tl.store(out + row[:, None] * WIDTH + column, total.to(out.dtype.element_ty), is_real)


@triton.jit(do_not_specialize=["count", "share"])
def _sum_outer_products(
    x,  # (count, INPUTS)
    table,  # (TAPS, count)
    grad_out,  # (count, OUTPUTS)
    sums,  # (splits, OUTPUTS, TAPS, INPUTS), each split being `share` voxels
    count,
    share,
    TAPS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PRECISION: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
):
    across: tl.constexpr = (INPUTS + WIDTH - 1) // WIDTH
    down: tl.constexpr = (OUTPUTS + HEIGHT - 1) // HEIGHT
    program = tl.program_id(0).to(tl.int64)
    channel = (program % across * WIDTH + tl.arange(0, WIDTH))[None, :]
    output = program // across % down * HEIGHT + tl.arange(0, HEIGHT)
    tap, split = program // (across * down) % TAPS, program // (across * down * TAPS)
    total = tl.zeros([HEIGHT, WIDTH], tl.float32)
    for first in range(0, share, STEP):
        row = split * share + first + tl.arange(0, STEP)
        source = tl.load(table + tap * count + row, row < count, -1).to(tl.int64)[:, None]
        features = tl.load(x + source * INPUTS + channel, (source >= 0) & (channel < INPUTS), 0)
        cells = row[:, None] * OUTPUTS + output[None, :]
        upstream = tl.load(grad_out + cells, (source >= 0) & (output[None, :] < OUTPUTS), 0)
        total = tl.dot(tl.trans(upstream), features, total, input_precision=PRECISION)
    own = ((split * OUTPUTS + output[:, None]) * TAPS + tap) * INPUTS + channel
    tl.store(sums + own, total, (output[:, None] < OUTPUTS) & (channel < INPUTS))


def serves(operands: Convolution) -> bool:
    """Whether the tensor cores can do it."""
    return operands.x.dtype is not torch.float64 and has_tensor_cores(operands.x.device)


def _side(size: int, most: int, dtype: torch.dtype) -> int:
    """Of a tile that covers `size`. float32's three products leave room for half as much."""
    return min(block(size, 16), most // 2 if dtype is torch.float32 else most)


def _run(x: Tensor, table: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, is_backward: bool) -> None:
    (count, width), depth = out.shape, x.shape[1]
    columns, step = _side(width, 128, x.dtype), _side(depth, 32 if depth % 64 == 32 else 64, x.dtype)
    across = triton.cdiv(width, columns)
    rows = 128 if count * across >= 128 * _PROGRAMS else 64
    launch.launch(
        _convolve,
        triton.cdiv(count, rows) * across,
        x,
        *map(packed, (x, table, weight, bias)),
        out,
        count,
        TAPS=len(table),
        DEPTH=depth,
        WIDTH=width,
        IS_BACKWARD=is_backward,
        PRECISION=product_precision(x.dtype),
        ROWS=rows,
        COLUMNS=columns,
        STEP=step,
        num_warps=rows // 16,
        num_stages=_STAGES,
        maxnreg=launch.register_limit(is_large=True),
    )


def forward(operands: Convolution, results: list[Tensor]) -> None:
    _run(operands.x, operands.table, operands.weight, operands.bias, results[0], is_backward=False)


def _weight_gradient(x: Tensor, table: Tensor, grad_out: Tensor) -> Tensor:
    (count, inputs), taps, outputs = x.shape, len(table), grad_out.shape[1]
    height, width = _side(outputs, 128, x.dtype), _side(inputs, 128, x.dtype)
    is_aligned = inputs % 8 == outputs % 8 == 0  # Else each element takes a load, and an address, of its own.
    step = 64 if is_aligned and x.dtype is not torch.float32 else 32
    tiles = taps * triton.cdiv(outputs, height) * triton.cdiv(inputs, width)
    splits = max(min(triton.cdiv(_PROGRAMS, tiles), count // _LEAST_SHARE), 1)
    sums = x.new_empty((splits, outputs, taps, inputs), dtype=torch.float32)
    launch.launch(
        _sum_outer_products,
        splits * tiles,
        x,
        *map(packed, (x, table, grad_out)),
        sums,
        count,
        triton.cdiv(count, splits * step) * step,
        TAPS=taps,
        INPUTS=inputs,
        OUTPUTS=outputs,
        PRECISION=product_precision(x.dtype),
        HEIGHT=height,
        WIDTH=width,
        STEP=step,
        num_warps=8 if height * width > 64 * 128 else 4,
        num_stages=_STAGES,
        maxnreg=launch.register_limit(is_large=True),
    )
    return (sums[0] if splits == 1 else sums.sum(0)).to(x.dtype)


def backward(operands: Convolution, saved: Results, grad_results: list[Tensor], wanted: list[str]) -> Gradients:
    """The gradient of `x` is a convolution too, with the taps reversed and the weights transposed."""
    x, table, weight, _, _ = operands
    grad_out, grads = grad_results[0].contiguous(), {}
    if "x" in wanted:
        grads["x"] = x.new_empty(x.shape)
        _run(grad_out, table, weight, None, grads["x"], is_backward=True)
    if "weight" in wanted:
        grads["weight"] = _weight_gradient(x, table, grad_out)
    if "bias" in wanted:
        grads["bias"] = grad_out.sum(0)
    return grads
