"""Norms and stochastic depth that respect clouds and padding."""

import inspect
from functools import partial

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn

from pointgraph.inputs.tokens import Tokens
from pointgraph.kernels.operands import dropout_scale
from pointgraph.layers.fusion import Part
from pointgraph.layers.resolvers import behind_wrappers


def row_norm(norm: Part, tokens: Tokens) -> Part:
    """`norm` as a function of the rows. One that pools over rows is told the clouds, and never sees padding."""
    if type(norm) in (nn.LayerNorm, nn.RMSNorm, nn.Identity) or (
        type(norm) is pyg.LayerNorm and getattr(norm, "mode", None) == "node"
    ):
        return norm
    return partial(_pooled_norm, norm, tokens)


@torch.compiler.disable
def _pooled_norm(norm: Part, tokens: Tokens, x: Tensor) -> Tensor:
    per_cloud = isinstance(norm, nn.Module) and "batch" in inspect.signature(behind_wrappers(norm).forward).parameters
    rows = tokens.real_rows()
    real = x if rows is None else x.index_select(0, rows)
    if per_cloud and not len(real):  # PyG's norms cannot count the clouds of nothing.
        return x * 0
    batch = tokens.clouds.batch if rows is None else tokens.clouds.batch[rows]
    out = norm(real, **{"batch": batch} if per_cloud else {})
    return out if rows is None else out.new_zeros(x.shape).index_copy(0, rows, out)


def drop_clouds(p: float, tokens: Tokens) -> Tensor | None:
    """Stochastic depth: `(N, 1)` factors that drop a residual branch for whole clouds."""
    if not p:
        return None
    clouds = tokens.clouds
    if (count := clouds.count_if_known(may_wait=False)) is not None:
        places = clouds.batch
    else:  # Counting the clouds would mean waiting for their ids, so each takes the draw at its first sorted place.
        count, places = clouds.num_rows, torch.searchsorted(clouds.batch.sort().values, clouds.batch.contiguous())
    kept = torch.rand(count, 1, device=clouds.device) >= p
    return (kept.float() * dropout_scale(p)).index_select(0, places)
