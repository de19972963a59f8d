import pickle

import pytest
import torch
from torch_geometric.data import Batch, Data

import pointgraph as pg
from pointgraph.models.hierarchy import to_onnx
from pointgraph.models.ptv3 import PointTransformerV3
from tests.models.ptv3_cases import CASES, VARIANTS, checkpoint, load, stored, voxels
from tests.models.ptv3_reference import Reference
from tests.reference import close, gradients, ragged

TOLERANCE = 2e-4  # On outputs of spread 2 to 5.
each_variant = pytest.mark.parametrize("variant", VARIANTS)


def small(variant="ptv3", **settings):
    width = 18 if variant in ("utonia", "litept") else 16
    sizes = {"channels": (width, 2 * width), "depths": 2, "decoder_channels": (width,), "patch_size": 8}
    sizes |= {"blocks": ("conv", "attention")} if variant == "litept" else {}
    return PointTransformerV3(4, 3, 0.1, variant=variant, **sizes | settings)


@pytest.mark.parametrize("name", list(CASES))
def test_each_cloud_of_a_shuffled_batch_gets_the_authors_result_for_it_alone(name):
    rows = torch.randperm(len(stored("x")))
    x, pos, batch, cells = (tensor[rows] for tensor in voxels())
    with torch.no_grad():
        close(load(name)(x, pos, 2 * batch, cells=cells), stored(name)[rows], TOLERANCE)


@each_variant
def test_points_get_the_row_of_their_voxels_first_point(variant):
    x, pos, batch, cells = voxels()
    again = torch.randint(len(x), (100,))
    x, batch = torch.cat([x, torch.randn(100, 4)]), torch.cat([batch, batch[again]])
    pos = torch.cat([pos, (cells[again] + 0.5) * 0.25]).double() + 6e6 - 7.25 * batch[:, None]
    with torch.no_grad():
        close(load(variant)(x, pos, batch), torch.cat([stored(variant), stored(variant)[again]]), TOLERANCE)


def test_the_two_versions_of_ptv3_differ_on_the_same_weights():
    assert CASES["ptv3"]["shapes"] == CASES["ptv3-1.5.1"]["shapes"]
    assert (stored("ptv3") - stored("ptv3-1.5.1")).abs().max() > stored("ptv3").std()


@each_variant
def test_gradients_against_float64(variant):
    x, pos, batch, cells = (tensor[stored("batch") >= 2] for tensor in voxels())
    saved = checkpoint(variant)
    weights = {key: weight.to(x.device).double().requires_grad_() for key, weight in saved["state_dict"].items()}
    inputs = [x.requires_grad_(), pos.requires_grad_()]
    reference = Reference(weights, variant)
    expected = torch.cat(
        [reference(x[batch == b].double(), pos[batch == b].double(), cells[batch == b]) for b in (2, 3, 4)]
    )
    close(expected, stored(variant)[stored("batch") >= 2], TOLERANCE)
    *expected_grads, grad_x, grad_pos = gradients(expected, [*weights.values(), *inputs])
    # Loading only renames and reorders, so it also takes the reference's gradients to our parameters.
    saved["state_dict"] |= {key: grad for key, grad in zip(weights, expected_grads, strict=True) if "rope" not in key}
    as_ours = PointTransformerV3.from_checkpoint(saved, variant).parameters()

    model = load(variant)
    grads = gradients(model(x, pos, batch, cells=cells), [*model.parameters(), *inputs])
    for ours, theirs in zip(grads, [*as_ours, grad_x, grad_pos], strict=True):
        scale = theirs.abs().max().clamp(min=1)
        close(ours / scale, theirs / scale, 1e-4)


@pytest.mark.slow
@each_variant
def test_gradients_in_training(variant):
    model, (x, pos, batch) = small(variant).double(), ragged([30, 11], dtype=torch.float64, dim=4)

    def run(x):
        torch.manual_seed(1)
        return model(x, pos * 0.5, batch)

    assert torch.autograd.gradcheck(run, x.requires_grad_(), fast_mode=True)


@each_variant
def test_it_learns_from_scratch(variant):
    model, (x, pos, batch) = small(variant, drop_path=0.1), ragged([150, 60], dim=4)
    optimizer, losses = torch.optim.Adam(model.parameters(), 1e-2), []
    for _ in range(15):
        optimizer.zero_grad()
        losses.append(torch.nn.functional.cross_entropy(model(x, pos, batch), x[:, :3].argmax(1)))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.75 * losses[0] and all(parameter.grad is not None for parameter in model.parameters())


def test_only_training_shuffles_and_from_torchs_generator():
    model, (x, pos, batch) = small("sonata", drop_path=0.0), ragged([90, 40], dim=4)
    hierarchy, state = model.eval().prepare(pos, batch), torch.get_rng_state()
    unshuffled = model(x, pos, batch)
    assert unshuffled.equal(model(x, pos, batch)) and torch.get_rng_state().equal(state)
    model.train()
    first, second = model(x, pos, batch), model(x, pos, batch)
    torch.set_rng_state(state)
    assert model(x, hierarchy=hierarchy).equal(first) and not first.allclose(second)
    model.shuffle_orders = False
    close(model(x, pos, batch), unshuffled)


@each_variant
def test_drop_path_drops_whole_clouds(variant):
    model, (x, pos, _) = small(variant, drop_path=0.5, shuffle_orders=False), ragged([40], dim=4)
    for module in model.modules():
        module.train(not isinstance(module, torch.nn.BatchNorm1d))
    model.encoder[0].blocks.eval(), model.decoder.eval()
    out = model(x.repeat(40, 1), pos.repeat(40, 1), torch.arange(1600) // 40).view(40, -1)
    distinct = (torch.cdist(out, out, p=1).tril(-1) + torch.ones(40, 40).triu() > 1e-2).all(1).sum()
    assert 1 < distinct <= 16  # Four branches may be dropped.


@each_variant
def test_a_hierarchy_pickles_and_gives_the_same(variant, device):
    model, (x, pos, batch, cells) = load(variant), voxels()
    for hierarchy in model.prepare(pos, batch), model.prepare(pos, batch, cells=cells):
        close(model(x, hierarchy=pickle.loads(pickle.dumps(hierarchy)).to(device)), stored(variant), TOLERANCE)


def test_a_hierarchy_keeps_copies_of_points_and_cells():
    model = pg.PointTransformerV3(2, 3, 0.1, (6, 6), 1, (6,), variant="utonia", head_size=6).eval()
    cells = torch.randint(9, (80, 3)).unique(dim=0)
    x, pos = torch.randn(len(cells), 2), (cells + 0.5) / 10
    hierarchy, expected = model.prepare(pos, cells=cells), model(x, pos, cells=cells)
    pos.mul_(3), cells.mul_(2)
    assert model(x, hierarchy=hierarchy).equal(expected)


def test_data_and_cells_alone():
    model, (x, pos, batch, cells) = load("litept"), voxels()
    data = Batch.from_data_list([Data(x=x[batch == b], pos=pos[batch == b]) for b in range(5)])
    for out in model(data), model(data, hierarchy=model.prepare(data)), model(x, batch=batch, cells=cells.int()):
        close(out, stored("litept"), TOLERANCE)


def test_features_unpool_to_the_result():
    x, pos, batch, _ = voxels()
    stages = load("sonata").features(x, pos, batch)
    assert [stage.x.shape[1] for stage in stages] == [16, 16, 32]
    out = stages[2].unpool(stages[2].x)
    for stage in stages[1::-1]:
        out = stage.unpool(torch.cat([stage.x, out], dim=1))
    close(out, stored("sonata"), TOLERANCE)


def test_without_an_origin_the_grid_follows_the_cloud():
    model, (x, pos, batch) = small(origin=None).eval(), ragged([90, 40], dtype=torch.float64, dim=4)
    close(model(x.float(), pos + 0.037, batch), model(x.float(), pos, batch))


@each_variant
@pytest.mark.parametrize("sizes", [[], [1], [0, 2, 0]])
def test_empty_and_tiny_clouds(variant, sizes):
    x, pos, batch = ragged(sizes, dim=4)
    out = small(variant).eval()(x, pos, batch)
    out.sum().backward()
    assert out.shape == (len(x), 3) and out.isfinite().all()


@each_variant
def test_nan_stays_in_its_cloud(variant):
    x, pos, batch, _ = voxels()
    x[batch == 1] = torch.nan
    close(load(variant)(x, pos, batch)[batch != 1], stored(variant)[batch != 1], TOLERANCE)


@pytest.mark.parametrize("variant", ["ptv3-1.5.1", "utonia"])
def test_autocast_and_plain_operations(variant, device):
    model, (x, pos, batch, _) = load(variant), voxels()
    with pg.disable_kernels():
        close(model(x, pos, batch), stored(variant), TOLERANCE)
    with torch.autocast(device.type, torch.bfloat16):
        out = model(x, pos, batch)
    out.sum().backward()
    assert (out - stored(variant)).std() < 0.1 * stored(variant).std()


def test_reset_parameters_reaches_everything():
    model = load("litept with decoder blocks")
    before = [parameter.clone() for parameter in model.parameters()]
    model.reset_parameters()
    assert not any(old.equal(new) for old, new in zip(before, model.parameters(), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["ptv3-1.5.1", "utonia", "litept"])
def test_onnx_runs_at_another_number_of_points(variant, tmp_path):
    runtime, model = pytest.importorskip("onnxruntime"), small(variant).eval()
    x, pos, batch = ragged([60, 30], dim=4)
    to_onnx(model, x, model.prepare(pos, batch), tmp_path / "model.onnx")
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    for sizes in [200, 5, 77], [6]:
        x, pos, batch = ragged(sizes, dim=4)
        tensors = {"x": x, **model.prepare(pos * 0.7, batch).tensors()}
        (out,) = session.run(None, {each.name: tensors[each.name].numpy(force=True) for each in session.get_inputs()})
        close(torch.as_tensor(out), model(x, pos * 0.7, batch), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["ptv3-1.5.1", "litept"])
def test_it_compiles_as_one_graph(variant):
    model = small(variant).eval()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for sizes in [60, 30], [100, 5, 77]:
        x, pos, batch = ragged(sizes, dim=4)
        close(compiled(x, hierarchy=model.prepare(pos, batch)), model(x, pos, batch))


@pytest.mark.slow
def test_compiled_training_shuffles():
    model, (x, pos, batch) = small("sonata", drop_path=0.0), ragged([60, 30], dim=4)
    compiled, outs = torch.compile(model, backend="eager"), []
    for run in compiled, model:
        torch.manual_seed(1)
        outs.append(torch.stack([run(x, pos, batch) for _ in range(3)]))
    close(*outs)


X, POS, CELLS = torch.zeros(3, 4), torch.eye(3), torch.eye(3).long()


@pytest.mark.parametrize(
    ("variant", "keywords", "message"),
    [
        ("ptv3", {}, "coordinates are needed"),
        ("ptv3", {"pos": POS[:, :2]}, r"`pos` must have shape \(N, 3\)"),
        ("ptv3", {"pos": POS.log()}, "NaN or infinite coordinates in 3 of 3 rows"),
        ("ptv3", {"pos": POS * 1e9}, "past the limit of 2,097,151"),
        ("ptv3", {"cells": POS}, "`cells` must be a tensor of integers"),
        ("ptv3", {"cells": -CELLS}, "subtract each cloud's lowest"),
        ("ptv3", {"cells": CELLS * 2**21}, "from 0 to 2,097,150"),
        ("ptv3", {"cells": CELLS[:2], "pos": POS}, "a row for each of 3 points"),
        ("ptv3", {"cells": CELLS, "batch": torch.tensor([0, -1, 0])}, "must not be negative"),
        ("utonia", {"cells": CELLS}, "needs `pos`"),
    ],
)
def test_bad_input(variant, keywords, message, device):
    if device.type != "cpu":
        pytest.skip("an accelerator reports some of these later")
    with pytest.raises((TypeError, ValueError), match=message):
        small(variant)(X, **keywords)


def test_a_hierarchy_must_fit():
    x, pos, _ = ragged([9], dim=4)
    with pytest.raises(ValueError, match="was prepared with"):
        small("ptv3")(x, hierarchy=small("ptv3-1.5.1").prepare(pos))
    with pytest.raises(ValueError, match="pass those to `prepare`"):
        small()(x, pos, hierarchy=small().prepare(pos))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"variant": "concerto"}, "Concerto is 'sonata'"),
        ({"head_size": 5}, "divisible by `head_size`"),
        ({"variant": "utonia", "head_size": 9}, "divisible by 6"),
        ({"rope_base": 10}, "no rotary positions"),
        ({"variant": "ptv3-1.5.1", "layer_scale": 0.1}, "no `layer_scale`"),
        ({"blocks": "mlp"}, "`blocks` must be one of"),
        ({"depths": (1, 1, 1)}, "`depths` must be one value or 2"),
        ({"orders": ["peano"]}, "`order` must be one of"),
        ({"stride": 1.5}, "`stride` must be an integer"),
        ({"origin": (0, 0)}, "one number or three"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        small(**settings)
