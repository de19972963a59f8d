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


@pytest.mark.parametrize("origin", [0, (0.1, -7, 6e6), torch.tensor([0.5, 0.25, 9.0])], ids=str)
def test_an_origin_fixes_the_grid(origin):
    x, pos, batch = ragged([60, 40], shuffle=True, dtype=torch.float64)
    pos = pos * 3 - 1.5
    cells = ((pos - torch.as_tensor(origin, dtype=pos.dtype)) / 0.7).floor().long()
    expected = torch.cat([batch[:, None], cells], dim=1).unique(dim=0, return_inverse=True)[1]
    assert pg.VoxelPool(0.7, origin=origin)(x, pos, batch).inverse.equal(expected)


def test_a_stray_point_does_not_move_a_models_grid():
    x, pos, _ = ragged([200])
    model, stray = pg.PointUNet(x.shape[1], 3, 0.1, (16, 16), neighborhoods=pg.KNN(4), origin=0), pos[:1] - 30.033
    close(model(torch.cat([x, x[:1]]), torch.cat([pos, stray]))[:200], model(x, pos))


@pytest.mark.parametrize("origin", [(0, 0), float("nan"), "zero", ()])
def test_a_bad_origin(origin):
    with pytest.raises(ValueError, match="`origin` must be"):
        pg.VoxelPool(1.0, origin=origin)(*ragged([5]))
