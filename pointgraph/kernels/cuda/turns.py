"""The table of rotary positions in one launch."""

import triton
import triton.language as tl

from pointgraph.kernels.cuda import launch
from pointgraph.kernels.cuda.launch import block, packed
from pointgraph.kernels.cuda.tiles import own_rows, write
from pointgraph.kernels.memory import empty
from pointgraph.kernels.operands import Results, Turns

PLAIN_GRADIENTS = ("pos",)
_CELLS = 512  # Of a program.


@triton.jit(do_not_specialize=["count"])
def _turns(pos, rates, out, count, DIMS: tl.constexpr, PAIRS: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr):
    row, pair = own_rows(ROWS), tl.arange(0, BLOCK)[None, :]
    turns = tl.load(pos + row * DIMS + pair % DIMS, row < count, 0).to(tl.float64) * tl.load(
        rates + pair, pair < PAIRS, 0
    )
    angles = ((turns - tl.floor(turns + 0.5)) * tl.full([], 6.283185307179586, tl.float64)).to(out.dtype.element_ty)
    write(
        out,
        row * (2 * PAIRS),
        row < count,
        tl.reshape(tl.join(tl.cos(angles), tl.sin(angles)), ROWS, 2 * BLOCK),
        2 * PAIRS,
    )


def allocate(operands: Turns) -> Results:
    return [empty((operands.pos.shape[0], operands.rates.shape[0], 2), operands.pos, operands.dtype)]


def forward(operands: Turns, results: Results) -> None:
    (pos, rates, _), side = operands, block(operands.rates.shape[0])
    (count, dims), rows = pos.shape, max(_CELLS // side, 1)
    launch.launch(
        _turns, -(-count // rows), pos, packed(pos), rates, results[0], count, dims, rates.shape[0], side, rows
    )
