"""What holds for every backbone."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch_geometric.data import Batch, Data
from torch_geometric.nn import SAGEConv

import pointgraph as pg
from pointgraph.models.volt import Volt
from tests.reference import close, gradients, same_with_gradients, saved_bytes

GEO = [6e5, 6e6, 0.0]
BUILDERS = {
    "encoder": lambda **options: pg.PointEncoder(4, 3, 0.1, (16, 32), 1, **options),
    "unet": lambda **options: pg.PointUNet(4, 3, 0.1, (16, 32), 1, **options),
    "ptv3": lambda **options: pg.PointTransformerV3(4, 3, 0.05, (16, 32), 2, (16,), patch_size=32, **options),
    "ptv3-1.5.1": lambda **options: BUILDERS["ptv3"](variant="ptv3-1.5.1", **options),
    "volt": lambda **options: Volt(4, 3, 0.05, 32, 2, 16, head_size=16, **options),
}
each_backbone = pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)


def clouds(*sizes):
    return Batch.from_data_list([Data(x=torch.randn(size, 4), pos=torch.rand(size, 3)) for size in sizes])


@each_backbone
def test_a_hierarchy_of_other_points_is_refused(build, device):
    if device.type != "cpu":
        pytest.skip("a GPU reports this as an assertion")
    model, data = build().eval(), clouds(100, 200)
    hierarchy, regrouped = model.prepare(data), Data(x=data.x, pos=data.pos, batch=data.batch.flip(0))
    for other in clouds(150, 100, 50), clouds(100, 200), regrouped, Data(x=data.x, pos=data.pos[:, :2]):
        for call in model, model.features:
            with pytest.raises(ValueError, match="`hierarchy` was prepared for another"):
                call(other, hierarchy=hierarchy)
    with pytest.raises(ValueError, match="another `batch`"):
        model(data, hierarchy=model.prepare(data.pos))
    narrowed = Data(x=data.x, pos=data.pos.half(), batch=data.batch)
    close(model(narrowed, hierarchy=hierarchy), model(data))


class Slabs(pg.Neighborhood):
    def __init__(self, width):
        self.width, self.calls = width, 0

    def groups(self, pos, batch):
        self.calls += 1
        return (self.width(pos[:, 0]) if callable(self.width) else pos[:, 0] / self.width).floor().long()


@pytest.mark.parametrize(
    "widths", [(0.1, 0.5), (0.5, -0.5), (lambda x: x * 9, lambda x: x * 2), (torch.tensor(0.1), torch.tensor(0.5))]
)
def test_a_hierarchy_tells_apart_neighborhoods_of_one_class(widths):
    data, (first, second) = clouds(300), (BUILDERS["unet"](neighborhoods=Slabs(width)) for width in widths)
    hierarchy = first.prepare(data)
    with pytest.raises(ValueError, match="has no pattern"):
        second(data.x, hierarchy=hierarchy)
    close(first(data.x, hierarchy=pickle.loads(pickle.dumps(hierarchy))), first(data))


def test_a_changed_neighborhood_needs_a_new_hierarchy():
    data, model = clouds(300), BUILDERS["unet"](neighborhoods=(slabs := Slabs(0.1)))
    hierarchy, slabs.width = model.prepare(data), 0.5
    with pytest.raises(ValueError, match="has no pattern"):
        model(data.x, hierarchy=hierarchy)


@each_backbone
@pytest.mark.parametrize("choose", [torch.enable_grad, pg.disable_kernels])
def test_a_hierarchy_from_inference_mode_can_be_trained_on(build, choose, device):
    model, data = build().eval(), clouds(100, 200)
    with torch.inference_mode():
        hierarchy = model.prepare(data.clone()).to(device)
        model(data.x, hierarchy=hierarchy)
    with choose():
        same_with_gradients(model(data.x, hierarchy=hierarchy), model(data), list(model.parameters()), tolerance=1e-4)


@pytest.mark.parametrize("neighborhood", [pg.KNN(4), pg.Window(8), pg.Global(), pg.CurvePatches(8), "ids", "edges"])
@pytest.mark.parametrize("backend", ["fused", "padded", "scatter"])
def test_a_pattern_from_inference_mode_can_be_trained_on(neighborhood, backend):
    block, x = pg.TransformerBlock(16, 2, norm="graph_norm"), torch.randn(30, 16, requires_grad=True)

    def prepare():
        cells, batch = (torch.arange(90).view(30, 3) * 7 % 11).float(), torch.arange(30) % 2
        if neighborhood == "ids":
            return pg.Groups(cells[:, 0].long(), batch)
        if neighborhood == "edges":
            return pg.Graph(pg.knn_graph(cells, 3, batch), 30, batch)
        return neighborhood(cells, batch)

    with pg.attention_backend(backend):
        with torch.inference_mode():
            block(x, pattern := prepare())
        same_with_gradients(block(x, pattern), block(x, prepare()), [x])


def test_prepared_objects_move_with_their_data_and_keep_their_integers():
    model, data = BUILDERS["ptv3"]().eval(), clouds(60)
    data.hierarchy, data.graph, data.groups = model.prepare(data), pg.KNN(4)(data.pos), pg.Window(8)(data.pos)
    moved = copy.copy(data).to("meta")
    assert moved.graph.edge_index.is_meta and moved.groups.query_clouds.device.type == "meta"
    assert moved.hierarchy.pos.is_meta
    assert data.graph.to(torch.bfloat16).edge_index.equal(data.graph.edge_index)
    close(model(data.x, hierarchy=data.hierarchy.to(data.x.device, torch.bfloat16)), model(data), 0)


@each_backbone
def test_a_georeference_changes_nothing_on_centimetre_coordinates(build):
    model, x, pos = build().eval(), torch.randn(1000, 4), torch.randint(100, (1000, 3)).double() * 0.01
    stages = (model.features(x, each) for each in (pos, pos + torch.tensor(GEO, dtype=torch.float64)))
    assert all(near.inverse.equal(far.inverse) for near, far in zip(*stages, strict=True))


@pytest.mark.parametrize("module", [*BUILDERS.values(), lambda: pg.VoxelPool(0.1)], ids=[*BUILDERS, "pool"])
def test_coordinates_coarser_than_the_voxels_are_refused(module):
    x, near = torch.randn(200, 4), 3 * torch.rand(200, 3)
    far, batch = near + torch.tensor(GEO), (torch.arange(200) >= 180).long()
    for pos, ids in (far, None), (-far, None), (torch.where(batch[:, None] > 0, far, near), batch):
        with pytest.raises(ValueError, match=r"float32.*float64"):
            module()(x, pos, ids)


def test_one_far_outlier_is_no_coarse_cloud():
    pos = torch.cat([torch.rand(50, 3), torch.tensor([[1e7, 0, 0]])])
    assert pg.VoxelPool(0.1)(torch.ones(51, 1), pos).pos.max() == 1e7


@pytest.mark.parametrize(
    "pool",
    [
        pg.VoxelPool(0.05),
        nn.Sequential(pg.VoxelPool(0.05), pg.TransformerBlock(4, 1), pg.VoxelPool(0.1)),
        pg.PatchEmbedding(4, 4, 5, 8),
        lambda data: pickle.loads(pickle.dumps(pg.VoxelPool(0.05)(data))),
        lambda data: pg.PointUNet(4, None, 0.1, (4,), 1, head_size=4).features(data)[0],
    ],
)
def test_pooling_keeps_empty_clouds_at_the_end(pool, device):
    pooled = (pool.to(device) if isinstance(pool, nn.Module) else pool)(clouds(100, 50, 0))
    assert len(BUILDERS["encoder"]()(pooled)) == 3 and len(pooled) == 4
    assert len(pg.Attention(4, 1)(pooled, return_attention_weights=True)[1]) == 3


@each_backbone
@pytest.mark.parametrize("norm", ["batch_norm", nn.BatchNorm1d, "instance_norm"])
@pytest.mark.parametrize("count", [0, 1, 5])
def test_training_on_one_voxel_or_none(build, norm, count):
    model = build(norm=norm).train()
    out = model(torch.randn(count, 4), 0.04 * torch.rand(count, 3))
    assert out.isfinite().all() and all(each.isfinite().all() for each in model.buffers())
    assert all(module.training for module in model.modules())
    out.sum().backward()


@each_backbone
def test_checkpointing_changes_neither_gradients_nor_statistics(build):
    plain, data, results = build(norm="batch_norm", drop_path=0.2), clouds(100, 200), []
    lean = build(norm="batch_norm", drop_path=0.2, checkpoint=True)
    lean.load_state_dict(plain.state_dict())
    for model in plain, lean:
        torch.manual_seed(1)
        out = model(data)
        results.append([out, gradients(out, list(model.parameters())), dict(model.named_buffers())])
    torch.testing.assert_close(*results)
    assert saved_bytes(lambda: lean(data)) < 0.5 * saved_bytes(lambda: plain(data))


@each_backbone
def test_every_module_with_a_forward_is_called(build):
    model, data, silent = build().eval(), clouds(100), set()
    expected = model(data)
    for name, module in model.named_modules():
        if type(module).forward is not nn.Module.forward:
            silent.add(name)
            module.register_forward_hook(lambda *_, name=name: silent.discard(name))
    close(model(data), expected, 1e-4)
    assert not silent


@each_backbone
def test_repeated_cells_are_points_of_one_voxel(build):
    model, cells, x = build().eval(), torch.randint(8, (600, 3)), torch.randn(600, 4)
    close(model(x, cells=cells), model(x, (cells + 0.5) * model.voxel_size))


def test_ptv3_takes_the_block_options():
    model = BUILDERS["ptv3"](qk_norm=True, gated=True, act="silu", norm=nn.RMSNorm, pos_encoding="rope")
    blocks = [module for module in model.modules() if isinstance(module, pg.TransformerBlock)]
    assert all(b.attn.q_norm and isinstance(b.mlp.act, nn.SiLU) and isinstance(b.norm1, nn.RMSNorm) for b in blocks)
    assert {round(block.attn.pos_encoding.length_scale, 6) for block in blocks} == {0.2, 0.4}
    assert all(grad.isfinite().all() for grad in gradients(model(clouds(90, 40)), list(model.parameters())))
    for options, error in ({"conv": lambda dim: SAGEConv(dim, dim)}, ValueError), ({"edge_dim": 3}, TypeError):
        with pytest.raises(error, match=r"need a graph|unexpected keywords"):
            BUILDERS["ptv3"](**options)
