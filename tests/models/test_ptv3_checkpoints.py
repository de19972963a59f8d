import pickle
import re
from collections import defaultdict

import numpy as np
import pytest
import torch

from pointgraph.models.ptv3 import PointTransformerV3
from tests.models.ptv3_cases import CASES, LISTS, VARIANTS, checkpoint, load, stored, voxels
from tests.reference import close

from_checkpoint = PointTransformerV3.from_checkpoint


def gives_the_authors_result(model, name):
    x, pos, batch, cells = voxels()
    close(model(x, pos, batch, cells=cells), stored(name), 2e-4)


@pytest.mark.parametrize(
    ("variant", "parameters"),
    [("ptv3", 46_166_272), ("sonata", 108_461_376 - 48), ("utonia", 137_253_744 - 54), ("litept", 12_712_932)],
)
def test_the_released_sizes_load_and_are_the_defaults(variant, parameters):
    """Sonata and Utonia also hold a mask token, which is left out."""
    rates = 10 ** -(torch.arange(3) / 3)
    shapes = LISTS["released"][variant]
    weights = {key: rates if "inv_freq" in key else torch.zeros(()).expand(shape) for key, shape in shapes.items()}
    with torch.device("meta"), pytest.warns(UserWarning, match="meta"):
        loaded = from_checkpoint(weights, variant)
        default = PointTransformerV3(loaded.in_channels, None, loaded.grid.voxel_size, variant=variant)
    assert sum(parameter.numel() for parameter in loaded.parameters()) == parameters
    assert str(loaded) == str(default) and loaded.grid == default.grid


@pytest.mark.parametrize("allowed_elsewhere", [[], [defaultdict, np.dtype, torch.optim.AdamW]])
def test_a_training_checkpoint_with_its_optimizer_schedule_and_score(allowed_elsewhere, tmp_path):
    optimizer = torch.optim.AdamW([parameter := torch.nn.Parameter(torch.ones(2))])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
    parameter.sum().backward()
    optimizer.step()
    saved = {
        "epoch": 100,
        "state_dict": {f"module.{key}": value for key, value in checkpoint("ptv3-1.5.1")["state_dict"].items()},
        "optimizer": optimizer.state_dict(),
        "scheduler": schedule.state_dict() | {"anneal_func": schedule.get_last_lr},  # Older torch kept a method.
        "scaler": None,
        "best_metric_value": np.float64(0.77),
    }
    torch.save(saved, tmp_path / "model_best.pth")
    with torch.serialization.safe_globals([*set(allowed_elsewhere) - set(torch.serialization.get_safe_globals())]):
        allowed = set(torch.serialization.get_safe_globals())
        model = from_checkpoint(tmp_path / "model_best.pth", "ptv3-1.5.1", patch_size=16)
        assert not model.training and set(torch.serialization.get_safe_globals()) == allowed
    gives_the_authors_result(model, "ptv3-1.5.1")


class Unknown:
    pass


def test_other_objects_in_a_file_are_refused(tmp_path):
    torch.save(checkpoint("sonata") | {"extra": Unknown()}, tmp_path / "model.pth")
    with pytest.raises(pickle.UnpicklingError, match="Unknown"):
        from_checkpoint(tmp_path / "model.pth", "sonata")


def test_a_head_in_its_own_file(tmp_path):
    saved = checkpoint("utonia")
    head = {key: saved["state_dict"].pop(key) for key in ("seg_head.weight", "seg_head.bias")}
    torch.save(saved, tmp_path / "utonia.pth")
    torch.save({"config": {"num_classes": 5}, "state_dict": head}, tmp_path / "head.pth")
    gives_the_authors_result(
        from_checkpoint(str(tmp_path / "utonia.pth"), "utonia", head=tmp_path / "head.pth"), "utonia"
    )
    with pytest.raises(ValueError, match="both the checkpoint and `head`"):
        from_checkpoint(checkpoint("utonia"), "utonia", head=head)


def test_another_tasks_head_can_be_ignored():
    weights = checkpoint("litept")["state_dict"] | {"bias_head.0.weight": torch.ones(3, 18)}
    gives_the_authors_result(from_checkpoint(weights, "litept", ignore="bias_head.", patch_size=16), "litept")


def test_loading_leaves_the_callers_weights_and_generator_alone():
    saved, state = checkpoint("utonia"), torch.get_rng_state()
    from_checkpoint(saved, "utonia")
    assert torch.get_rng_state().equal(state)
    assert all(saved["state_dict"][key].equal(value) for key, value in checkpoint("utonia")["state_dict"].items())


@pytest.mark.parametrize("name", ["ptv3-1.5.1", "sonata", "utonia"])
def test_the_copies_of_torch_pointcloud(name, tmp_path):
    peer = pytest.importorskip("torch_pointcloud.models.point_transformer_v3")
    files = pytest.importorskip("safetensors.torch")
    weights = checkpoint(name)["state_dict"]
    # Its own functions rename the keys. They read only the layout of a model, which would need spconv to build.
    if name == "ptv3-1.5.1":
        model = peer.PointTransformerV3Segmentation.__new__(peer.PointTransformerV3Segmentation)
        torch.nn.Module.__init__(model)
        model.decoder = torch.nn.ModuleDict({"blocks": torch.nn.ModuleList([torch.nn.Identity()] * 2)})
        renamed = peer.segmentation_checkpoint_filter_fn(weights, model)
        renamed["encoder.stem.stem.weight"] = renamed.pop("backbone.embedding.stem.conv.weight")  # It skips this one.
    else:
        model = torch.nn.ModuleDict({"encoder": torch.nn.Linear(1, 1)} if name == "utonia" else {})
        renamed = peer.encoder_checkpoint_filter_fn(
            {key.removeprefix("backbone."): weights[key] for key in weights}, model
        )
    assert not set(renamed) & set(weights)
    files.save_file(dict(renamed), tmp_path / "model.safetensors")
    gives_the_authors_result(from_checkpoint(tmp_path / "model.safetensors", name, patch_size=16), name)


BLOCK = "backbone.enc.enc1.block0"


@pytest.mark.parametrize(
    ("key", "shape", "cause"),
    [
        (f"{BLOCK}.attn.rpe.rpe_table", (93, 2), "is a learned bias"),
        (f"{BLOCK}.norm1.0.norm.0.weight", (32,), "is a norm for each data set"),
        ("cls_head.0.weight", (3, 32), ""),
        (f"{BLOCK}.attn.qkv.scale", (1,), ""),
        (f"{BLOCK}.attn.proj.weight", (32, 31), r"must have shape \(32, 32\), got \(32, 31\)"),
        ("backbone.enc.enc1.down.proj.weight", (), "must be a matrix"),
        ("head.weight", (5, 16), "are the same weight"),
    ],
)
def test_a_key_that_does_not_fit_is_named(key, shape, cause):
    with pytest.raises(ValueError, match=f"'{re.escape(key)}' ?{cause}"):
        from_checkpoint(checkpoint("ptv3")["state_dict"] | {key: torch.ones(shape)}, "ptv3")


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("ptv3", "enc.enc1.block0.cpe.1.bias"),
        ("ptv3", "dec.dec0.up.proj.0.weight"),
        ("ptv3", "enc.enc2.down.norm.0.running_var"),
        ("ptv3", "embedding.stem.conv.weight"),
        ("utonia", "enc.enc1.block2.attn.rope.inv_freq"),
    ],
)
def test_a_missing_key_is_named(name, key):
    weights = checkpoint(name)["state_dict"]
    del weights[f"backbone.{key}"]
    with pytest.raises(ValueError, match=f"lacks '{key}'"):
        from_checkpoint(weights, name)


@pytest.mark.parametrize(
    "entry",
    [
        {"pre_norm": False},
        {"enable_rpe": True},
        {"novelty": 1},
        {"dec_patch_size": [8, 8]},
        {"enc_depths": [4, 3, 6]},
        {"enc_num_head": [1, 2]},
    ],
)
def test_a_config_that_is_not_supported_is_named(entry):
    saved = checkpoint("ptv3")
    saved["config"] |= entry
    with pytest.raises(ValueError, match=f"the config's `{next(iter(entry))}"):
        from_checkpoint(saved, "ptv3")


@pytest.mark.parametrize("name", ["ptv3", "sonata", "utonia", "litept"])
def test_another_variants_weights_are_refused(name):
    for variant in {"ptv3", "sonata", "utonia", "litept"} - {CASES[name]["variant"]}:
        with pytest.raises(ValueError, match=f"the checkpoint.*'{variant}'"):
            from_checkpoint(checkpoint(name), variant)


def test_what_is_no_checkpoint():
    with pytest.raises(TypeError, match="must be a state dict"):
        from_checkpoint(torch.nn.Linear(1, 1), "ptv3")
    with pytest.raises(TypeError, match="'model' must be a named tensor"):
        from_checkpoint({"model": {}}, "ptv3")


def fresh_parts(name, **changes):
    """The changed model, and the modules at its top whose weights are not all the checkpoint's."""
    kept, model = load(name).state_dict(), load(name, **changes)
    keys = [key for key, weight in model.state_dict().items() if key not in kept or not weight.equal(kept[key])]
    return model, {key.rpartition(".")[0] if key.startswith("encoder") else key.partition(".")[0] for key in keys}


@pytest.mark.parametrize("name", VARIANTS)
def test_another_head_stem_and_decoder_for_fine_tuning(name):
    assert fresh_parts(name, out_channels=7)[1] == {"head"}
    assert fresh_parts(name, in_channels=2)[1] == {"encoder.0.entry.linear"}
    decoder = [3 * width for width in CASES[name]["config"]["enc_channels"][:-1]]
    model, parts = fresh_parts(name, in_channels=2, out_channels=7, decoder_channels=decoder)
    assert parts == {"encoder.0.entry.linear", "decoder", "head"}
    assert model(torch.randn(50, 2), torch.rand(50, 3)).shape == (50, 7)


def test_a_change_does_not_hide_a_weight_that_does_not_fit():
    weights = checkpoint("ptv3")["state_dict"]
    with pytest.raises(ValueError, match=r"lacks 'enc\.enc0\.block0\.cpe\.1\.bias'"):
        from_checkpoint(
            {key: weights[key] for key in weights if "enc0.block0.cpe.1.b" not in key}, "ptv3", out_channels=7
        )
    with pytest.raises(ValueError, match=r"lacks '.*q_norm"):
        from_checkpoint(weights, "ptv3", qk_norm=True)


@pytest.mark.parametrize("variant", VARIANTS)
def test_weights_start_as_their_authors_start_them(variant):
    """Sonata and Utonia draw at 0.02 with no bias, outside the head. The others keep torch's uniform default."""
    model = PointTransformerV3(64, 64, 0.1, (48, 48), 1, (48,), 1, variant=variant, head_size=24, blocks="both")
    for _ in "constructor", "reset_parameters":
        for name, module in model.named_modules():
            if (weight := getattr(module, "weight", None)) is not None and weight.dim() > 1:
                is_normal = variant in ("sonata", "utonia") and name != "head"
                deviation = 0.02 if is_normal else (3 * weight[0].numel()) ** -0.5
                assert weight.std().item() == pytest.approx(deviation, rel=0.1), name
                assert module.bias is None or module.bias.any() != is_normal
        model.reset_parameters()


def test_dec_rope_enable():
    saved = checkpoint("utonia with a decoder")
    rotates = any(".dec." in f".{key}" and "inv_freq" in key for key in saved["state_dict"])
    saved["config"]["dec_rope_enable"] = rotates
    gives_the_authors_result(from_checkpoint(saved, "utonia"), "utonia with a decoder")
    saved["config"]["dec_rope_enable"] = not rotates
    with pytest.raises(ValueError, match="dec_rope_enable"):
        from_checkpoint(saved, "utonia")
    for config, expected in ({}, True), ({"dec_rope_enable": False}, False):
        saved = checkpoint("utonia")
        saved["config"] |= config
        block = from_checkpoint(saved, "utonia", decoder_channels=(18, 36)).decoder[0].blocks[0]
        assert (block.attn.pos_encoding is not None) == expected


def test_a_pretraining_checkpoint_gives_its_student():
    saved = checkpoint("sonata")
    weights = {
        key.removeprefix("backbone."): value for key, value in saved["state_dict"].items() if "seg_head" not in key
    }
    run = {f"module.teacher.backbone.{key}": weight + 1 for key, weight in weights.items()}
    run |= {f"module.student.backbone.{key}": weight for key, weight in weights.items()}
    run |= dict.fromkeys(["module.student.mask_head.mlp.0.weight", "module.patch_proj.weight"], torch.ones(2, 2))
    expected = from_checkpoint(weights, "sonata").state_dict()
    torch.testing.assert_close(from_checkpoint(run, "sonata").state_dict(), expected)
    teacher = from_checkpoint(run, "sonata", ignore="student.").state_dict()
    torch.testing.assert_close(teacher, {key: weight + 1 for key, weight in expected.items()})


@pytest.mark.parametrize("wrappers", ["", "module.", "_orig_mod.module.", "model."])
def test_ignore_reaches_behind_wrappers_and_must_match(wrappers):
    weights = {wrappers + key: value for key, value in checkpoint("ptv3")["state_dict"].items()}
    for ignore in "seg_head.", f"{wrappers}seg_head.":
        assert from_checkpoint(weights, "ptv3", ignore=ignore).head is None
    assert not from_checkpoint(weights, "ptv3", ignore=["seg_head.", "dec."]).decoder
    with pytest.raises(ValueError, match=r"'sge_head\.'.*'seg_head'"):
        from_checkpoint(weights, "ptv3", ignore=["seg_head.", "sge_head."])


@pytest.mark.parametrize("name", CASES)
def test_our_own_state_dict_loads(name):
    model = load(name)
    unseen = {key: model.config[key] for key in ("patch_size", "orders", "stride", "head_size", "decoder_head_size")}
    unseen |= {key: model.config[key] for key in ("rope_base", "decoder_rope", "qk_scale") if key in model.config}
    weights = {f"module.{key}": weight for key, weight in model.state_dict().items()}
    gives_the_authors_result(from_checkpoint(weights, CASES[name]["variant"], **unseen), name)
