"""Surface normals, from the plane through each point's neighbours.

A normal is the eigenvector of the least eigenvalue of the neighbours' scatter matrix. That is the largest of its
adjugate, so squaring the adjugate again and again leaves a projector onto the normal. On a line or a pile of
duplicates, it projects onto all the directions that fit, and the normal is the one nearest to where it should point.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from pointgraph import kernels
from pointgraph.geometry.neighbors import Wanted, search_graph
from pointgraph.geometry.points import check_and_read, check_points, read_points, widest_float
from pointgraph.geometry.segments import sorted_layout
from pointgraph.inputs.clouds import Clouds
from pointgraph.kernels.operands import Search
from pointgraph.runtime.checks import check_count, describe
from pointgraph.runtime.modes import is_transformed, is_watched
from pointgraph.runtime.operators import ORDINARY_TENSORS

Viewpoint = Tensor | Sequence[float] | None
_SQUARINGS = 16  # Enough to tell apart eigenvalues that differ by one part in 2,000.


def estimate_normals(pos: Tensor, k: int = 16, batch: Tensor | None = None, towards: Viewpoint = None) -> Tensor:
    """Unit normals of the least-squares plane through each point's `k` nearest, itself included.

    Where many planes fit, as on a line or on duplicates, the one that best faces `towards` is taken.

    Args:
        pos: `(N, 3)` coordinates.
        k: Points in each plane, at least 3. A smaller cloud gives all of its points.
        batch: `(N,)` cloud ids, in any order.
        towards: The viewpoint that normals face, such as the scanner's position: `(3,)`, or `(N, 3)` for one for each
            point. Without it they face upwards, along z.

    Returns:
        `(N, 3)` normals, in the floating-point type of `pos`. They have no gradient.

    Example:
        >>> floor = torch.cartesian_prod(torch.arange(3.0), torch.arange(3.0), torch.zeros(1))
        >>> estimate_normals(floor, towards=(1, 1, -5))[:, 2].unique().tolist()
        [-1.0]
    """
    k, (given, clouds) = check_count("k", k, 3), read_points(pos, batch)
    if given.shape[1] != 3:
        raise ValueError(f"`pos` must have shape (N, 3), got {tuple(pos.shape)}")
    points = given.to(widest_float(given.device)).contiguous()
    directions = _directions(points, towards)
    tolerance = torch.finfo(points.dtype).eps ** 0.5
    is_plain = is_watched() or is_transformed() or type(pos) not in ORDINARY_TENSORS or not len(points)
    if is_plain or (kernel := kernels.find(kernels.normals, points)) is None:
        return _plain(points, clouds, k, directions, tolerance).to(given.dtype)
    check_and_read({"pos": points})
    layout = clouds.layout
    request = Search(points, layout, None, layout, k, torch.inf, loop=True, query_side=0, read=int)
    return kernel.estimate(request, directions, _SQUARINGS, tolerance).to(given.dtype)


def _directions(points: Tensor, towards: Viewpoint) -> Tensor:
    """Where the normals should point: `(1, 3)` or `(N, 3)`."""
    if towards is None:
        return torch.eye(3, dtype=points.dtype, device=points.device)[2:]
    try:
        viewpoints = torch.as_tensor(towards, dtype=points.dtype, device=points.device).detach()
    except (TypeError, ValueError) as error:
        raise TypeError(f"`towards` must hold the coordinates of a viewpoint, got {describe(towards)}") from error
    if viewpoints.shape not in ((3,), (1, 3), points.shape):
        raise ValueError(
            f"`towards` must have shape (3,) or {tuple(points.shape)}, got {tuple(viewpoints.shape)}; "
            "for a viewpoint in each cloud, pass `viewpoints[batch]`"
        )
    return (check_points("towards", viewpoints.reshape(-1, 3), may_wait=False) - points).contiguous()


def _plain(points: Tensor, clouds: Clouds, k: int, directions: Tensor, tolerance: float) -> Tensor:
    projector = _projectors(_scatter_matrices(points, clouds, k), tolerance)
    normals = (projector * directions[:, None]).sum(2)
    is_edge_on = normals.square().sum(1, keepdim=True) <= tolerance * directions.square().sum(1, keepdim=True)
    longest_row = projector.diagonal(dim1=1, dim2=2).argmax(1)
    normals = torch.where(is_edge_on, projector.take_along_dim(longest_row[:, None, None], 1)[:, 0], normals)
    normals = normals / normals.norm(dim=1, keepdim=True)
    return torch.where((normals * directions).sum(1, keepdim=True) < 0, -normals, normals)


def _scatter_matrices(points: Tensor, clouds: Clouds, k: int) -> Tensor:
    """`(N, 3, 3)`, from offsets, which keep their digits far from the origin. One rank at a time bounds memory."""
    neighbors, queries = search_graph(points, clouds, Wanted(k), loop=True, name="pos")
    ptr = sorted_layout(queries, points.shape[0]).ptr
    firsts, counts = ptr[:-1], ptr.diff()
    sums, products = torch.zeros_like(points), points.new_zeros(points.shape[0], 3, 3)
    for rank in range(1, min(k, points.shape[0])):
        places = torch.where(rank < counts, firsts + rank, firsts)  # The first is the point itself, which adds nothing.
        offsets = points[neighbors[places]] - points
        sums += offsets
        products.addcmul_(offsets[:, :, None], offsets[:, None])
    return products - sums[:, :, None] * (sums / counts[:, None])[:, None]


def _projectors(scatter: Tensor, tolerance: float) -> Tensor:
    """Onto the eigenvectors of the least eigenvalue, scaled to a trace of 1."""
    # Without the shift, a line's adjugate would be zero. It changes no eigenvector.
    shifted = _with_unit_trace(scatter) + tolerance * torch.eye(3, dtype=scatter.dtype, device=scatter.device)
    power = _with_unit_trace(torch.linalg.cross(shifted.roll(-1, 1), shifted.roll(-2, 1)))
    for _ in range(_SQUARINGS):  # Not a matmul, whose precision torch's settings may lower.
        power = _with_unit_trace((power[:, :, None] * power[:, None]).sum(3))
    return power


def _with_unit_trace(matrices: Tensor) -> Tensor:
    traces = matrices.diagonal(dim1=1, dim2=2).sum(1)
    return matrices / traces.clamp(min=torch.finfo(matrices.dtype).tiny)[:, None, None]
