from collections import defaultdict

import pytest
import torch
from torch_geometric.data import Data

import pointgraph as pg
from tests.reference import DIM, close, nearest, ragged, same_with_gradients


@pytest.mark.parametrize("reduce", ["max", "mean", "sum"])
def test_voxel_pool_equals_a_loop(reduce):
    x, pos, batch = ragged([40, 0, 25], shuffle=True)
    x.requires_grad_()
    members = defaultdict(list)
    for row, cloud in enumerate(batch.tolist()):
        members[cloud, *((pos[row] - pos[batch == cloud].amin(0)) / 0.4).long().tolist()].append(row)
    groups = [members[key] for key in sorted(members)]
    pooled = pg.VoxelPool(0.4, reduce)(Data(x=x, pos=pos, batch=batch))
    function = {"max": torch.amax, "mean": torch.mean, "sum": torch.sum}[reduce]
    same_with_gradients(pooled.x, torch.stack([function(x[rows], 0) for rows in groups]), [x])
    close(pooled.pos, torch.stack([pos[rows].mean(0) for rows in groups]))
    assert pooled.batch.tolist() == [key[0] for key in sorted(members)]
    unpooled = pooled.unpool(pooled.x)
    assert all((unpooled[rows] == pooled.x[voxel]).all() for voxel, rows in enumerate(groups))


def test_voxels_ignore_the_origin_even_on_a_survey_grid():
    pos = torch.randint(300, (3000, 3)).double() * 0.01
    near, far = (pg.VoxelPool(0.1)(pos, pos + shift) for shift in (0, 6_277_550.37))
    assert near.inverse.equal(far.inverse)
    close(far.pos - 6_277_550.37, near.pos, 1e-8)


@pytest.mark.parametrize("r", [None, 0.4])
def test_patch_tokens_equal_a_loop(r):
    embed, (x, pos, batch) = pg.PatchEmbedding(DIM, 8, 4, 5, r).eval(), ragged([30, 0, 3], shuffle=True)
    x.requires_grad_()
    patches = embed(x, pos, batch)
    assert patches.batch.tolist() == [0] * 4 + [2] * 3
    assert patches.pos.equal(pos[pg.fps(pos, batch, num_samples=4, random_start=False)])
    patch, point = nearest(pos, patches.pos, 5, batch, patches.batch, r or torch.inf)
    inputs = torch.cat([(pos[point] - patches.pos[patch]) / (r or 1), x[point]], dim=1)
    same_with_gradients(patches.x, torch.stack([embed.mlp(inputs[patch == p]).amax(0) for p in range(7)]), [x])


def test_patches_are_random_only_in_training():
    embed, data = pg.PatchEmbedding(0, 8, 4, 5), Data(pos=torch.rand(200, 3))
    assert not embed(data).pos.equal(embed(data).pos)
    state = torch.get_rng_state()
    assert embed.eval()(data).x.equal(embed(data).x) and torch.get_rng_state().equal(state)
    assert data.x is None
