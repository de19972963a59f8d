import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from torch_geometric.data import Batch, Data
from torch_geometric.nn import SAGEConv

import pointgraph as pg
from tests import reference
from tests.reference import close, ragged, randomised, same_with_gradients

MIXED = [pg.Radius(0.3, smooth=True), pg.Window(4), pg.Global()]
each_kind = pytest.mark.parametrize("kind", [pg.PointEncoder, pg.PointUNet])


def build(kind=pg.PointUNet, in_channels=4, out_channels=3, **options):
    return kind(in_channels, out_channels, 0.1, (16, 16, 16), **{"head_size": 8, "neighborhoods": MIXED, **options})


@each_kind
@pytest.mark.parametrize("sizes", [[60, 0, 25, 1], []])
def test_a_pickled_hierarchy_gives_the_same_and_keeps_copies(kind, sizes, device):
    model, (x, pos, batch) = build(kind), ragged(sizes, shuffle=True, dim=4)
    expected, hierarchy = model(x, pos, batch), model.prepare(pos, batch)
    pos.zero_(), batch.zero_()
    hierarchy = pickle.loads(pickle.dumps(hierarchy.to("cpu"))).to(device)
    for _ in range(2):
        same_with_gradients(model(x, hierarchy=hierarchy), expected, list(model.parameters()))


def test_it_moves_with_the_data_that_holds_it():
    data = Data(pos=torch.rand(20, 3))
    data.hierarchy = pg.PointUNet(0, 3, 0.2).prepare(data)
    assert all(level.pos.is_meta for level in data.to("meta").hierarchy.levels)


def test_a_batch_keeps_its_empty_clouds():
    model = build(pg.PointEncoder)
    data = Batch.from_data_list([Data(x=torch.randn(n, 4), pos=torch.rand(n, 3)) for n in (30, 0)])
    close(model(data, hierarchy=model.prepare(data)), model(data))
    assert len(model(data)) == 2


def collate(prepare, clouds):
    data = Batch.from_data_list(clouds)
    return data, prepare(data)


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_build_hierarchies(start, device):
    if device.type != "cpu":
        pytest.skip("workers run on the CPU")
    model = build(conv=None, pos_encoding=lambda dim, size: pg.RotaryEncoding(size))
    clouds = [Data(x=torch.randn(n, 4), pos=torch.rand(n, 3)) for n in (50, 9, 120, 33)]
    model(clouds[0])
    # A spawned worker cannot import this file, so it gets only the package's own function.
    collate_fn = partial(collate, model.prepare) if start == "fork" else model.prepare
    loader = DataLoader(
        clouds, 2 if start == "fork" else None, num_workers=1, collate_fn=collate_fn, multiprocessing_context=start
    )
    pairs = list(loader if start == "fork" else zip(clouds, loader, strict=True))
    assert len(pairs) >= 2
    for data, hierarchy in pairs:
        close(model(data, hierarchy=hierarchy), model(data))


def test_the_unet_is_its_definition():
    options = {"neighborhoods": pg.KNN(4), "pos_encoding": None, "stride": [2, 1.5], "offsets": True, "origin": 0}
    model, (x, pos, batch) = (
        randomised(build(out_channels=None, **options)).double(),
        ragged([40, 15], True, torch.float64, 4),
    )

    def run(stage, x, points, ids):
        for block in stage.blocks:
            x = reference.block(block, x, reference.nearest(points, points, 4, ids, ids, loop=True).flip(0))
        return x

    embedded = rows = reference.linear(model.encoder.stem, x)
    points, ids, down = pos, batch, []
    for stage, widen, size in zip(model.encoder.stages, [None, *model.encoder.widen], [0.1, 0.2, 0.3], strict=True):
        cells, inverse = torch.cat([ids[:, None], (points / size).floor().long()], 1).unique(dim=0, return_inverse=True)
        members = [inverse == voxel for voxel in range(len(cells))]
        rows = rows if widen is None else widen(rows)
        rows = torch.stack([rows[own].mean(0) if widen is None else rows[own].amax(0) for own in members])
        points, ids = torch.stack([points[own].mean(0) for own in members]), cells[:, 0]
        down.append([rows := run(stage, rows, points, ids), points, ids, inverse])
    for ours, theirs in zip(model.encoder.features(x, pos, batch), down, strict=True):
        torch.testing.assert_close(list(ours), theirs)
    for index in 1, 0:
        rows = down[index][0] + model.narrow[index](rows)[down[index + 1][3]]
        down[index][0] = rows = run(model.stages[index], rows, *down[index][1:3])
    torch.testing.assert_close([list(stage) for stage in model.features(x, pos, batch)], down)
    expected = embedded + rows[down[0][3]] + model.offset_stem((pos - down[0][1][down[0][3]]) * 40)
    same_with_gradients(model(x, pos, batch), expected, list(model.parameters()), tolerance=1e-9)


def test_offsets_tell_apart_the_points_of_a_voxel():
    pos = torch.tensor([[0.0, 0.0], [0.05, 0.0], [3.0, 1.0]], dtype=torch.float64)
    plain, model = build(in_channels=0)(None, pos), build(in_channels=0, offsets=True)
    assert torch.equal(plain[0], plain[1]) and not torch.allclose(*model(None, pos)[:2], atol=1e-3)
    close(model(None, pos + 6e6), model(None, pos))


@each_kind
def test_block_keywords_reach_every_block(kind):
    model = build(
        kind,
        neighborhoods=pg.KNN(4),
        norm="graph_norm",
        act="silu",
        dropout=0.25,
        qk_norm=True,
        conv=lambda dim: SAGEConv(dim, dim),
        pos_encoding=lambda dim, size: pg.DistanceEncoding(dim, 3 * size),
    ).eval()
    blocks = [module for module in model.modules() if isinstance(module, pg.TransformerBlock)]
    assert len({id(block.conv) for block in blocks}) == len(blocks) >= 6
    assert all(isinstance(b.mlp.act, nn.SiLU) and b.attn.proj_drop.p == 0.25 and b.attn.q_norm for b in blocks)
    assert {round(block.attn.pos_encoding.length_scale, 6) for block in blocks} == {0.3, 0.6, 1.2}
    x, pos, batch = ragged([40, 30], dim=4)
    close(model(x, pos, batch), torch.cat([model(x[batch == cloud], pos[batch == cloud]) for cloud in (0, 1)]))


def test_mistakes():
    model, (x, pos, _) = build(), ragged([30], dim=4)
    hierarchy = model.prepare(pos)
    for call, error, message in [
        (lambda: model(x[1:], hierarchy=hierarchy), ValueError, "prepared for 30 points"),
        (lambda: model(x, pos, hierarchy=hierarchy), ValueError, "leave them out"),
        (lambda: model(x, hierarchy=pos), TypeError, "what the model's `prepare` returns"),
        (lambda: build(stride=3)(x, hierarchy=hierarchy), ValueError, "was prepared with"),
        (lambda: build(neighborhoods=pg.KNN(3))(x, hierarchy=hierarchy), ValueError, "no pattern for KNN"),
        (lambda: build(conv=SAGEConv(16, 16)), TypeError, "needs its own `conv`"),
        (lambda: build(edge_dim=3), TypeError, "unexpected keywords"),
        (lambda: build(stride=[2]), ValueError, "`stride` must be one value or 3"),
        (lambda: pg.to_onnx(model, x, hierarchy, "unused"), ValueError, "training mode"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.slow
@each_kind
def test_it_compiles_as_one_graph_for_all_sizes(kind):
    torch.compiler.reset()
    model, graphs = build(kind, depths=1), []
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(1) or graph)
    for sizes in [170, 90, 41], [301, 120, 77]:
        x, pos, batch = ragged(sizes, dim=4)
        out = compiled(x, hierarchy=model.prepare(pos, batch))
        same_with_gradients(out, model(x, pos, batch), list(model.parameters()))
    assert len(graphs) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (pg.PointUNet, {"neighborhoods": pg.KNN(8)}),
        (pg.PointUNet, {"offsets": True}),
        (pg.PointEncoder, {"in_channels": 0}),
    ],
)
def test_onnx_runs_at_other_sizes(kind, options, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model, (x, pos, _) = randomised(build(kind, depths=1, **options)).eval(), ragged([90], dim=4)
    takes_x = "in_channels" not in options
    pg.to_onnx(model, x if takes_x else None, model.prepare(pos), tmp_path / "model.onnx")
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    for sizes in [300, 0, 41], [1]:
        x, pos, batch = ragged(sizes, shuffle=True, dim=4)
        feed = model.prepare(pos, batch).tensors() | ({"x": x} if takes_x else {})
        (out,) = session.run(None, {name: tensor.numpy(force=True) for name, tensor in feed.items()})
        close(torch.as_tensor(out), model(x if takes_x else None, pos, batch))
