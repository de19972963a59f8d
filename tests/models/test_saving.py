"""`config`, `save_pretrained`, `from_pretrained` and its changes, on every backbone."""

import copy
import errno
import json
import os
import pickle
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch_geometric.nn import SAGEConv

import pointgraph as pg


def unet(**options):
    return pg.PointUNet(4, 3, 0.1, [16, 32], 1, **options)


BUILDERS = {
    "encoder": lambda: pg.PointEncoder(4, 3, np.float64(0.1), (16, 32), 1, norm="batch_norm", norm_kwargs={"eps": 0.1}),
    "unet": lambda: unet(neighborhoods=[pg.Radius(0.3, None), pg.Window(16, "z")], offsets=True, origin=(0, 1, 2)),
    "ptv3": lambda: pg.PointTransformerV3(4, 3, 0.1, (16, 32), 1, (16,), 1, patch_size=16, orders="hilbert"),
    "utonia": lambda: pg.PointTransformerV3(4, 3, 0.1, (18, 36), 1, variant="utonia", rope_base=3.0),
    "volt": lambda: pg.Volt(4, 3, 0.1, 32, 1, 8, head_size=16, stride=2),
}
STEMS = {"encoder": "stem.", "unet": "encoder.stem.", "ptv3": "encoder.0.entry.linear."}
STEMS |= {"utonia": STEMS["ptv3"], "volt": "stem."}


@pytest.fixture(params=BUILDERS)
def name(request):
    return request.param


@pytest.fixture
def model(name, tmp_path):
    """Saved in `tmp_path`, with weights that no initialisation gives."""
    model = BUILDERS[name]().eval()
    for weight in model.state_dict().values():
        weight += torch.rand(weight.shape).mul(0.1).to(weight.dtype)
    model.save_pretrained(tmp_path)
    return model


def agree(first, second):
    x, pos = torch.randn(60, 4).to(next(first.parameters())), torch.rand(60, 3)
    return first.eval()(x, pos).equal(second.eval()(x, pos))


def changed_keys(before, after):
    old = before.state_dict()
    return {key for key, weight in after.state_dict().items() if key not in old or not weight.equal(old[key])}


def keys_under(model, *prefixes):
    return {key for key in model.state_dict() if key.startswith(prefixes)}


def test_config_builds_the_same_architecture(model):
    twin = type(model)(**model.config)
    twin.load_state_dict(model.state_dict())
    assert agree(model, twin)


def test_a_saved_model_comes_back(model, tmp_path):
    state = torch.get_rng_state()
    loaded = pg.from_pretrained(tmp_path)
    assert torch.get_rng_state().equal(state)
    assert type(loaded) is type(model) and not loaded.training and loaded.config == model.config
    assert agree(model, loaded)
    modes = {path.name: path.stat().st_mode for path in tmp_path.iterdir()}
    assert modes == dict.fromkeys(["config.json", "model.safetensors"], modes["config.json"])


@pytest.mark.parametrize("change", ["out_channels", "in_channels"])
def test_exactly_the_changed_part_starts_afresh(model, name, change, tmp_path, caplog):
    part = "head." if change == "out_channels" else STEMS[name]
    loaded = type(model).from_pretrained(tmp_path, **{change: 7})
    assert changed_keys(model, loaded) == keys_under(loaded, part) and loaded.config[change] == 7
    assert caplog.messages == [f"pointgraph: `{part[:-1]}` starts afresh, because of `{change}=7`"]
    assert changed_keys(loaded, type(model).from_pretrained(tmp_path, **{change: 7}))


def test_changes_that_reshape_nothing_keep_every_weight(model, tmp_path, caplog):
    loaded = pg.from_pretrained(tmp_path, out_channels=3, in_channels=4, voxel_size=0.5, drop_path=0.1)
    assert not changed_keys(model, loaded) and loaded.voxel_size == 0.5 and not caplog.messages
    assert not changed_keys(model, headless := pg.from_pretrained(tmp_path, out_channels=None))
    assert headless.head is None


def test_any_other_misfit_is_an_error(model, tmp_path):
    with pytest.raises(ValueError, match=r"the checkpoint's .*mlp.* must have shape"):
        pg.from_pretrained(tmp_path, out_channels=7, mlp_ratio=3)
    with pytest.raises(TypeError, match="num_classes"):
        pg.from_pretrained(tmp_path, num_classes=7)


@pytest.mark.parametrize("name", ["utonia"])
def test_a_new_decoder_brings_a_new_head_even_of_the_same_shape(model, tmp_path):
    loaded = pg.from_pretrained(tmp_path, decoder_channels=(18 + 36,))
    assert changed_keys(model, loaded) == keys_under(loaded, "decoder.", "head.")


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_weights_keep_their_dtype(dtype, tmp_path):
    (model := unet().to(dtype)).save_pretrained(tmp_path)
    torch.testing.assert_close(pg.from_pretrained(tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "option", [{"conv": lambda dim: SAGEConv(dim, dim)}, {"act": torch.tanh}, {"act": nn.Softplus(beta=3)}]
)
def test_an_argument_that_json_cannot_hold_must_be_given_again(option, tmp_path):
    (model := unet(**option)).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"could not store `{next(iter(option))}`"):
        pg.from_pretrained(tmp_path)
    assert agree(model, pg.from_pretrained(tmp_path, **option))


def test_a_lambda_in_the_config_survives_a_copy_and_does_not_stop_a_pickle(tmp_path):
    model = unet(conv=(conv := lambda dim: SAGEConv(dim, dim)))
    assert copy.deepcopy(model).config["conv"] is conv
    pickle.loads(pickle.dumps(model)).save_pretrained(tmp_path)
    assert agree(model, pg.from_pretrained(tmp_path, conv=conv))


class Narrow(pg.PointUNet):
    def __init__(self, classes, act=nn.ReLU, **options):
        super().__init__(4, classes, 0.1, (16,), 1, act=act, **options)
        self.register_buffer("constant", torch.arange(3.0), persistent=False)
        self.config = "its own"


class PassesOn(pg.PointUNet):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)


def test_a_subclass_is_saved_with_its_own_arguments(tmp_path):
    (model := Narrow(5, qk_norm=True)).save_pretrained(tmp_path)
    loaded = Narrow.from_pretrained(tmp_path)
    assert agree(model, loaded) and loaded.constant.tolist() == [0, 1, 2] and loaded.config == "its own"
    for other in pg, pg.PointUNet, pg.PointEncoder:
        with pytest.raises(TypeError, match=r"Narrow\.from_pretrained"):
            other.from_pretrained(tmp_path)
    config = {"in_channels": 4, "out_channels": 3, "voxel_size": 0.1, "channels": (16,)}
    assert PassesOn(4, 3, 0.1, channels=(16,)).config == config


def test_a_model_that_could_not_be_loaded_again_is_not_saved(tmp_path):
    model = unet()
    model.class_names = ["one", "two"]
    with pytest.raises(ValueError, match="each of the 3 outputs"):
        model.save_pretrained(tmp_path / "model")
    model.head = nn.Linear(16, 2)
    with pytest.raises(ValueError, match=r"changed after it was built.*head\.weight"):
        model.save_pretrained(tmp_path / "model")
    assert not any(tmp_path.iterdir())


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")], ids=repr)
@pytest.mark.parametrize(("is_first", "step"), [(False, 0), (False, 1), (False, 2), (True, 0), (True, 1)])
def test_a_save_that_stops_leaves_the_earlier_one_whole(is_first, step, error, tmp_path, monkeypatch):
    """A copy of the folder at the moment of the error stands for a process that was killed there."""
    folder, killed, replace, steps = tmp_path / "model", tmp_path / "killed", os.replace, iter(range(9))
    earlier, later = unet(), pg.PointUNet(4, 3, 0.2, (16,), 1)
    if not is_first:
        earlier.save_pretrained(folder)
        (folder / "README.md").write_text("Mine")
        before = contents(folder)

    def failing(source, target):
        if next(steps) == step:
            shutil.copytree(folder, killed)
            raise error
        replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(type(error)):
        patch.setattr(os, "replace", failing)
        later.save_pretrained(folder)
    if is_first:
        assert not folder.exists()
    else:
        assert contents(folder) == before and agree(earlier, pg.from_pretrained(killed))
    later.save_pretrained(killed)
    assert agree(later, pg.from_pretrained(killed)) and (killed / "README.md").exists() != is_first


def edited(**entries):
    return lambda content: json.dumps(json.loads(content) | entries).encode()


def without_a_weight(content):
    return safetensors.torch.save({k: v for k, v in safetensors.torch.load(content).items() if k != "head.1.bias"})


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("config.json", None, "config.json is missing"),
        ("config.json", lambda content: content[:50], "config.json is truncated or damaged"),
        ("config.json", lambda _: b"[1]", "config.json is truncated or damaged"),
        ("config.json", lambda _: b'{"model_type": "bert"}', "no `format_version`"),
        ("config.json", edited(format_version=2), "newer format 2.*upgrade"),
        ("config.json", edited(arguments={"act": {"type": "eval", "value": {}}}), "damaged.*eval"),
        ("model.safetensors", None, "model.safetensors is missing"),
        ("model.safetensors", lambda content: content[:-9], "model.safetensors is truncated or damaged"),
        ("model.safetensors", lambda content: content[:-4] + b"flip", "model.safetensors is damaged"),
        ("model.safetensors", without_a_weight, "lacks 'head.1.bias'"),
    ],
)
def test_a_missing_or_damaged_file_is_named(file, damage, cause, tmp_path):
    unet().save_pretrained(tmp_path)
    path = tmp_path / file
    path.unlink() if damage is None else path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(FileNotFoundError if damage is None else ValueError, match=cause):
        pg.from_pretrained(tmp_path)
