"""Every kind of mask argument becomes a pattern here."""

import torch
from torch import Tensor

from pointgraph.inputs.clouds import Clouds
from pointgraph.patterns.base import Pattern
from pointgraph.patterns.dense import read_dense_mask
from pointgraph.patterns.edges import read_edge_index
from pointgraph.patterns.graph import graph_between
from pointgraph.patterns.groups import groups_between
from pointgraph.patterns.neighborhoods import Neighborhood
from pointgraph.runtime.checks import describe

Mask = Tensor | Pattern | None


def is_dense_mask(mask: object) -> bool:
    """Whether `mask` is a bool or float tensor, as opposed to a graph."""
    return isinstance(mask, Tensor) and (mask.dtype == torch.bool or mask.is_floating_point())


def read_mask(
    name: str, mask: object, queries: Clouds, keys: Clouds, heads: int, stacked_heads: bool = False
) -> Pattern:
    """The pattern that `mask` describes. `None` means whole clouds."""
    if isinstance(mask, Pattern):
        mask.check_fits(name, queries, keys)
        return mask
    for clouds in (queries,) if keys is queries else (queries, keys):
        clouds.check(may_wait=True)
    if mask is None:
        return groups_between(queries, keys)
    if not isinstance(mask, Tensor):
        fix = "; call it on the points first, as in `KNN(16)(pos, batch)`" if isinstance(mask, Neighborhood) else ""
        raise TypeError(f"`{name}` must be a tensor or a prepared pattern, got {describe(mask)}{fix}")
    if is_dense_mask(mask):
        return groups_between(queries, keys, read_dense_mask(name, mask, queries, keys, heads, stacked_heads))
    return graph_between(read_edge_index(name, mask), queries, keys)
