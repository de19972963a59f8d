"""Dense masks: reading the caller's, and making one from a graph."""

import torch
from torch import Tensor

from pointgraph.inputs.clouds import Clouds
from pointgraph.inputs.tokens import as_additive, broadcasts
from pointgraph.kernels.memory import unexpanded
from pointgraph.patterns.edges import read_edge_index
from pointgraph.patterns.graph import graph_between
from pointgraph.runtime.checks import check_count, check_dense_size, check_device, check_float_tensor
from pointgraph.runtime.modes import has_values, is_exporting


def read_dense_mask(name: str, mask: Tensor, queries: Clouds, keys: Clouds, heads: int, stacked_heads: bool) -> Tensor:
    """A bool or float mask as an additive 4-D one. With `stacked_heads`, 3-D means `(B * h, T, S)`."""
    check_device(name, mask, queries.device)
    shape = (queries.count, heads, queries.longest, keys.longest)
    given = mask
    if stacked_heads and mask.dim() == 3:
        mask = mask.reshape(*shape[:2], *mask.shape[1:]) if mask.shape[0] == shape[0] * heads else mask
    elif mask.dim() < 4:
        mask = mask[(None,) * (4 - mask.dim())]
    if mask.dim() != 4 or not broadcasts(mask, shape):
        fix = "3-D means (B * h, T, S)" if stacked_heads else "3-D means one for each head"
        if given.dim() == 2 and given.shape[0] == 2:
            fix = "an edge_index must hold integers"
        raise ValueError(f"`{name}` must broadcast to (B, h, T, S) = {shape}, got {tuple(given.shape)}; {fix}")
    mask = without_repeats(mask)
    if mask.dtype == torch.bool:
        check_dense_size(f"`{name}`", 4 * mask.numel(), mask.device, "pass an edge_index instead")
    return check_float_tensor(name, as_additive(mask))


def without_repeats(mask: Tensor) -> Tensor:
    """An expanded mask as one that broadcasts, unless a gradient or a recorded program needs its whole shape."""
    is_guarded = torch.compiler.is_dynamo_compiling() and not is_exporting()
    return unexpanded(mask) if not mask.requires_grad and (is_guarded or has_values(mask)) else mask


def pair_places(edge_index: Tensor, queries: Clouds, keys: Clouds) -> tuple[Tensor, Tensor, Tensor]:
    """Each edge's cloud, row and column in the padded layout."""
    source, target = edge_index
    return queries.batch[target], queries.ranks[target], keys.ranks[source]


@torch.compiler.disable
def attention_mask(
    edge_index: Tensor,
    batch: Tensor | None = None,
    num_nodes: int | None = None,
    *,
    batch_size: int | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Turn a graph into an additive mask, for layers that take only dense ones.

    Args:
        edge_index: `(2, E)`; row 1 attends to row 0.
        batch: `(N,)` cloud ids, in any order.
        num_nodes: Number of points. The default is the length of `batch`, or else the highest index plus one.
        batch_size: Number of clouds, if the last ones are empty.
        dtype: A floating-point type; torch's default if `None`.

    Returns:
        `(B, 1, Nmax, Nmax)` in the padded layout: log n for an edge listed n times, `-inf` elsewhere. Padding rows
        attend to themselves.

    Example:
        >>> attention_mask(torch.tensor([[0, 0], [0, 1]]))[0, 0].tolist()
        [[0.0, -inf], [0.0, -inf]]
    """
    edge_index, dtype = read_edge_index("edge_index", edge_index), dtype or torch.get_default_dtype()
    if not dtype.is_floating_point:
        raise TypeError(f"`dtype` must be a floating-point type, got {dtype}")
    if num_nodes is None:
        highest = int(edge_index.max()) if edge_index.numel() else -1
        num_nodes = batch.numel() if isinstance(batch, Tensor) else max(highest + 1, 0)
    clouds = Clouds(batch, check_count("num_nodes", num_nodes, 0), edge_index.device, batch_size)
    count, length = clouds.count, clouds.longest
    fix = "pass the edge_index itself as the mask"
    check_dense_size(
        f"a mask of shape {(count, 1, length, length)}", count * length**2 * dtype.itemsize, clouds.device, fix
    )
    cloud, row, column = pair_places(graph_between(edge_index, clouds, clouds).edge_index, clouds, clouds)
    cells, repeats = ((cloud * length + row) * length + column).unique(return_counts=True)
    mask = torch.full((count, length, length), -torch.inf, dtype=dtype, device=clouds.device)
    mask.view(-1)[cells] = repeats.to(torch.promote_types(dtype, torch.float32)).log().to(dtype)
    mask.diagonal(dim1=1, dim2=2).masked_fill_(torch.arange(length, device=clouds.device) >= clouds.sizes[:, None], 0)
    return mask[:, None]
