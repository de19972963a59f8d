"""The edge features of relative positions, in one pass over memory."""

import numpy as np

from pointgraph.kernels.cpu.runtime.jit import DTYPES, Const, Kernel, as_rows
from pointgraph.kernels.cpu.runtime.simd import full, join, load, narrow, repeat, sqrt, store, sum_runs
from pointgraph.kernels.operands import Offsets, Results

__all__ = ["DTYPES", "allocate", "forward"]
PLAIN_GRADIENTS = ("pos",)
_EDGES_PER_TASK = 2**15
allocate = Offsets.allocate


@Kernel
def _features(
    start: int, stop: int, pos: np.ndarray, edges: np.ndarray, out: np.ndarray, rate: float, dims: Const, lifted: Const
) -> None:
    one = full(out, 1, 1)
    for edge in range(start, stop):
        offset = load(pos, edges[0, edge], 0, dims) - load(pos, edges[1, edge], 0, dims)
        unit = join(narrow(offset, one) * rate, one)
        unit *= repeat(1 / sqrt(sum_runs(unit * unit, 1)), lifted)
        store(out, edge, 0, join(unit, unit * unit))


def forward(operands: Offsets, results: Results) -> None:
    pos, edges, length_scale, _ = operands
    dims = Const(pos.shape[1]), Const(pos.shape[1] + 1)
    _features.parallel(edges.shape[1], _EDGES_PER_TASK, *as_rows(pos), edges, results[0], 1 / length_scale, *dims)
