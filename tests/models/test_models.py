import pytest
import torch
from torch_geometric.data import Batch, Data

import pointgraph as pg
from tests.reference import close, ragged, same_with_gradients, saved_bytes

SIZES = [60, 0, 25, 1, 0]
NEIGHBORHOODS = [pg.KNN(5), [pg.Radius(0.3), pg.Window(4), pg.Global()]]


def build(kind, in_channels=4, **options):
    return kind(in_channels, 3, 0.1, (16, 16, 16), head_size=8, **options)


def clouds(dtype=torch.float32):
    x, pos, _ = ragged(SIZES, dim=4)
    return [Data(x=a, pos=b.to(dtype)) for a, b in zip(x.split(SIZES), pos.split(SIZES), strict=True)]


@pytest.mark.parametrize("kind", [pg.PointEncoder, pg.PointUNet])
@pytest.mark.parametrize("neighborhoods", NEIGHBORHOODS, ids=str)
def test_a_cloud_is_the_same_alone_batched_shuffled_and_moved(kind, neighborhoods):
    model, parts = build(kind, neighborhoods=neighborhoods), clouds(torch.float64)
    data = Batch.from_data_list(parts)
    out, per_cloud = model(data), kind is pg.PointEncoder
    assert out.shape == (len(SIZES) if per_cloud else sum(SIZES), 3)
    close(out, torch.cat([model(part) for part in parts]))
    order = torch.randperm(sum(SIZES))
    moved = model(data.x[order], data.pos[order] + 6e6, data.batch[order])
    close(moved, out[:4] if per_cloud else out[order])


@pytest.mark.parametrize("kind", [pg.PointEncoder, pg.PointUNet])
@pytest.mark.parametrize("count", [0, 50])
@pytest.mark.parametrize("in_channels", [0, 4])
def test_every_parameter_gets_a_gradient(kind, count, in_channels):
    model, (x, pos, _) = build(kind, in_channels), ragged([count], dim=4)
    model(x if in_channels else None, pos).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_checkpointing_saves_memory_and_changes_nothing():
    plain, lean = build(pg.PointUNet, drop_path=0.3), build(pg.PointUNet, drop_path=0.3, checkpoint=True)
    lean.load_state_dict(plain.state_dict())
    data, outs = Batch.from_data_list(clouds()), []
    for model in plain, lean:
        torch.manual_seed(1)
        outs.append(model(data))
    same_with_gradients(*outs, list(plain.parameters()), list(lean.parameters()))
    assert saved_bytes(lambda: lean(data)) < 0.4 * saved_bytes(lambda: plain(data))


def test_neighborhoods_are_built_once_a_stage(monkeypatch):
    calls, prepare = [], pg.KNN.prepare
    monkeypatch.setattr(pg.KNN, "prepare", lambda *arguments: calls.append(1) or prepare(*arguments))
    build(pg.PointUNet)(clouds()[0])
    assert len(calls) == 3


def test_settings_must_fit_the_stages():
    with pytest.raises(ValueError, match="`depths` must be one value or 3"):
        build(pg.PointEncoder, depths=[1, 2])
