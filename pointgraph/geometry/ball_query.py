"""The ball query of PointNet++ and of `pyg-lib`'s CUDA kernel, whose cap keeps the lowest rows, not the nearest."""

import torch
from torch import Tensor

from pointgraph import kernels
from pointgraph.geometry.neighbors import Wanted, read_pair, search_edges
from pointgraph.geometry.points import check_and_read, widest
from pointgraph.inputs.clouds import Clouds
from pointgraph.kernels.operands import Search


def ball_query(
    x: Tensor, y: Tensor, r: float, batch_x: Tensor | None, batch_y: Tensor | None, cap: int, skips_same_row: bool
) -> Tensor:
    """`(2, E)` pairs of each row of `y` and the first `cap` rows of `x` closer than `r`, ordered by both."""
    x, clouds, y, query_clouds = read_pair(x, y, batch_x, batch_y, None)
    x, y = widest(x), widest(y)
    check_and_read({"x": x, "y": y})
    if not len(x) or not len(y):
        return x.new_empty(2, 0, dtype=torch.long)
    count = max(clouds.count, query_clouds.count)
    clouds, query_clouds = clouds.with_count(count), query_clouds.with_count(count)
    kernel = kernels.find(kernels.neighbors, x)
    if kernel is None or not hasattr(kernel, "ball_query"):
        return _by_bisection(x, clouds, y, query_clouds, r, cap, skips_same_row)
    request = Search(x, clouds.layout, y, query_clouds.layout, cap, r * r, loop=False, query_side=0, read=int)
    return kernel.ball_query(request, skips_same_row)


def _by_bisection(
    x: Tensor, clouds: Clouds, y: Tensor, query_clouds: Clouds, r: float, cap: int, skips_same_row: bool
) -> Tensor:
    """On any device, from searches for the nearest points in ever shorter runs of each cloud's rows.

    A query takes all that it finds in its run if there is room, and moves on to the next. Then the runs are halved.
    """
    longest, ranks = clouds.longest, clouds.ranks
    cap = min(cap, longest)
    asking = torch.arange(len(y), device=y.device)
    room, passed = torch.full_like(asking, cap), torch.zeros_like(asking)
    taken, length = [], 1 << (longest - 1).bit_length()
    while len(asking):
        runs_in_clouds = clouds.sizes // length + 1
        first_runs, run_count = runs_in_clouds.cumsum(0) - runs_in_clouds, int(runs_in_clouds.sum())
        runs = Clouds(first_runs[clouds.batch] + ranks // length, len(x), x.device, run_count)
        own_clouds = query_clouds.batch[asking]
        own_runs = Clouds(first_runs[own_clouds] + passed // length, len(asking), y.device, run_count)
        wanted = Wanted(int(room.max()) + 1 + skips_same_row, r)
        query, row = search_edges(x, runs.layout, y[asking], own_runs.layout, wanted, False, 0, "x")
        if skips_same_row:
            is_other = asking[query] != row
            query, row = query[is_other], row[is_other]
        found = query.bincount(minlength=len(asking))
        fits = found <= room
        taken.append((asking[query] * len(x) + row)[fits[query]])
        room, passed = room - found * fits, passed + length * fits
        is_open = (room > 0) & (passed < clouds.sizes[own_clouds])
        asking, room, passed, length = asking[is_open], room[is_open], passed[is_open], length // 2
    keys = torch.cat(taken).sort().values
    return torch.stack([keys // len(x), keys % len(x)])
