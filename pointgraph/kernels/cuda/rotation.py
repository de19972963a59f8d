"""Rotary positions in one pass over memory."""

from typing import NamedTuple

import triton
import triton.language as tl

from pointgraph.kernels.cuda import launch
from pointgraph.kernels.cuda.launch import TYPES, block, packed, strided
from pointgraph.kernels.cuda.tiles import own_rows, read, write
from pointgraph.kernels.operands import Gradients, Results, Rotation

DTYPES = tuple(TYPES)
PLAIN_GRADIENTS = ("table",)
allocate = Rotation.allocate
_CELLS = 2048  # Of a program.


class _Shape(NamedTuple):
    heads: int
    size: int
    stride: int
    table_heads: int
    block: int
    pairs: int


@triton.jit(do_not_specialize=["count"])
def _rotate(x, table, out, count, direction, S: tl.constexpr):
    """A tile's rows are pairs of a point and a head."""
    pair = own_rows(S.pairs)
    row, head, real = pair // S.heads, pair % S.heads, pair // S.heads < count
    turn = read(table, (row * S.table_heads + head % S.table_heads) * S.size, real, S.size, S.block)
    cos, sin = tl.split(tl.reshape(turn, S.pairs, S.block // 2, 2))
    values = read(x, row * S.stride + head * S.size, real, S.size, S.block).to(turn.dtype)
    even, odd = tl.split(tl.reshape(values, S.pairs, S.block // 2, 2))
    turned = tl.join(even * cos - odd * (sin * direction), odd * cos + even * (sin * direction))
    write(out, pair * S.size, real, tl.reshape(turned, S.pairs, S.block), S.size)


def forward(operands: Rotation, results: Results, direction: float = 1.0) -> None:
    x, table = strided(operands.x), operands.table
    count, heads, size = x.shape
    side = block(size)
    shape = _Shape(heads, size, x.stride(0), table.shape[1], side, max(_CELLS // side, 1))
    programs = -(-count * heads // shape.pairs)
    launch.launch(_rotate, programs, x, x, packed(table), results[0], count, direction, shape, num_warps=8)


def backward(operands: Rotation, saved: Results, grad_results: Results, wanted: list[str]) -> Gradients:
    return operands.turn_back(forward, grad_results)
