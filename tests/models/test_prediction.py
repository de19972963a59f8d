"""Prediction on scans that take several tiles."""

import math
from functools import partial

import pytest
import torch
from torch_geometric.data import Batch, Data
from tqdm import tqdm

import pointgraph as pg
from pointgraph.geometry import boxes
from pointgraph.models import prediction
from pointgraph.models.prediction import predict
from pointgraph.models.volt import Volt
from tests.reference import close, randomised


def patchwise_volt(**options):
    """Its attention adds nothing, so a point's row depends only on its own patch."""
    return Volt(4, 3, 0.1, 16, 1, 8, head_size=16, stride=3, layer_scale=0.0, **options)


LOCAL = {
    "volt": patchwise_volt,
    "volt from its corner": partial(patchwise_volt, origin=None),
    "ptv3": lambda: pg.PointTransformerV3(4, 3, 0.1, (16,) * 3, 0, (), variant="sonata", head_size=16),
    "unet": lambda: pg.PointUNet(4, 3, 0.1, (16,), 0),
    "unet with an origin": lambda: pg.PointUNet(4, 3, 0.1, (16, 16), 0, 0, origin=0.03),
}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(boxes, "_CHUNK", 500)


def scan(count, length=12.0):
    """A strip, in scan order and far from the origin."""
    pos = torch.rand(count, 3, dtype=torch.float64) * torch.tensor([length, 0.5, 0.3]) + torch.tensor([6e5, -40.17, 3])
    return Data(x=torch.randn(count, 4), pos=pos[pos[:, 0].argsort()])


def attending():
    return randomised(Volt(4, 3, 0.1, 16, 1, 8, head_size=16)).eval()


@pytest.mark.parametrize("kind", ["even", "uneven", "one spot", "two spots", "outlier"])
def test_each_point_is_in_one_core_within_the_budget(kind):
    pos = {
        "even": torch.rand(5000, 2),
        "uneven": torch.randn(5000, 3) ** 5,
        "one spot": torch.zeros(5000, 2),
        "two spots": (torch.rand(5000, 1) < 0.01).float(),
        "outlier": torch.cat([torch.rand(4999, 3), torch.full((1, 3), 1e4)]),
    }[kind]
    tiles = list(boxes.ChunkedCloud(pos).tiles(200, 0.1 if kind == "uneven" else 0.03))
    assert torch.cat([rows[is_core] for rows, is_core in tiles]).sort().values.equal(torch.arange(5000))
    for rows, is_core in tiles:
        core = pos[rows[is_core]]
        assert (rows.diff() > 0).all() and len(core) <= 800 and len(rows) <= 1.25 * len(core)
        assert len(pg.VoxelPool(0.1 if kind == "uneven" else 0.03)(core, core).x) <= 200
        distance = torch.maximum(core.amin(0) - pos, pos - core.amax(0)).amax(1)
        assert distance.index_fill(0, rows, math.inf).min() >= distance[rows].max()


def test_the_cut_holds_no_tensor_as_long_as_the_scan():
    pos = torch.rand(40_000, 3, device="cpu")
    with torch.profiler.profile(profile_memory=True) as profile:
        next(boxes.ChunkedCloud(pos).tiles(200, 0.01))
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < len(pos)


@pytest.mark.parametrize("build", LOCAL.values(), ids=LOCAL)
@pytest.mark.parametrize("views", [1, 2])
def test_tiles_lie_on_the_grid_of_the_whole_scan(build, views):
    model, data, sizes = build().eval(), scan(3000), []
    expected = model(data)
    if views == 2:
        expected = (expected + model(data.x, data.pos * torch.tensor([-1, -1, 1]))) / 2
    model.register_forward_hook(lambda _, __, out: sizes.append(len(out)))
    close(predict(model, data, views, max_voxels=600), expected, 1e-5)
    assert len(sizes) >= 3 * views and sum(sizes) <= 1.25 * 3000 * views
    assert model.eval()(data).equal(predict(model, data))


def test_a_scan_may_be_longer_than_one_call_allows():
    model, data = LOCAL["ptv3"]().eval(), scan(3000, length=3e5)
    with pytest.raises(ValueError, match="past the limit"):
        model(data)
    close(predict(model, data, max_voxels=800)[:500], model(data.x[:500], data.pos[:500]), 1e-5)


def test_views_turn_the_normals_and_coordinates_among_the_features():
    model, pos, normal = randomised(Volt(7, 3, 0.1, 16, 1, 8, head_size=16)).eval(), *torch.randn(2, 300, 3)
    intensity, results = torch.rand(300, 1), []
    for _ in range(4):
        pos, normal = (each[:, [1, 0, 2]] * torch.tensor([-1, 1, 1]) for each in (pos, normal))
        data = Data(x=torch.cat([pos, intensity, normal], dim=1), pos=pos, normal=normal)
        results.append(model(data))
    before = data.clone()
    close(predict(model, data, views=4), torch.stack(results).mean(0), 1e-4)
    assert all(data[name].equal(before[name]) for name in ("x", "pos", "normal"))


def test_clouds_stay_apart_in_any_order():
    model, scans = attending(), [scan(900), scan(0), scan(40)]
    expected = torch.cat([predict(model, each, max_voxels=300) for each in scans])
    data = Batch.from_data_list(scans)
    close(predict(model, data, max_voxels=300), expected)
    rows = torch.cat([torch.arange(400), torch.arange(900, 940), torch.arange(400, 900)])
    mixed = Data(x=data.x[rows], pos=data.pos[rows], batch=data.batch[rows])
    close(predict(model, mixed, max_voxels=300), expected[rows])


def test_the_model_is_left_as_it_was():
    model, data = pg.PointUNet(4, 3, 0.1, (16,), 1, norm="batch_norm", dropout=0.5), scan(900)
    expected = predict(model.eval(), data, max_voxels=300)
    weights = {key: each.clone() for key, each in model.state_dict().items()}
    model.train().head.eval()
    modes = [module.training for module in model.modules()]
    out = predict(model, data, max_voxels=300)
    assert out.equal(expected) and not out.requires_grad
    model.encoder.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        predict(model, data, max_voxels=300)
    assert modes == [module.training for module in model.modules()] and model.encoder.origin is None
    torch.testing.assert_close(model.state_dict(), weights)


def test_a_model_on_coordinates_alone_needs_no_features():
    model, pos = pg.PointUNet(0, 3, 0.1, (16,), 0, offsets=True).eval(), scan(900).pos
    close(predict(model, Data(pos=pos), max_voxels=300), model(None, pos))


def test_preprocessing_is_applied_unless_there_are_features(monkeypatch):
    model, data = attending(), scan(300)
    monkeypatch.setattr(Volt, "preprocessing", "halve", raising=False)
    monkeypatch.setattr(Volt, "preprocess", lambda _, raw: Data(x=raw.color / 2, pos=raw.pos / 2), raising=False)
    close(predict(model, Data(color=data.x, pos=data.pos)), model(data.x / 2, data.pos / 2))
    close(predict(model, data), model(data))


def test_the_bar_counts_every_point(monkeypatch, capsys):
    monkeypatch.setattr(prediction, "tqdm", lambda **options: tqdm(**options | {"delay": 0}))
    predict(attending(), scan(900), max_voxels=300, progress=False)
    assert not capsys.readouterr().err
    predict(attending(), scan(900), max_voxels=300)
    assert "900/900" in capsys.readouterr().err


def test_mistakes_get_clear_errors():
    model, data = attending(), scan(900)
    holed, narrowed = data.pos.index_fill(0, torch.tensor([700]), math.nan), (data.pos * 10).float()
    for call, error, message in [
        (lambda: predict(pg.PointEncoder(4, 3, 0.1), data), TypeError, "one row for each cloud"),
        (lambda: predict(model, data.x), TypeError, "must be a Data"),
        (lambda: predict(model, Data(pos=data.pos)), ValueError, "has no `x`"),
        (lambda: predict(model, Data(x=data.x)), ValueError, "has no `pos`"),
        (lambda: predict(model, Data(x=data.x[1:], pos=data.pos)), ValueError, r"shape \(900, 4\)"),
        (lambda: predict(model, data, views=0), ValueError, "`views`"),
        (lambda: predict(model, Data(x=data.x, pos=holed), max_voxels=300), ValueError, "700"),
        (lambda: predict(model, Data(x=data.x, pos=narrowed), max_voxels=50), ValueError, "float32.*float64"),
    ]:
        with pytest.raises(error, match=message):
            call()
