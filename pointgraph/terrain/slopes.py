"""Steep ground, whose tops openings cut off. Unlike a roof, it joins the rest without a step. Lengths are in cells."""

import torch
from torch import Tensor

from pointgraph.terrain.planes import Neighbours
from pointgraph.terrain.surfaces import components

_STEP, _SLOPE = 0.15, 0.15
"""A point is on a plane if it is within `_STEP` of it, plus `_SLOPE` times its distance from where that was fitted."""
_ROUNDS = 3
"""The most faces that lie between one that is won back and the ground that was known."""


def add_slopes(is_ground: Tensor, rows: Tensor, around: Neighbours) -> Tensor:
    """`is_ground`, with those of `rows` that lie on smooth faces which mostly run on into the ground.

    Args:
        is_ground: `(V,)`.
        rows: `(n,)` points that are not ground.
        around: Their neighbours.
    """
    count, runs = len(rows), around.runs()
    if not count:
        return is_ground
    tolerance = _STEP + _SLOPE * runs
    # Each neighbour's place in `rows`. The others share one more place, which stands for a level point on no plane.
    places = torch.full_like(is_ground, count, dtype=torch.long)
    places[rows] = own = torch.arange(count, device=rows.device)
    places = places.take(around.rows)

    def of_neighbours(values: Tensor) -> Tensor:
        return torch.nn.functional.pad(values, (0, 1)).index_select(-1, places.flatten()).unflatten(-1, places.shape)

    slopes = around.fit_slopes(torch.ones_like(runs))
    misfits = (around.z - around.rises(slopes)).abs()
    is_planar = misfits.square().mean(0).sqrt() <= 0.05 + 0.1 * runs.mean(0)
    misfits_to_theirs = (around.z - around.rises(of_neighbours(slopes))).abs()
    is_on_theirs = of_neighbours(is_planar) & (misfits_to_theirs <= tolerance)

    # A point on a crest or an eave has no plane of its own. It joins one face, so that it never connects two.
    best = misfits_to_theirs.where(is_on_theirs, torch.inf).min(0, keepdim=True).indices
    is_rim = ~is_planar & is_on_theirs.any(0)
    host = places.gather(0, best)[0].where(is_rim, own)
    is_joined = is_planar & is_on_theirs & (misfits <= tolerance)
    face = components(own.expand_as(places)[is_joined], places[is_joined], count)[host]
    is_on_face = is_planar[host]
    slopes = slopes[:, host] * is_on_face

    # Across a crease, the ground rises by something between what the planes on its two sides do.
    rises, their_rises = around.rises(slopes), around.rises(of_neighbours(slopes))
    least, most = rises.minimum(their_rises), rises.maximum(their_rises)
    runs_on = (around.z >= least - tolerance) & (around.z <= most + tolerance)
    drops = face.bincount((around.z < least - 2 * tolerance).sum(0).double())
    is_ground = is_ground.clone()
    for _ in range(_ROUNDS):
        joints = face.bincount((runs_on & is_ground.take(around.rows)).sum(0).double())
        is_ground[rows] |= is_on_face & (joints > 2 * drops)[face]
    return is_ground
