"""Volt, against what its authors' class gave (see `tests/data/README.md`)."""

import gzip
import json
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch_geometric.data import Batch, Data

import pointgraph as pg
from pointgraph.models.volt import Volt
from tests.models.ptv3_cases import DATA, state_dict
from tests.reference import close, ragged, randomised, same_with_gradients

SHAPES = json.loads(gzip.decompress((DATA / "volt.json.gz").read_bytes()))


def stored(*names):
    with np.load(DATA / "volt.npz") as arrays:
        tensors = [torch.tensor(arrays[name]) for name in names]
    return [each if each.is_floating_point() else each.long() for each in tensors]


def small(**options):
    return randomised(Volt(4, 3, 0.04, 32, 2, 8, head_size=16, **options)).eval()


@pytest.mark.parametrize("path", [nullcontext, pg.disable_kernels], ids=["kernel", "plain"])
@pytest.mark.parametrize("case", ["with a head", "layer scale and stride 3"])
def test_it_matches_the_authors(case, path):
    model = Volt.from_checkpoint(state_dict(SHAPES[case]), voxel_size=0.25)
    x, cells, batch, expected = stored("x", "cells", "batch", case)
    pos = (cells.double() + torch.tensor([-31, 2_000_003, 7]) + 0.9 * torch.rand(cells.shape)) * 0.25
    order = torch.randperm(len(x))
    with path():
        for out in model(x, batch=batch, cells=cells), model(x, hierarchy=model.prepare(pos, batch)):
            torch.testing.assert_close(out, expected, atol=2e-4, rtol=0)
        close(model(x[order], batch=batch[order], cells=cells[order]), expected[order], 2e-4)


def test_the_defaults_are_volt_s_as_its_authors_start_it():
    model = Volt(6, 20, 0.02)
    loaded = Volt.from_checkpoint({key: torch.zeros(shape) for key, shape in SHAPES["Volt-S"].items()})
    assert [(key, each.shape) for key, each in model.state_dict().items()] == [
        (key, each.shape) for key, each in loaded.state_dict().items()
    ]
    close(torch.tensor([block.drop_path for block in model.encoder.blocks]), torch.linspace(0, 0.3, 12))
    loaded.reset_parameters()
    for name, weight in *model.named_parameters(), *loaded.named_parameters():
        if name.startswith("head"):
            assert weight.abs().max() <= 128**-0.5 and weight.std() > 0.03
        elif weight.dim() > 1:
            assert abs(weight.std() - 0.02) < 5e-4, name
        else:
            assert (weight == name.endswith("weight")).all(), name


def test_a_training_checkpoint_gives_its_ema_weights_and_the_chosen_head(tmp_path):
    weights = state_dict(SHAPES["with a head"])
    others = state_dict({f"{name}.weight": (7, 16) for name in ("seg_heads.Other", "distill_heads.Default")})
    averaged = {f"module.{key}": each for key, each in (weights | others).items()}
    latest = {key: 0 * each for key, each in averaged.items()}
    content = {"state_dict": latest, "ema_state_dict": averaged, "best_metric_value": np.float64(0.8)}
    torch.save(content, path := tmp_path / "model_last.pth")
    x, cells, batch, expected = stored("x", "cells", "batch", "with a head")
    close(Volt.from_checkpoint(path, condition="Default")(x, batch=batch, cells=cells), expected, 2e-4)
    assert not Volt.from_checkpoint(content | {"ema_state_dict": None}, condition="Default").stem.weight.any()
    for condition in None, "ScanNet":
        with pytest.raises(ValueError, match=r"one of the checkpoint's heads, \['Default', 'Other'\]"):
            Volt.from_checkpoint(path, condition=condition)


@pytest.mark.parametrize(
    ("changes", "fresh"),
    [({"out_channels": 9}, {"head"}), ({"in_channels": 7}, {"stem"}), ({"decoder_channels": 24}, {"decoder", "head"})],
)
def test_only_the_changed_parts_start_afresh(changes, fresh):
    weights = state_dict(SHAPES["with a head"])
    before, after = (Volt.from_checkpoint(weights, **each).state_dict() for each in ({}, changes))
    assert {key.partition(".")[0] for key in after if not after[key].equal(before[key])} == fresh


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("backbone.tokenizer.proj.weight", None, "lacks 'tokenizer.proj.weight'"),
        ("backbone.blocks.1.mlp.fc2.bias", None, "lacks 'blocks.1.mlp.fc2.bias'"),
        ("backbone.tokenizer.proj.weight", (128, 27), "patches of one size"),
        ("backbone.decoder.pre.0.bias", (3,), "'decoder.pre.0.bias' must have shape"),
        ("query.weight", (3,), "no place for: 'query.weight'"),
    ],
)
def test_a_key_that_does_not_fit_is_named(key, value, message):
    shapes = {name: shape for name, shape in (SHAPES["with a head"] | {key: value}).items() if shape is not None}
    with pytest.raises(ValueError, match=message):
        Volt.from_checkpoint(state_dict(shapes))


def test_features_are_the_voxels_and_then_the_patches():
    model, sizes = small(), (200, 0, 90, 0)
    data = Batch.from_data_list([Data(x=torch.randn(size, 4), pos=torch.rand(size, 3)) for size in sizes])
    voxels, patches = model.features(data)
    close(voxels.unpool(model.head(voxels.x)), model(data))
    assert patches.x.shape[1] == 32 and patches.num_clouds == 4
    assert voxels.unpool(patches.unpool(patches.batch)).equal(data.batch)
    assert (voxels.unpool(patches.unpool(patches.pos)) - data.pos).abs().max() < 5 * 0.04
    close(model(data)[:200], model(data[0]), 1e-4)


def test_the_kernels_give_the_plain_gradients():
    model, (x, pos, batch) = small(drop_path=0.0).train(), ragged([170, 90], shuffle=True, dim=4)
    out = model.double()(x.double(), pos, batch)
    with pg.disable_kernels():
        same_with_gradients(out, model(x.double(), pos, batch), list(model.parameters()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_it_trains_under_autocast(dtype, device):
    model, (x, pos, batch) = small().train(), ragged([170, 90], dim=4)
    with torch.autocast(device.type, dtype):
        out = model(x, pos, batch)
    out.float().square().mean().backward()
    assert out.dtype == dtype and all(weight.grad.isfinite().all() for weight in model.parameters())


def test_mistakes_get_clear_errors():
    x, pos, _ = ragged([30], dim=4)
    for call, error, message in [
        (lambda: small(pos_encoding="relative"), ValueError, "need a graph"),
        (lambda: small(edge_dim=3), TypeError, "unexpected keywords"),
        (lambda: small()(x, pos[:, :2]), ValueError, r"shape \(N, 3\)"),
        (lambda: small()(x, pos / 0), ValueError, "NaN or inf"),
        (lambda: small()(x, hierarchy=small(stride=4).prepare(pos)), ValueError, "was prepared with"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.slow
def test_it_compiles_as_one_graph_for_all_sizes():
    torch.compiler.reset()
    model, graphs = small(), []
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(1) or graph)
    for sizes in [170, 90, 41], [301, 120, 77]:
        x, pos, batch = ragged(sizes, dim=4)
        expected, out = model(x, pos, batch), compiled(x, hierarchy=model.prepare(pos, batch))
        same_with_gradients(out, expected, list(model.parameters()), tolerance=1e-4)
    assert len(graphs) == 1


@pytest.mark.slow
def test_onnx_runs_at_other_sizes(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model, (x, pos, _) = small(), ragged([90], dim=4)
    pg.to_onnx(model, x, model.prepare(pos), tmp_path / "model.onnx")
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    for sizes in [1500, 0, 41], [1]:
        x, pos, batch = ragged(sizes, shuffle=True, dim=4)
        feed = model.prepare(pos, batch).tensors() | {"x": x}
        (out,) = session.run(None, {name: tensor.numpy(force=True) for name, tensor in feed.items()})
        close(torch.as_tensor(out), model(x, pos, batch), 1e-4)


def test_our_own_state_dict_loads_and_ignore_must_match():
    model = small(stride=2)
    weights = {f"module.{key}": weight for key, weight in model.state_dict().items()}
    torch.testing.assert_close(Volt.from_checkpoint(weights).state_dict(), model.state_dict())
    assert Volt.from_checkpoint(weights, ignore="head.").head is None
    with pytest.raises(ValueError, match="haed"):
        Volt.from_checkpoint(weights, ignore="haed.")
    with pytest.raises(ValueError, match="several models"):
        Volt.from_checkpoint(weights | model.state_dict())
