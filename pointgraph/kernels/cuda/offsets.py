"""The edge features of relative positions, in one pass over memory."""

import triton
import triton.language as tl

from pointgraph.kernels.cuda import launch
from pointgraph.kernels.cuda.launch import TYPES, block, packed
from pointgraph.kernels.cuda.tiles import own_rows, row_sums, write
from pointgraph.kernels.operands import Offsets, Results

DTYPES = tuple(TYPES)
PLAIN_GRADIENTS = ("pos",)
allocate = Offsets.allocate
_EDGES = 128


@triton.jit(do_not_specialize=["count"])
def _features(pos, edges, out, count, rate: tl.float64, DIMS: tl.constexpr, BLOCK: tl.constexpr, EDGES: tl.constexpr):
    """A tile's columns hold the lifted offset twice."""
    edge, column = own_rows(EDGES), tl.arange(0, BLOCK)[None, :]
    real, axis = edge < count, column % (DIMS + 1)
    source, target = tl.load(edges + edge, real, 0).to(tl.int64), tl.load(edges + count + edge, real, 0).to(tl.int64)
    live = real & (axis < DIMS)
    offset = tl.load(pos + source * DIMS + axis, live, 0) - tl.load(pos + target * DIMS + axis, live, 0)
    offset = offset if out.dtype.element_ty == tl.float64 else offset.to(tl.float32)
    lifted = tl.where(axis < DIMS, offset * tl.full([], rate, offset.dtype), 1)
    unit = lifted / tl.sqrt(row_sums(tl.where(column <= DIMS, lifted * lifted, 0)))
    write(out, edge * (2 * DIMS + 2), real, tl.where(column <= DIMS, unit, unit * unit), 2 * DIMS + 2)


def forward(operands: Offsets, results: Results) -> None:
    pos, edges, length_scale, _ = operands
    count, dims = edges.shape[1], pos.shape[1]
    arguments = packed(pos), edges, results[0], count, 1 / length_scale, dims, block(2 * dims + 2), _EDGES
    launch.launch(_features, -(-count // _EDGES), pos, *arguments)
