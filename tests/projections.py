"""Running modules as one operation, to test the projection kernels."""

from pointgraph.kernels import read_modes
from pointgraph.layers import fusion
from pointgraph.ops.projection import project


def fused(x, linear, residual=None, row_scale=None, pieces=1, **parts):
    """The pieces of `residual + row_scale * dropout(linear(norm(x)))`, with the other fields of `fusion.Parts`."""
    modes, (chain,) = read_modes(x), fusion._read_chains([fusion.Parts(linear, **parts)])
    return project(x if chain.norm is None else chain.norm(x), chain.linears, modes, residual, row_scale, pieces)
